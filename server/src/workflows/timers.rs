//! What happens as time passes: sessions end and take checkpoints, pools fill, and trails are signed
//! and pruned. A server that was away catches up when it is back.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use paddock_protocol::{SessionId, host_link::Goal};
use sqlx::PgExecutor;

use super::{
    builds::lifecycle,
    departures, pools,
    runs::{self, Expiry},
};
use crate::{
    catalog::{hosts, secrets, templates},
    error::Result,
    platform::{
        app::App,
        clock,
        job_failures::{self, WHOLE_JOB},
    },
    sessions::{self, Stored, snapshots},
    trail::{bundle, recordings, retention},
};

const INTERVAL: Duration = Duration::from_secs(2);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
const EXPIRY: &str = "expiry";
const CHECKPOINTS: &str = "checkpoints";
pub const ACTOR: &str = "timer";

pub async fn run(app: Arc<App>) -> Infallible {
    tokio::select! {
        never = tend_database(&app) => never,
        never = tend_object_store(&app) => never,
    }
}

async fn tend_database(app: &Arc<App>) -> Infallible {
    let db = &app.db;
    let record = async |job, outcome| job_failures::record(db, job, WHOLE_JOB, &outcome).await;
    loop {
        clock::sleep(INTERVAL).await;
        record(EXPIRY, expire_due(app).await).await;
        record(departures::JOB, departures::catch_up(db).await).await;
        record(CHECKPOINTS, checkpoint(app).await).await;
        record(pools::JOB, pools::tend(app).await).await;
        record("usage totals", hosts::merge_usage(db).await).await;
        record("server heartbeat", secrets::announce_key(app).await).await;
        record("snapshots' expiry", snapshots::drop_expired(db).await).await;
        record("runs' snapshots", runs::drop_unused_snapshots(db).await).await;
        record(lifecycle::JOB, lifecycle::fail_abandoned(db).await).await;
        record("trail signing", bundle::sign_heads(app).await).await;
        if paddock_telemetry::trace::is_exported("METRICS") {
            record("metrics", app.metrics.measure(db).await).await;
        }
    }
}

/// These jobs have a loop of their own, since an object store that is away fails slowly.
async fn tend_object_store(app: &App) -> Infallible {
    let db = &app.db;
    let record = async |job, outcome| job_failures::record(db, job, WHOLE_JOB, &outcome).await;
    // By the calendar, which also counts the time that a laptop has slept.
    let mut pruned = SystemTime::UNIX_EPOCH;
    loop {
        clock::sleep(INTERVAL).await;
        record(recordings::JOB, recordings::seal_finished(app).await).await;
        if !pruned.elapsed().is_ok_and(|elapsed| elapsed < PRUNE_INTERVAL) {
            pruned = SystemTime::now();
            record("trail partitions", retention::make_partitions(db).await).await;
            record(retention::JOB, retention::prune(app).await).await;
            record("unused uploads", templates::prune_uploads(app).await).await;
            record("old failures", job_failures::prune(db).await).await;
        }
    }
}

async fn expire_due(app: &App) -> Result<()> {
    let expired = sqlx::query_scalar!(
        "select id from sessions where goal <> 'deleted' and expires_at < now() order by expires_at"
    );
    let expired = expired.fetch_all(&app.db).await?;
    for (id, attempt) in job_failures::due(&app.db, EXPIRY, expired, sessions::subject).await? {
        attempt.finish(&app.db, &expire(app, id.into()).await).await;
    }
    Ok(())
}

async fn expire(app: &App, id: SessionId) -> Result<()> {
    // Someone may extend its life at any moment.
    let has_expired = |it: &Stored| it.session.expires_at.is_some_and(|at| at < clock::now());
    let stored = sessions::load(&app.db, id).await?;
    if !has_expired(&stored) {
        return Ok(());
    }
    if stored.sandbox.is_some_and(|sandbox| sandbox.pauses) {
        let is_due = |it: &Stored| it.goal == Goal::Running && has_expired(it);
        if let Err(error) =
            sessions::lifecycle::halt_if(&app.db, ACTOR, id, Goal::Paused, is_due).await
            && !error.is_refusal()
        {
            return Err(error);
        }
        return clear_expiry(&app.db, id).await;
    }
    match runs::prepare_expiry(&app.db, ACTOR, id).await? {
        Expiry::Delete => {
            sessions::lifecycle::halt_if(&app.db, ACTOR, id, Goal::Deleted, has_expired).await
        }
        Expiry::Wait => Ok(()),
        Expiry::Keep(why) => {
            let mut tx = app.db.begin().await?;
            sessions::lifecycle::halt_within(&mut tx, ACTOR, id, Goal::Stopped).await?;
            let detail = format!("its time is up, but its disk has work that is not saved: {why}");
            sessions::lifecycle::record(&mut tx, ACTOR, id, "session.keep", Some(detail)).await?;
            clear_expiry(&mut *tx, id).await?;
            Ok(tx.commit().await?)
        }
    }
}

async fn clear_expiry(db: impl PgExecutor<'_>, id: SessionId) -> Result<()> {
    sqlx::query!(
        "update sessions set expires_at = null where id = $1 and expires_at < now()",
        id.0
    )
    .execute(db)
    .await?;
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
        match snapshots::checkpoint(&app.db, ACTOR, id.into()).await {
            // The session is busy or has just halted, and the next checkpoint will do.
            Err(error) if error.is_refusal() => {
                tracing::warn!(session = %id, "no checkpoint this time: {error}");
            }
            ordered => {
                job_failures::record(&app.db, CHECKPOINTS, &sessions::subject(&id), &ordered).await;
            }
        }
    }
    Ok(())
}
