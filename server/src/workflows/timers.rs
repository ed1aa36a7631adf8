//! What time does to sessions: expiry and checkpoints. A server that was away catches up when it is back.

use paddock_protocol::{SessionId, host_link::Goal};

use super::runs::{self, Expiry};
use crate::{
    error::Result,
    platform::{app::App, clock, runner::Round},
    sessions::{self, StoredSession, intent, lifecycle, snapshots, store::timers},
    trail::TIMER,
};

pub async fn expire_due(round: Round) -> Result<()> {
    let app = &round.app;
    let expired = sqlx::query_scalar!(
        "select id from sessions join session_timers on session_id = id
         where goal <> 'deleted' and expires_at < now() and quarantine_of(id) is null order by expires_at"
    );
    round
        .each(expired.fetch_all(&app.db).await?, sessions::subject, |id| expire(app, id.into()))
        .await
}

async fn expire(app: &App, id: SessionId) -> Result<()> {
    // Someone may extend the session's life at any moment.
    let has_expired =
        |it: &StoredSession| it.session.expires_at.is_some_and(|at| at < clock::now());
    let stored = sessions::load(&app.db, id).await?;
    if !has_expired(&stored) {
        return Ok(());
    }
    if stored.sandbox.is_some_and(|sandbox| sandbox.pauses) {
        let is_due = |it: &StoredSession| it.goal == Goal::Running && has_expired(it);
        if let Err(error) = lifecycle::halt_if(&app.db, TIMER, id, Goal::Paused, is_due).await
            && !error.is_refusal()
        {
            return Err(error);
        }
        return timers::clear_passed_expiry(&app.db, id).await;
    }
    match runs::prepare_expiry(&app.db, TIMER, id).await? {
        Expiry::Delete => lifecycle::halt_if(&app.db, TIMER, id, Goal::Deleted, has_expired).await,
        Expiry::Wait => Ok(()),
        Expiry::Keep(why) => {
            let mut tx = app.db.begin().await?;
            lifecycle::halt_within(&mut tx, TIMER, id, Goal::Stopped).await?;
            let detail = format!("its time is up, but its disk has work that is not saved: {why}");
            intent::record(&mut tx, TIMER, id, "session.keep", Some(detail)).await?;
            timers::clear_passed_expiry(&mut *tx, id).await?;
            Ok(tx.commit().await?)
        }
    }
}

pub async fn checkpoint(round: Round) -> Result<()> {
    let app = &round.app;
    let due = timers::due_checkpoints(&app.db).await?;
    round.each(due, sessions::subject, |id| take_checkpoint(app, id.into())).await
}

/// The timer moves on in the transaction that orders the checkpoint, so a round that is cut short skips none.
async fn take_checkpoint(app: &App, id: SessionId) -> Result<()> {
    let mut tx = app.db.begin().await?;
    let stored = intent::lock(&mut tx, id).await?;
    if stored.goal != Goal::Running || !timers::take_due_checkpoint(&mut tx, id).await? {
        return Ok(());
    }
    match snapshots::checkpoint(&mut tx, TIMER, &stored).await {
        // The session is busy or has just halted, and the next checkpoint will do.
        Err(error) if error.is_refusal() => {
            tracing::warn!(session = %id, "no checkpoint this time: {error}");
        }
        ordered => ordered?,
    }
    Ok(tx.commit().await?)
}
