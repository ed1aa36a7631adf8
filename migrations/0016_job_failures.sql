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
