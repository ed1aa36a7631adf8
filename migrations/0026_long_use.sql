alter table hosts
    add column machine text not null default '',
    -- What takes the room in the host's store, as the host last measured it.
    add column store jsonb;

-- Only an upload that is listed here is ever removed unasked.
create table uploads (
    team_id uuid not null,
    digest bytea not null,
    uploaded_at timestamptz not null default now(),
    primary key (team_id, digest)
);

-- For the count of recent gaps in the metrics, and for telling which recordings the trail knows.
create index on events (stored_at) where kind = 'gap';
create index on events (session_id) where kind = 'recording';
