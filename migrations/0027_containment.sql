create type rank as enum ('member', 'owner', 'admin');

-- Each of `session_id`, `user_id` and `team_id` narrows what a quarantine covers. With none, it covers everything.
create table quarantines (
    id uuid primary key,
    session_id uuid references sessions,
    user_id uuid references users,
    team_id uuid references teams,
    actor_id uuid not null references users,
    -- The least rank that may lift the quarantine.
    rank rank not null,
    reason text,
    -- What whoever runs into the quarantine is told.
    notice text not null,
    created_at timestamptz not null default clock_timestamp()
);

-- In an investigator's copy, which never has a network: the session that was copied.
alter table sessions add column evidence_of uuid references sessions;

-- A run's helpers and forks go with the run's session. An investigator's copy escapes only the quarantines
-- that are older than the copy.
create view quarantined_sessions as
select s.id as session_id, q.id as quarantine_id, q.rank, q.notice
from quarantines q join sessions s
    on (q.session_id is null or q.session_id in (s.id, s.check_of, s.fork_of))
    and (q.team_id is null or q.team_id = s.team_id)
    and (q.user_id is null or q.user_id in (s.owner_id, (select owner_id from sessions where id = s.check_of)))
where s.pool_id is null and (s.evidence_of is null or q.created_at > s.created_at);

-- The notice of a quarantine that covers the session, or null.
create function quarantine_of(session uuid) returns text
language sql stable
as $$ select notice from quarantined_sessions where session_id = session order by rank desc limit 1 $$;

-- Likewise, for whatever a user has or makes in a team.
create function quarantine_of_owner(team uuid, owner uuid) returns text
language sql stable
as $$
    select notice from quarantines
    where session_id is null and coalesce(team_id = team, true) and coalesce(user_id = owner, true)
    order by rank desc limit 1
$$;

-- The sessions that a quarantine has paused, and that wake when no quarantine covers them any more.
create table quarantine_pauses (
    session_id uuid primary key references sessions,
    paused_at timestamptz not null default now()
);

-- Why no server may take a run's next step, or null.
create function hold_of_run(run runs) returns text
language sql stable
as $$
    select coalesce(quarantine_of(run.session_id), quarantine_of_owner(run.team_id, run.owner_id), (
        select 'its quarantine has been lifted, and its session waits to be woken'
        from quarantine_pauses p join sessions s on s.id = p.session_id
        where run.session_id in (s.id, s.check_of) limit 1
    ))
$$;

-- Destinations that nothing in the installation may reach.
create table blocks (
    rule text primary key,
    actor_id uuid not null references users,
    reason text,
    created_at timestamptz not null default now()
);
