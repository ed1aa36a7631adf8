//! Keeps snapshots and sessions where they belong: in the object store, and off hosts that are draining.

mod transfer;

use std::sync::Arc;

use paddock_protocol::{HostId, SnapshotId};

use crate::{
    error::{ErrorKind, Result, SnapshotError},
    platform::{app::App, leases::Fence, runner::Round},
    sessions::{self, snapshots::packs},
};

const DEFAULT_ARCHIVE_SECONDS: u32 = 24 * 3600;

/// With one host and a folder, the object store is most likely the same disk.
async fn is_store_elsewhere(app: &App) -> Result<bool> {
    let has_several_hosts =
        sqlx::query_scalar!(r#"select count(*) > 1 as "several!" from hosts where not revoked"#);
    Ok(has_several_hosts.fetch_one(&app.db).await? || app.config.s3.is_some())
}

/// Archives the sessions that have rested for long, and the sessions on hosts that are draining.
pub async fn archive_due(round: Round) -> Result<()> {
    let app = &round.app;
    let usual = is_store_elsewhere(app).await?.then_some(DEFAULT_ARCHIVE_SECONDS);
    let leaving = sqlx::query_scalar!(
        r#"with resting as (
               select session_id from session_facts
               where state in ('paused', 'stopped') and phase = 'here' and state_since < now() - make_interval(secs => $2)
               union select session_id from session_facts
               where host_id = any(array(select id from hosts where draining)) and state <> 'deleted' and phase = 'here'
           ), due as (
               select f.* from resting join session_facts f using (session_id) join sessions s on s.id = f.session_id
               where f.has_run and s.archive_id is null and s.goal <> 'deleted' and f.generation >= s.generation
                 and s.pool_id is null and not s.is_builder and s.run ->> 'deadline' is null
                 and not exists (select from runs where session_id = s.id and state <> 'ended')
                 and not exists (select from restores where session_id = s.id and state = 'pending')
                 and not exists (select from restored_sessions where session_id = s.id)
                 and not exists (select from volumes where session_id = s.id)
               union all select * from session_facts where phase = 'packing' and state <> 'deleted'
           ) select session_id as "id!" from due where host_id = any($1) order by state_since limit 1000"#,
        &app.links.hosts(),
        app.config.archive_after_seconds.or(usual).map(f64::from),
    );
    let leaving = leaving.fetch_all(&app.db).await?;
    round.spawn_each(leaving, sessions::subject, transfer::archive).await
}

/// Places the archived sessions that were asked to run while they were on their way out.
pub async fn wake_archived(round: Round) -> Result<()> {
    let app = &round.app;
    let wanted = sqlx::query_scalar!(
        "select id from sessions s join session_facts f on f.session_id = s.id
         where archive_id is not null and goal = 'running' and phase = 'archived'
           and not exists (select from restored_sessions where session_id = s.id) order by changed_at"
    );
    let wanted = wanted.fetch_all(&app.db).await?;
    round.each(wanted, sessions::subject, |id| transfer::unarchive(app, id.into())).await
}

pub async fn upload_snapshots(round: Round) -> Result<()> {
    let app = &round.app;
    let unpacked = sqlx::query!(
        r#"select n.id as "id!", h.id as host from unpacked_snapshots n join hosts h on h.id = n.host_id
           where h.id = any($1) and ($2 or h.draining) order by n.id desc limit 1000"#,
        &app.links.hosts(),
        is_store_elsewhere(app).await?,
    );
    let unpacked = unpacked.map(|row| (row.id.into(), row.host.into())).fetch_all(&app.db).await?;
    round
        .spawn_each(unpacked, |(snapshot, _)| format!("snapshot {snapshot}"), upload_snapshot)
        .await
}

/// The pack has a lease of its own, which the upload's writes check.
async fn upload_snapshot(
    app: Arc<App>,
    (snapshot, host): (SnapshotId, HostId),
    _: Fence,
) -> Result<()> {
    match packs::export(&app, snapshot, host).await {
        Err(error) if matches!(error.kind(), ErrorKind::Snapshot(SnapshotError::BeingUploaded)) => {
            Ok(())
        }
        exported => exported,
    }
}
