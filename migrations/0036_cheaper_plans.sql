-- Nearly every query of a session calls this. The body of a function in SQL is planned anew for each such query,
-- and PL/pgSQL keeps its plans.
create or replace function quarantine_of(session uuid) returns text language plpgsql stable as $$
begin
    if not exists (select from quarantines) then
        return null;
    end if;
    return (select notice from quarantined_sessions where session_id = session order by rank desc limit 1);
end
$$;

-- As two cases, each of which has an index. One condition with `or` reads every session.
create or replace view snapshot_needs as
select f.host_id, f.session_id, r.snapshot_id
from session_facts f join restores r on r.session_id = f.session_id and r.state = 'pending'
where f.state <> 'deleted' and f.phase = 'here'
union all
select f.host_id, f.session_id, s.layer_id
from session_facts f join sessions s on s.id = f.session_id
where f.state <> 'deleted' and f.phase = 'here' and not f.has_run and s.layer_id is not null and s.archive_id is null
    and not exists (select from restores where session_id = s.id and state = 'pending');
create index on session_facts (host_id) where not has_run and state <> 'deleted';

create index on runs (ended_at);

-- Likewise in PL/pgSQL, since every load of a run calls this.
create or replace function hold_of_run(run runs) returns text language plpgsql stable as $$
begin
    return coalesce(quarantine_of(run.session_id), quarantine_of_owner(run.team_id, run.owner_id), (
        select 'its quarantine has been lifted, and its session waits to be woken'
        from quarantine_pauses p join sessions s on s.id = p.session_id
        where run.session_id in (s.id, s.check_of) limit 1
    ));
end
$$;
