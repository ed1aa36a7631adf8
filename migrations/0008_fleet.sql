alter table hosts
    add column labels jsonb not null default '{}',
    add column built_ins text[] not null default '{}',
    add column kind text not null default '',
    add column draining boolean not null default false,
    add column revoked boolean not null default false,
    -- An operator has said that it is off for good.
    add column fenced boolean not null default false,
    drop constraint hosts_name_key;
create unique index on hosts (name) where not fenced;

-- A host is online while any server hears from it.
create table host_links (
    host_id uuid not null references hosts,
    server_id uuid not null,
    until timestamptz not null,
    primary key (host_id, server_id)
);

create table servers (
    name text primary key,
    newest_secrets_key bytea not null,
    alive_until timestamptz not null
);

-- Work that one server at a time does, and that lasts too long to hold a connection for.
create table leases (
    name text primary key,
    holder uuid not null,
    until timestamptz not null
);

-- A snapshot in the object store. The row comes first, so that no upload is ever forgotten.
create table packs (
    id uuid primary key,
    sha256 bytea
);

alter table snapshots
    -- It is the state of a session that has left its host, and no user sees it.
    add column is_archive boolean not null default false,
    -- Set once the upload is whole. Snapshots of an archived session share that session's.
    add column pack_id uuid references packs;
create index on snapshots (pack_id) where pack_id is not null;
create index on snapshots (id) where pack_id is null and not doomed;

create table snapshot_copies (
    snapshot_id uuid not null references snapshots,
    host_id uuid not null references hosts,
    -- Why it is not there after all.
    error text,
    is_leaving boolean not null default false,
    primary key (host_id, snapshot_id)
);
create index on snapshot_copies (snapshot_id);

alter table sessions
    add column host_labels jsonb not null default '{}',
    -- Holds its state, from when it leaves one host until it has run on the next.
    add column archive_id uuid references snapshots,
    -- By its run, in millionths of a dollar. A host's ledger knows only what was spent there.
    add column spent_elsewhere bigint not null default 0;
create index on sessions (archive_id) where archive_id is not null;

alter table session_facts
    -- here, packing, leaving or archived.
    add column phase text not null default 'here',
    -- They may still have events of it to ship.
    add column past_hosts uuid[] not null default '{}',
    add column state_since timestamptz not null default now();

-- The snapshot or layer that each session is about to start from.
create view snapshot_needs as
select f.host_id, f.session_id, coalesce(r.snapshot_id, s.layer_id) as snapshot_id
from session_facts f join sessions s on s.id = f.session_id
left join restores r on r.session_id = s.id and r.state = 'pending'
where f.state <> 'deleted' and f.phase = 'here'
  and (r.id is not null or (s.layer_id is not null and not f.has_run and s.archive_id is null));

-- What users would miss, and the object store does not have yet.
create view unpacked_snapshots as
select n.id, c.host_id from snapshots n join snapshot_copies c on c.snapshot_id = n.id
where n.pack_id is null and not n.doomed and n.state = 'done' and not n.is_archive
  and (n.layer_key is null or exists (
      select from templates t join builds b on b.id = t.version_id where b.layers[cardinality(b.layers)] = n.id
  ));
