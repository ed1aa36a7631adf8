-- States are enums, so Postgres refuses a misspelt state in any query that the build checks.
create type session_goal as enum ('running', 'paused', 'stopped', 'deleted');
create type observed_state as enum (
    'starting', 'running', 'pausing', 'paused', 'stopping', 'stopped', 'failed', 'deleted'
);
create type session_phase as enum ('here', 'packing', 'leaving', 'archived');
create type run_state as enum (
    'installing', 'queued', 'cloning', 'setting_up', 'running', 'saving', 'checking', 'ended'
);
create type build_state as enum ('building', 'succeeded', 'failed');
-- Of a snapshot or a restore.
create type order_state as enum ('pending', 'done', 'failed');

-- These compare the columns with text, and are made again below.
drop view snapshot_needs, unpacked_snapshots;
drop index sessions_live_name, sessions_expires_at_idx, sessions_next_checkpoint_at_idx, sessions_pool_id_idx,
    session_facts_host_id_idx, session_facts_host_id_idx1, session_facts_state_since_idx,
    snapshots_session_id_idx, snapshots_expires_at_idx,
    restores_session_id_idx, restores_session_id_idx1, restores_snapshot_id_idx,
    builds_template_id_idx, runs_team_id_name_idx;

alter table sessions alter goal type session_goal using goal::session_goal;
alter table session_facts
    alter state drop default,
    alter state type observed_state using state::observed_state,
    alter state set default 'starting',
    alter phase drop default,
    alter phase type session_phase using phase::session_phase,
    alter phase set default 'here';
alter table snapshots
    alter state drop default,
    alter state type order_state using state::order_state,
    alter state set default 'pending';
alter table restores
    alter state drop default,
    alter state type order_state using state::order_state,
    alter state set default 'pending';
alter table builds
    alter state drop default,
    alter state type build_state using state::build_state,
    alter state set default 'building';
alter table runs alter state type run_state using state::run_state;

-- Garbage is removed as soon as nothing needs it.
alter table snapshots rename doomed to is_garbage;
alter table volumes rename doomed to is_garbage;

create unique index sessions_live_name on sessions (team_id, name) where goal <> 'deleted';
create index on sessions (pool_id) where pool_id is not null and goal <> 'deleted';
create index on session_facts (host_id) where state <> 'deleted';
create index on session_facts (host_id) where phase = 'packing';
create index on session_facts (state_since) where state in ('paused', 'stopped') and phase = 'here';
create index on snapshots (session_id) where state = 'pending';
create index on snapshots (expires_at) where expires_at is not null and not is_garbage;
create unique index on restores (session_id) where state = 'pending';
create index on restores (session_id) where state = 'failed';
create index on restores (snapshot_id) where state = 'pending';
create unique index on builds (template_id) where state = 'building';
create unique index on runs (team_id, name) where state <> 'ended';

-- The snapshot or layer that each session is about to start from.
create view snapshot_needs as
select f.host_id, f.session_id, coalesce(r.snapshot_id, s.layer_id) as snapshot_id
from session_facts f join sessions s on s.id = f.session_id
left join restores r on r.session_id = s.id and r.state = 'pending'
where f.state <> 'deleted' and f.phase = 'here'
    and (r.id is not null or (s.layer_id is not null and not f.has_run and s.archive_id is null));

-- What users would miss, and the object store does not have yet.
create view unpacked_snapshots as
select n.id, c.host_id from snapshots n join snapshot_copies c on c.snapshot_id = n.id
where n.pack_id is null and not n.is_garbage and n.state = 'done' and not n.is_archive
    and (n.layer_key is null or exists (
        select from templates t join builds b on b.id = t.version_id where b.layers[cardinality(b.layers)] = n.id
    ));
