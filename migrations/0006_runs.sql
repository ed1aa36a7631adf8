-- What its host enforces for its run, and whether the host has ended that.
alter table sessions add column run jsonb;
alter table session_facts add column cutoff text;

create index on events (session_id) where kind = 'model';

create table runs (
    id uuid primary key,
    team_id uuid not null references teams,
    owner_id uuid not null references users,
    name text not null,
    state text not null,
    -- What was asked for, and how far it has come.
    plan jsonb not null,
    progress jsonb not null,
    session_id uuid references sessions,
    -- How much of the present job's output is in the log, and how long the whole log is.
    job_offset bigint not null default 0,
    log_bytes bigint not null default 0,
    -- The server that drives it, for as long as that renews the lease.
    driver uuid,
    lease_until timestamptz not null default '-infinity',
    queued_at timestamptz not null default now(),
    -- It is passed over in the queue until then.
    retry_at timestamptz not null default '-infinity',
    idempotency_key text,
    request_hash bytea not null,
    created_at timestamptz not null default now(),
    ended_at timestamptz,
    unique (owner_id, idempotency_key)
);
create unique index on runs (team_id, name) where state <> 'ended';
create index on runs (team_id, id);
create index on runs (name);
create index on runs (session_id);

create table run_logs (
    run_id uuid not null references runs on delete cascade,
    -- The length of the log, with this row.
    ends_at bigint not null,
    text text not null,
    primary key (run_id, ends_at)
);

-- A team's own profiles and prices, as TOML. They hide the built-in ones.
create table run_documents (
    team_id uuid not null references teams,
    kind text not null,
    name text not null,
    source text not null,
    primary key (team_id, kind, name)
);

create table webhooks (
    id uuid primary key,
    team_id uuid not null references teams,
    name text not null,
    destination text not null,
    format text not null,
    -- Its signing secret, a space, and its URL, sealed as secrets are.
    sealed bytea not null,
    error text,
    unique (team_id, name)
);

create table deliveries (
    id uuid primary key default gen_random_uuid(),
    webhook_id uuid not null references webhooks on delete cascade,
    payload jsonb not null,
    attempts bigint not null default 0,
    next_at timestamptz not null default now()
);
create index on deliveries (next_at);
