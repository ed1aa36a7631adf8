//! Ending a run early, by itself or with its session.

use paddock_protocol::{
    RunId, SessionId,
    api::{RunOutcome, RunState, wire_name},
};
use sqlx::PgPool;

use super::{Locked, driver, wait};
use crate::{
    App,
    changes::{Change, announce},
    error::{Error, Result},
    sessions::lifecycle,
};

pub async fn cancel(db: &PgPool, actor: &str, id: RunId) -> Result<()> {
    let mut locked = Locked::take(db, id).await?;
    ask_to_stop(&mut locked, actor).await?;
    locked.commit().await
}

/// Gives the agent no last seconds: its session loses egress and secrets at once, and is then saved.
pub async fn cancel_and_seal(db: &PgPool, actor: &str, id: RunId) -> Result<()> {
    let mut locked = Locked::take(db, id).await?;
    if let Some(session) = locked.run.session.filter(|_| locked.run.state != RunState::Ended) {
        locked.supervise(session, None, |run| run.is_sealed = true).await?;
    }
    ask_to_stop(&mut locked, actor).await?;
    if locked.run.state == RunState::Running {
        locked.run.state = RunState::Saving;
    }
    locked.commit().await
}

async fn ask_to_stop(locked: &mut Locked, actor: &str) -> Result<()> {
    if locked.run.state == RunState::Ended || locked.run.progress.attempt.stop.is_some() {
        return Ok(());
    }
    locked.stop((RunOutcome::Cancelled, format!("{actor} cancelled it"))).await?;
    locked.record(actor, "run.cancel", wire_name(&locked.state_before)).await
}

/// Before a session is deleted: cancels the run that is at work in it, if there is one.
pub async fn cancel_in(db: &PgPool, actor: &str, session: SessionId) -> Result<Option<RunId>> {
    let active = sqlx::query_scalar!(
        "select id from runs where session_id = $1 and state <> 'ended'",
        session.0
    );
    let Some(id) = active.fetch_optional(db).await?.map(RunId) else { return Ok(None) };
    cancel(db, actor, id).await.map(|()| Some(id))
}

/// For a delete, which would otherwise destroy work that has not been saved.
pub async fn end_in(app: &App, actor: &str, session: SessionId) -> Result<()> {
    let Some(id) = cancel_in(&app.db, actor, session).await? else { return Ok(()) };
    let run = wait(app, id, lifecycle::DELETE_WAIT, |run| run.state == RunState::Ended).await?;
    let why = match (run.state, run.progress.attempt.save_error) {
        (RunState::Ended, None) => return Ok(()),
        (_, Some(error)) => format!("its work could not be saved: {error}"),
        (_, None) => "its work is still being saved".to_owned(),
    };
    Err(Error::conflict(
        "busy",
        format!(
            "the run {} is cancelled, but {why}. `--force` deletes its session all the same",
            run.name
        ),
    ))
}

/// A run's snapshot goes with its session, unless it was asked to be kept.
pub async fn drop_unused_snapshots(db: &PgPool) -> Result<()> {
    let mut tx = db.begin().await?;
    let doomed = sqlx::query!("update snapshots n set doomed = true from runs r join sessions s on s.id = r.session_id
         where n.label = $1 and not n.doomed and n.session_id = s.id and s.goal = 'deleted' and r.state = 'ended'",
        driver::SNAPSHOT_LABEL,
    );
    if doomed.execute(&mut *tx).await?.rows_affected() > 0 {
        announce(&mut tx, Change::Garbage).await?;
    }
    Ok(tx.commit().await?)
}
