alter table sessions
    -- The generation at which someone last asked for it to run.
    add column wake bigint not null default 1,
    add column idle_seconds bigint,
    add column expires_at timestamptz,
    add column checkpoint_seconds bigint,
    add column checkpoints_kept bigint not null default 0,
    add column next_checkpoint_at timestamptz;
create index on sessions (expires_at) where goal <> 'deleted';
create index on sessions (next_checkpoint_at) where goal = 'running';

create table snapshots (
    id uuid primary key,
    session_id uuid not null references sessions,
    owner_id uuid not null references users,
    host_id uuid not null references hosts,
    label text not null,
    is_checkpoint boolean not null,
    cpus bigint not null,
    memory_mib bigint not null,
    disk_mib bigint not null,
    created_at timestamptz not null default now(),
    -- Intent: it is removed as soon as no restore needs it.
    doomed boolean not null,
    -- Fact: pending, done or failed.
    state text not null default 'pending',
    error text,
    finished_at timestamptz
);
create unique index on snapshots (session_id, label) where not doomed;
create index on snapshots (label) where not doomed;
create index on snapshots (session_id) where state = 'pending';

-- Creating a session from a snapshot, a fork, and a restore in place are all one of these.
create table restores (
    id uuid primary key,
    session_id uuid not null references sessions,
    snapshot_id uuid not null references snapshots,
    mode text not null,
    state text not null default 'pending',
    error text
);
create unique index on restores (session_id) where state = 'pending';
create index on restores (snapshot_id) where state = 'pending';

-- Whether a session counts against its host's CPUs and memory: from the request to run it, until
-- the host has said that it let go.
create function holds_memory(s sessions, f session_facts) returns boolean
language sql immutable
as $$ select f.generation < s.wake or f.state not in ('paused', 'stopped', 'failed', 'deleted') $$;

-- The snapshot that a session was created from. Its timeline continues from there.
alter table sessions add column born_of uuid references snapshots;
