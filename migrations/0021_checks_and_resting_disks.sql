-- In a session that checks a run's work: the run's own session, whose trail shows the check's traffic.
alter table sessions add column check_of uuid references sessions;
create index on sessions (check_of) where check_of is not null;

-- What the files of an ended run's session really take, as its host has measured them.
alter table session_facts add column disk_used_mib bigint;

-- A session that is at rest cannot grow, so a measured one counts for no more than it holds.
create function holds_disk(s sessions, f session_facts) returns bigint
language sql immutable
as $$ select case when holds_memory(s, f) then s.disk_mib else least(s.disk_mib, f.disk_used_mib) end $$;

create or replace function recount(it uuid) returns void language plpgsql as $$
declare
    was usage;
    due usage;
begin
    perform from sessions where id = it for no key update;
    select (share).* into was from counted where session_id = it;
    -- A session holds its share until its host says that it has let go.
    select f.host_id, s.team_id, f.phase <> 'archived', 1, s.cpus * holds_memory(s, f)::int,
           s.memory_mib * holds_memory(s, f)::int, holds_disk(s, f)
    into due from sessions s join session_facts f on f.session_id = s.id where s.id = it and f.state <> 'deleted';
    if was is not distinct from due then
        return;
    end if;
    if was is not null then
        delete from counted where session_id = it;
        insert into usage values (was.host_id, was.team_id, was.is_on_host, -1, -was.cpus, -was.memory_mib, -was.disk_mib);
    end if;
    if due is not null then
        insert into counted values (it, due);
        insert into usage values (due.*);
    end if;
end $$;
