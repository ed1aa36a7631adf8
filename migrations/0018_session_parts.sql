-- What a session may reach.
create table session_access (
    session_id uuid primary key references sessions on delete cascade,
    -- What the session was given. `policy` and `bindings` follow from this, and say what is enforced.
    access jsonb not null default '{}',
    policy jsonb not null default '{}',
    bindings jsonb not null default '[]',
    -- The server works `policy` out again when it starts.
    is_outdated boolean not null default false
);
insert into session_access select id, access, policy, bindings, policy_is_outdated from sessions;

-- What time does to a session.
create table session_timers (
    session_id uuid primary key references sessions on delete cascade,
    expires_at timestamptz,
    -- Set for a session that an E2B SDK has made. Says what `expires_at` does.
    sandbox jsonb,
    checkpoint_seconds bigint,
    checkpoints_kept bigint not null default 0,
    next_checkpoint_at timestamptz
);
insert into session_timers
select id, expires_at, sandbox, checkpoint_seconds, checkpoints_kept, next_checkpoint_at from sessions;
create index on session_timers (expires_at) where expires_at is not null;
create index on session_timers (next_checkpoint_at) where next_checkpoint_at is not null;

alter table sessions
    drop access, drop policy, drop bindings, drop policy_is_outdated,
    drop expires_at, drop sandbox, drop checkpoint_seconds, drop checkpoints_kept, drop next_checkpoint_at;

-- For the timers, which look only at sessions that still exist.
create index on sessions (id) where goal <> 'deleted';
