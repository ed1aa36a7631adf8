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
