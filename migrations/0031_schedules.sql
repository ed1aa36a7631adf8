create table schedules (
    id uuid primary key,
    team_id uuid not null references teams,
    name text not null,
    owner_id uuid not null references users,
    -- The API key that set the schedule. The schedule stops once that key is gone, so this is no foreign key.
    key_id uuid not null,
    cron text not null,
    time_zone text not null,
    until time,
    -- The run to start. Its variables are sealed.
    request jsonb not null,
    -- Null once the schedule has stopped.
    next_at timestamptz,
    -- The number in the name of the latest run.
    last_number bigint not null default 0,
    -- Why the schedule has stopped, or why its latest turn started no run.
    problem text,
    unique (team_id, name)
);

alter table runs add column schedule_id uuid references schedules on delete set null;
create index on runs (schedule_id, id) where schedule_id is not null;
