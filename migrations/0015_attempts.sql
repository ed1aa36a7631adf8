-- Rises whenever another server takes a run's lease. Every write of the driver checks it.
alter table runs add column fence bigint not null default 0;

-- The host has delivered every event that it had recorded by then. Null if it has never said.
alter table hosts add column events_until timestamptz;

-- The attempt with the highest number is the present one.
create table run_attempts (
    run_id uuid not null references runs on delete cascade,
    number bigint not null,
    progress jsonb not null,
    primary key (run_id, number)
);

-- Of earlier attempts, only their number was kept.
insert into run_attempts
select id, number, jsonb_build_object('number', number)
from runs, generate_series(1, (progress #>> '{attempt,number}')::bigint - 1) as number;

-- `verdict` was the agent's until the check had ended, and then the run's. Each now has its own key.
insert into run_attempts
select id, (attempt ->> 'number')::bigint,
    attempt - '{has_job,checker,verdict}'::text[] || jsonb_build_object(
        'job', case when (attempt ->> 'has_job')::boolean or state = 'saving' then
            case state when 'cloning' then 'clone' when 'setting_up' then 'setup'
                       when 'running' then 'agent' when 'saving' then 'agent' end
        end,
        'final_save', case when state in ('checking', 'ended') then 'done' else 'due' end,
        'helper', case when state = 'checking' then attempt -> 'checker' end,
        'helpers_started', case when state = 'checking' then 1 else 0 end,
        'ending', case
            when state = 'ended' and attempt #>> '{verdict,0}' = 'succeeded'
                then jsonb_build_array('succeeded', split_part(attempt #>> '{verdict,1}', ',', 1))
            else attempt -> 'verdict'
        end,
        'verdict', case when state = 'ended' then attempt -> 'verdict' end,
        'commit', progress -> 'head_commit',
        'is_inspected', state = 'ended'
    )
from runs, lateral (select progress -> 'attempt' as attempt) as present;

-- A run's bundle and diff each had one name in the object store. Each version now has its own.
update runs set progress = progress - '{attempt,head_commit,saved_at,diffstat,risky_files}'::text[] || jsonb_build_object(
    'save', case when progress ->> 'saved_at' is not null then jsonb_build_object(
        'saved_at', progress -> 'saved_at',
        'commit', progress -> 'head_commit',
        'object', 'bundle'
    ) end,
    'inspection', case when progress ->> 'diffstat' is not null then jsonb_build_object(
        'commit', progress -> 'head_commit',
        'diffstat', progress -> 'diffstat',
        'risky_files', progress -> 'risky_files',
        'object', 'diff'
    ) end
);
