-- What background jobs could not do. The subject is empty when a job failed as a whole.
create table job_failures (
    job text not null,
    subject text not null,
    error text not null,
    attempts integer not null default 1,
    first_failed_at timestamptz not null default now(),
    last_failed_at timestamptz not null default now(),
    primary key (job, subject)
);

-- The generation of a stop that its host has not yet confirmed. Later requests wait for that stop.
alter table sessions add column pending_stop bigint;

-- A restore keeps the state that it replaces, as a snapshot that expires.
alter table snapshots add column expires_at timestamptz;
create index on snapshots (expires_at) where expires_at is not null and not doomed;
alter table restores add column kept_id uuid references snapshots;
create index on restores (session_id) where state = 'failed';
