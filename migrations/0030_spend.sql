-- What calls to models have cost, by the minute, in millionths of a dollar. The rows outlast events, sessions and
-- runs. The trail's lock guards them.
create table spend (
    session_id uuid not null,
    minute timestamptz not null,
    model text not null,
    -- The session whose ledger has paid: the session itself, or the one that it is a fork of.
    account uuid not null,
    team_id uuid not null,
    owner_id uuid not null,
    -- Set for a run's own session, its forks and its checks.
    run_id uuid,
    cost bigint not null,
    calls bigint not null,
    unpriced_calls bigint not null,
    primary key (session_id, minute, model)
);
create index on spend (account) include (cost);
create index on spend (team_id, minute) include (cost);

insert into spend
select s.id, date_trunc('minute', e.time), coalesce(e.detail ->> 'answered_by', e.detail ->> 'model'),
       coalesce(s.fork_of, s.id), s.team_id, s.owner_id,
       (select id from runs where session_id = coalesce(s.check_of, s.fork_of, s.id) limit 1),
       least(coalesce(sum((e.detail ->> 'cost')::numeric), 0), 1e15), count(*),
       count(*) filter (where e.detail ->> 'cost' is null)
from events e join sessions s on s.id = e.session_id
where e.kind = 'model' and e.source = 'host'
group by 1, 2, 3;

-- A run's own total covers events that were pruned before `spend` was filled.
drop function spent_by_run;
create function spent_from(ledger uuid) returns bigint
language sql stable
as $$
    select least(1e18, floor(greatest(
        0,
        (select sum(cost) from spend where account = ledger),
        (select max((progress ->> 'cost_usd')::numeric) * 1e6 from runs where session_id = ledger)
    )))::bigint
$$;

create function spent_this_month(team uuid) returns bigint
language sql stable
as $$
    select least(1e18, coalesce(sum(cost), 0))::bigint from spend
    where team_id = team and minute >= date_trunc('month', now(), 'UTC')
$$;

create function monthly_cap(team uuid) returns bigint
language sql stable
as $$ select ((quota ->> 'monthly_spend_usd')::numeric * 1e6)::bigint from teams where id = team $$;

-- The budget of a session that is no run's.
alter table sessions add column budget bigint;

-- Each account's share of its team's monthly cap. Both amounts are totals for the account's whole life.
create table shares (
    account uuid primary key,
    team_id uuid not null references teams,
    -- What hosts are told.
    ledger_limit bigint not null,
    -- The highest limit that a host may still be using.
    reserved bigint not null
);
create index on shares (team_id);
