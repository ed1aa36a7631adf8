alter table sessions
    -- What it was given. `policy` and `bindings` are worked out from this, and say what is enforced.
    add column access jsonb not null default '{}',
    add column bindings jsonb not null default '[]';

create table policies (
    id uuid primary key,
    team_id uuid not null references teams,
    owner_id uuid not null references users,
    name text not null,
    version bigint not null,
    is_default boolean not null default false,
    unique (team_id, name)
);
create unique index on policies (team_id) where is_default;

create table policy_versions (
    policy_id uuid not null references policies on delete cascade,
    version bigint not null,
    source text not null,
    policy jsonb not null,
    author_id uuid not null references users,
    created_at timestamptz not null default now(),
    primary key (policy_id, version)
);

-- Only those that have been learned.
create table presets (
    name text primary key,
    allow jsonb not null,
    learned_at timestamptz not null default now()
);

create table secrets (
    id uuid primary key,
    team_id uuid not null references teams,
    owner_id uuid not null references users,
    name text not null,
    version uuid not null unique,
    -- A format byte, the key's id, a nonce, and the value under XChaCha20-Poly1305.
    sealed bytea not null,
    -- How its placeholders start. It never changes, since running programs hold them.
    prefix text not null,
    destinations jsonb not null,
    env text[] not null,
    place jsonb not null,
    updated_at timestamptz not null default now(),
    unique (team_id, name)
);
