//! What happens as time passes: sessions end and take checkpoints, pools fill, and trails are signed
//! and pruned. A server that was away catches up when it is back.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use paddock_protocol::host_link::Goal;

use super::{lifecycle, pools};
use crate::{
    App,
    error::Result,
    events::{bundle, recordings, retention},
    runs, snapshots, templates,
};

const INTERVAL: Duration = Duration::from_secs(2);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
pub const ACTOR: &str = "timer";

pub async fn run(app: Arc<App>) -> Infallible {
    // By the calendar, which also counts the time that a laptop has slept.
    let mut pruned = SystemTime::UNIX_EPOCH;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let mut outcomes = vec![
            expire(&app).await,
            crate::departures::catch_up(&app.db).await,
            checkpoint(&app).await,
            pools::tend(&app).await,
            crate::hosts::merge_usage(&app.db).await,
            crate::secrets::announce_key(&app).await,
            runs::drop_unused_snapshots(&app.db).await,
            templates::builds::fail_abandoned(&app.db).await,
            recordings::seal_finished(&app).await,
            bundle::sign_heads(&app).await,
        ];
        if paddock_telemetry::trace::is_exported("METRICS") {
            outcomes.push(app.metrics.measure(&app.db).await);
        }
        if !pruned.elapsed().is_ok_and(|elapsed| elapsed < PRUNE_INTERVAL) {
            pruned = SystemTime::now();
            outcomes.push(retention::make_partitions(&app.db).await);
            outcomes.push(retention::prune(&app).await);
            outcomes.push(templates::prune_uploads(&app).await);
        }
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .for_each(|error| tracing::warn!("timers: {error}"));
    }
}

async fn expire(app: &App) -> Result<()> {
    let due = sqlx::query!(
        "select id, goal, (sandbox -> 'pauses')::boolean as pauses from sessions where goal <> 'deleted' and expires_at < now() limit 1000"
    );
    for session in due.fetch_all(&app.db).await? {
        let id = session.id;
        if session.pauses == Some(true) {
            if session.goal == "running"
                && let Err(error) = lifecycle::halt(&app.db, ACTOR, id.into(), Goal::Paused).await
                && !error.is_refusal()
            {
                return Err(error);
            }
            sqlx::query!(
                "update sessions set expires_at = null where id = $1 and expires_at < now()",
                id
            )
            .execute(&app.db)
            .await?;
        } else if runs::cancel_in(&app.db, ACTOR, id.into()).await?.is_none() {
            lifecycle::halt(&app.db, ACTOR, id.into(), Goal::Deleted).await?;
        }
    }
    Ok(())
}

/// Moving the time on is what claims a checkpoint, so two servers do not both order it.
async fn checkpoint(app: &App) -> Result<()> {
    let due = sqlx::query_scalar!(
        "update sessions s set next_checkpoint_at = now() + make_interval(secs => checkpoint_seconds)
         from session_facts f
         where f.session_id = s.id and s.goal = 'running' and s.next_checkpoint_at < now()
           and f.state = 'running' and f.generation = s.generation
         returning s.id"
    );
    for id in due.fetch_all(&app.db).await? {
        if let Err(error) = snapshots::checkpoint(&app.db, ACTOR, id.into()).await {
            tracing::warn!(session = %id, "no checkpoint this time: {error}");
        }
    }
    Ok(())
}
