-- Hosts' batches are stored side by side, so an event can commit after one with a higher id. Before a transaction
-- draws ids, it therefore publishes the last id so far, as the key of an advisory lock. The key starts with "ev".
create function publish_last_event_id() returns trigger language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared((x'6576'::bigint << 48) + coalesce(pg_sequence_last_value('events_id_seq'), 0));
    return null;
end
$$;
create trigger publish_last_event_id before insert on events for each statement execute function publish_last_event_id();

-- Every event that has an id and is not committed yet has a higher id than this. Null if there is no such event.
create function uncommitted_events_after() returns bigint language sql as $$
    select min(((classid::bigint & 65535) << 32) + objid::bigint) from pg_locks
    where locktype = 'advisory' and mode = 'ShareLock' and objsubid = 1 and classid::bigint >> 16 = x'6576'::bigint
      and database = (select oid from pg_database where datname = current_database())
$$;
