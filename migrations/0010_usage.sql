-- What sessions take of hosts and of quotas, so that placing one does not add up all the others.

-- Only the sums mean anything. A change adds rows, so writers never wait for each other, and a timer merges them.
create table usage (
    host_id uuid not null,
    team_id uuid not null,
    -- False while it is archived. It then counts against its team alone.
    is_on_host boolean not null,
    sessions bigint not null,
    cpus bigint not null,
    memory_mib bigint not null,
    disk_mib bigint not null
);

-- What each session has last been counted as.
create table counted (
    session_id uuid primary key references sessions,
    share usage not null
);

create function recount(it uuid) returns void language plpgsql as $$
declare
    was usage;
    due usage;
begin
    perform from sessions where id = it for no key update;
    select (share).* into was from counted where session_id = it;
    -- A session holds its share until its host says that it has let go.
    select f.host_id, s.team_id, f.phase <> 'archived', 1, s.cpus * holds_memory(s, f)::int,
           s.memory_mib * holds_memory(s, f)::int, s.disk_mib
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

create function recount_intent() returns trigger language plpgsql as $$
begin
    perform recount(new.id);
    return null;
end $$;

create function recount_fact() returns trigger language plpgsql as $$
begin
    perform recount(new.session_id);
    return null;
end $$;

create trigger recount after update of wake, cpus, memory_mib, disk_mib, team_id on sessions
    for each row execute function recount_intent();
create trigger recount after insert or update on session_facts
    for each row execute function recount_fact();

select recount(id) from sessions;

-- For what the servers look for every second.
create index on session_facts (state_since) where state in ('paused', 'stopped') and phase = 'here';
create index on session_facts (host_id) where phase = 'packing';
create index on volumes (host_id);
