-- What `paddock me set` has set. Signing in goes by `email` alone.
alter table users add column git_name text, add column git_email text;

-- The disks that runs' installs have left, for later runs. A snapshot that loses its row here is discarded.
create table cached_installs (
    key text primary key,
    snapshot_id uuid not null unique references snapshots,
    -- The run that installed. Purging the run removes the entry, unless this is set to null first.
    run_id uuid references runs on delete cascade,
    team_id uuid not null references teams,
    owner_id uuid not null references users,
    lineage uuid not null,
    -- Of the secrets that the install could use.
    secret_versions uuid[] not null,
    -- What the disk takes beside its template, as its host has measured.
    disk_mib bigint not null,
    used_at timestamptz not null default now(),
    expires_at timestamptz not null
);
create index on cached_installs (run_id);
