-- What the host has said that it can enforce.
alter table hosts add column capabilities jsonb not null default '[]';

-- Why its host must hold it, with no egress. A request to run it clears this.
alter table sessions add column fault text;

-- In a fork of a run's session, however distant: that session.
alter table sessions add column fork_of uuid;
create index on sessions (fork_of) where fork_of is not null;

-- A run's own session and all its forks, which share one budget.
create function sessions_of_run(origin uuid) returns uuid[]
language sql stable
as $$ select origin || array(select id from sessions where fork_of = origin) $$;

-- In millionths of a dollar. The run's own total outlasts events that have been pruned.
create function spent_by_run(origin uuid) returns bigint
language sql stable
as $$
    select least(1e18, floor(greatest(
        0,
        (select sum((detail ->> 'cost')::numeric) from events
         where session_id in (select unnest(sessions_of_run(origin))) and kind = 'model' and source = 'host'),
        (select max((progress ->> 'cost_usd')::numeric) * 1e6 from runs where session_id = origin)
    )))::bigint
$$;

-- An `epoch` above this one means that the database has been restored, and nothing has been done about that yet.
alter table installation add column settled_epoch bigint not null default 0;
update installation set settled_epoch = epoch;

-- After a restore these open nothing until an admin has adopted them, since any may have been revoked.
alter table api_keys add column is_restored boolean not null default false;
alter table ssh_keys add column is_restored boolean not null default false;
-- The same, for signing in through OIDC.
alter table users add column is_restored boolean not null default false;

-- Sessions whose rows may be older than what their hosts know.
create table restored_sessions (
    session_id uuid primary key references sessions,
    -- As the backup had it.
    generation bigint not null,
    -- Why it waits for an admin. Null while it waits for its host's report.
    hold text,
    -- A host has it in a state that the backup lacks, and `intent` is what that host was following.
    is_found boolean not null default false,
    intent jsonb,
    -- The backup had no such session, or had it waiting in a pool.
    is_new boolean not null default false
);
