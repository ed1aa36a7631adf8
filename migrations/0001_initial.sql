-- Migrations are append-only once released.

create table installation (
    only_row boolean primary key default true check (only_row),
    -- Raised after a restore from backup, so that hosts prefer the restored intents.
    epoch bigint not null
);
insert into installation (epoch) values (1);

create table teams (
    id uuid primary key,
    name text not null unique,
    created_at timestamptz not null default now()
);

create table users (
    id uuid primary key,
    name text not null unique,
    admin boolean not null,
    created_at timestamptz not null default now()
);

create table memberships (
    user_id uuid not null references users on delete cascade,
    team_id uuid not null references teams on delete cascade,
    role text not null,
    primary key (user_id, team_id)
);

create table ssh_keys (
    id uuid primary key,
    user_id uuid not null references users on delete cascade,
    fingerprint text not null unique,
    public_key text not null,
    comment text not null,
    created_at timestamptz not null default now(),
    -- That of the API key which added it.
    expires_at timestamptz
);
create index on ssh_keys (user_id);

-- Every secret in this schema is 256 random bits, so a plain SHA-256 protects it.
create table api_keys (
    id uuid primary key,
    user_id uuid not null references users on delete cascade,
    name text not null,
    secret_hash bytea not null unique,
    created_at timestamptz not null default now(),
    expires_at timestamptz
);
create index on api_keys (user_id);

create table enrolment_tokens (
    secret_hash bytea primary key,
    expires_at timestamptz not null
);

create table hosts (
    id uuid primary key,
    name text not null unique,
    secret_hash bytea not null unique,
    version text not null default '',
    vmm text not null default '',
    cpus bigint not null default 0,
    memory_mib bigint not null default 0,
    disk_mib bigint not null default 0,
    last_seen timestamptz,
    online_until timestamptz not null default '-infinity'
);

-- Intent: what users asked for. Only the API writes here.
create table sessions (
    id uuid primary key,
    team_id uuid not null references teams,
    owner_id uuid not null references users,
    name text not null,
    template text not null,
    cpus bigint not null,
    memory_mib bigint not null,
    disk_mib bigint not null,
    policy jsonb not null,
    env jsonb not null,
    labels jsonb not null,
    goal text not null,
    generation bigint not null default 1,
    traceparent text,
    idempotency_key text,
    request_hash bytea not null,
    created_at timestamptz not null default now(),
    changed_at timestamptz not null default now(),
    unique (owner_id, idempotency_key)
);
create unique index sessions_live_name on sessions (team_id, name) where goal <> 'deleted';
create index on sessions (name);
create index on sessions (team_id, id);

-- Fact: where a session is, and what its host last saw. After placement only reports write here.
create table session_facts (
    session_id uuid primary key references sessions,
    host_id uuid not null references hosts,
    state text not null default 'starting',
    detail text,
    has_run boolean not null default false,
    is_held boolean not null default false,
    epoch bigint not null default 0,
    generation bigint not null default 0,
    seq bigint not null default 0
);
create index on session_facts (host_id) where state <> 'deleted';

-- Split by when an event was stored, and not by when it happened, so that retention takes the start
-- of a hash chain and never its middle. The server makes a partition for each week.
create table events (
    -- Assigned under one lock, so rows become visible in this order.
    id bigserial not null,
    -- No foreign keys: the trail outlives what it describes.
    session_id uuid,
    team_id uuid,
    seq bigint not null,
    time timestamptz not null,
    source text not null,
    kind text not null,
    detail jsonb not null,
    hash bytea not null,
    stored_at timestamptz not null default clock_timestamp()
) partition by range (stored_at);
create index on events (id);
create index on events (session_id, time, id);
create index on events (session_id, id);
create index on events (time, id);
create index on events (session_id, (detail ->> 'destination'), time) where kind = 'socket';

-- The two ends of each session's trail. Administration has the nil id.
create table event_heads (
    session_id uuid primary key,
    seq bigint not null,
    hash bytea not null,
    gaps bigint not null,
    guest_log uuid,
    guest_offset bigint,
    signed_seq bigint not null default 0,
    -- The signature for the last event that retention has removed, and its hash.
    pruned jsonb,
    pruned_hash bytea not null default '',
    recorded_bytes bigint not null default 0
);
create index on event_heads (session_id) where seq > signed_seq;

create table event_checkpoints (
    session_id uuid not null,
    seq bigint not null,
    time timestamptz not null,
    signature bytea not null,
    primary key (session_id, seq)
);

-- How much of each of a host's spool segments is stored.
create table spool_cursors (
    host_id uuid not null references hosts on delete cascade,
    spool_id uuid not null,
    stored bigint not null,
    primary key (host_id, spool_id)
);
