-- Copies the one run `:copies` times, `:nightly` for each night. Each copy has a session, an attempt and a trail.
create function pg_temp.old_id(time_of timestamptz) returns uuid language sql as $$
    select (lpad(to_hex((extract(epoch from time_of) * 1000)::bigint), 12, '0') || left(md5(random()::text), 20))::uuid
$$;
create temporary table copies as
select 'night-' || n || '-run' as name, at, pg_temp.old_id(at) as run, pg_temp.old_id(at) as session
from generate_series(1, :copies) as n,
    lateral (select now() - n / :nightly * interval '1 day' - interval '1 hour' - n * interval '1 ms' as at) it;

create function pg_temp.copy(name_of regclass, original text, changes text) returns void language plpgsql as $$
begin
    execute format(
        'insert into %1$s select (jsonb_populate_record(it, jsonb_build_object(%3$s))).*
         from %1$s it, copies c where %2$s order by c.at', name_of, original, changes);
end
$$;
select
    pg_temp.copy('sessions', 'it.id = (select session_id from runs)', $$'id', c.session, 'name', c.name, 'idempotency_key', null$$),
    pg_temp.copy('session_facts', 'it.session_id = (select session_id from runs)', $$'session_id', c.session$$),
    pg_temp.copy('session_access', 'it.session_id = (select session_id from runs)', $$'session_id', c.session$$),
    pg_temp.copy('session_timers', 'it.session_id = (select session_id from runs)', $$'session_id', c.session$$),
    pg_temp.copy('events', 'it.session_id = (select session_id from runs)', $$'session_id', c.session, 'time', c.at$$),
    pg_temp.copy('runs', 'true', $$'id', c.run, 'name', c.name, 'session_id', c.session, 'idempotency_key', null,
        'created_at', c.at, 'ended_at', c.at$$),
    pg_temp.copy('run_attempts', 'true', $$'run_id', c.run$$);
