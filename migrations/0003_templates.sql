-- A layer is the disk after one step of a template's build. Its key covers that step and all before.
alter table snapshots
    add column with_memory boolean not null default true,
    add column layer_key bytea;
create index on snapshots (layer_key) where layer_key is not null and not doomed;

alter table sessions
    -- What its disk started as: one of these two.
    add column built_in text default 'base',
    add column layer_id uuid references snapshots,
    -- The user and variables that its template gives to commands.
    add column process_defaults jsonb not null default '{}',
    add column volumes jsonb not null default '[]',
    add column disk_rate jsonb not null default '{}',
    add column is_builder boolean not null default false,
    -- Set while it waits in a warm pool, where nobody can see it.
    add column pool_id uuid;
create index on sessions (layer_id) where layer_id is not null;
create index on sessions (pool_id) where pool_id is not null and goal <> 'deleted';

create table templates (
    id uuid primary key,
    team_id uuid not null references teams,
    owner_id uuid not null references users,
    name text not null,
    -- The build that new sessions start from.
    version_id uuid,
    unique (team_id, name)
);

-- A template keeps its version and its newest build. Their layers are the step cache.
create table builds (
    id uuid primary key,
    template_id uuid not null references templates on delete cascade,
    definition jsonb not null,
    state text not null default 'building',
    error text,
    session_id uuid references sessions,
    layers uuid[] not null default '{}',
    -- Known when it has succeeded.
    size jsonb,
    process_defaults jsonb,
    -- The server that runs it moves this on.
    alive_until timestamptz not null,
    created_at timestamptz not null default now()
);
create unique index on builds (template_id) where state = 'building';
create index on builds (template_id, id);

create table build_logs (
    build_id uuid not null references builds on delete cascade,
    seq bigserial not null,
    text text not null,
    primary key (build_id, seq)
);

create table pools (
    id uuid primary key,
    team_id uuid not null references teams,
    owner_id uuid not null references users,
    template text not null,
    cpus bigint not null,
    memory_mib bigint not null,
    disk_mib bigint not null,
    count bigint not null,
    error text,
    retry_at timestamptz not null default now(),
    unique (team_id, template, cpus, memory_mib, disk_mib)
);

create table volumes (
    id uuid primary key,
    team_id uuid not null references teams,
    owner_id uuid not null references users,
    host_id uuid not null references hosts,
    name text not null,
    size_mib bigint not null,
    -- Its one writer. Cleared when the host says that the session is gone.
    session_id uuid references sessions,
    -- The row goes when the host has removed the file.
    doomed boolean not null default false,
    created_at timestamptz not null default now()
);
create unique index on volumes (team_id, name) where not doomed;
create index on volumes (session_id);
