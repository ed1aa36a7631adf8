//! What must happen before a run's session is deleted, so that the only copy of the run's work is never lost.

use paddock_protocol::{
    RunId, SessionId,
    api::{RunState, SessionState},
    host_link::Goal,
};
use sqlx::PgPool;

use super::{
    cancellation::cancel,
    judge,
    locked::Locked,
    progress::FinalSave,
    reopen::{self, Before},
    run::{self, StoredRun, wait},
};
use crate::{
    error::{Result, RunError},
    platform::app::App,
    sessions::{lifecycle, settling},
};

/// What is to become of a session whose time is up.
pub enum Expiry {
    Delete,
    /// The session's run is being saved. Ask again.
    Wait,
    /// The session's disk has work that could not be saved, for this reason.
    Keep(String),
}

async fn run_in(db: &PgPool, session: SessionId) -> Result<Option<RunId>> {
    let run = sqlx::query_scalar!("select id from runs where session_id = $1", session.0);
    Ok(run.fetch_optional(db).await?.map(RunId))
}

/// Checks can take long, and need only the snapshot, so a run that was reopened is not waited for.
fn is_done_with_session(run: &StoredRun) -> bool {
    let attempt = &run.attempt;
    let is_only_checking = run.state == RunState::Checking
        && attempt.reopening.is_some()
        && attempt.final_save == FinalSave::Done
        && attempt.is_inspected;
    run.state == RunState::Ended || is_only_checking
}

/// Starts whatever the run needs before its session can be deleted. With `retries`, a save that has failed is
/// tried again.
async fn advance(db: &PgPool, actor: &str, id: RunId, retries: bool) -> Result<Expiry> {
    let mut locked = Locked::take(db, id).await?;
    if !is_done_with_session(&locked.run) {
        let is_reopened = locked.run.attempt.reopening.is_some();
        drop(locked);
        if !is_reopened {
            cancel(db, actor, id).await?;
        }
        return Ok(Expiry::Wait);
    }
    let Some(session) = reopen::session_with_work(&mut locked.tx, &locked.run).await? else {
        return Ok(Expiry::Delete);
    };
    // A session that could not be paused has never had to wake.
    let is_in_doubt =
        locked.run.attempt.save_error.is_some() || session.session.state == SessionState::Running;
    if !(reopen::has_woken(&locked.run, &session) || (retries && is_in_doubt)) {
        return Ok(judge::unsaved_work(&locked.run).map_or(Expiry::Delete, Expiry::Keep));
    } else if !session.session.host_online {
        return Ok(Expiry::Keep("its host is offline".to_owned()));
    } else if locked.run.state == RunState::Ended {
        locked.reopen(actor, &session, Before::Deletion).await?;
        locked.commit().await?;
    }
    Ok(Expiry::Wait)
}

pub async fn prepare_expiry(db: &PgPool, actor: &str, session: SessionId) -> Result<Expiry> {
    match run_in(db, session).await? {
        Some(run) => advance(db, actor, run, false).await,
        None => Ok(Expiry::Delete),
    }
}

/// Deletes any session for a person. Unless `is_forced`, a run's work is saved first.
pub async fn delete_session(
    app: &App,
    actor: &str,
    session: SessionId,
    is_forced: bool,
) -> Result<()> {
    if !is_forced {
        prepare_deletion(app, actor, session).await?;
    }
    lifecycle::halt(&app.db, actor, session, Goal::Deleted).await
}

/// Cancels the session's run if the run is at work, and fails unless all the run's work is saved.
pub async fn prepare_deletion(app: &App, actor: &str, session: SessionId) -> Result<()> {
    let Some(id) = run_in(&app.db, session).await? else { return Ok(()) };
    let before = run::load(&app.db, id).await?;
    let mut expiry = advance(&app.db, actor, id, true).await?;
    let mut run = before.clone();
    // A run that is cancelled in the queue is not saved then, and may need the second round.
    for _ in 0..2 {
        if !matches!(expiry, Expiry::Wait) {
            break;
        }
        run = wait(app, id, settling::DELETE_WAIT, is_done_with_session).await?;
        if !is_done_with_session(&run) {
            break;
        }
        expiry = advance(&app.db, actor, id, false).await?;
    }
    let why = match (expiry, run.attempt.waiting_for) {
        (Expiry::Delete, _) => return Ok(()),
        (Expiry::Keep(why), _) => format!("not all of its work is saved: {why}"),
        (Expiry::Wait, Some(why)) => format!("its work is not saved yet: {why}"),
        (Expiry::Wait, None) => "its work is still being saved".to_owned(),
    };
    let name = &run.name;
    let state = match before.state == RunState::Ended || before.attempt.reopening.is_some() {
        true => "is kept, because",
        false => "is cancelled, but its session is kept, because",
    };

    Err(RunError::Unsaved {
        name: name.to_string(),
        state: state.to_string(),
        why: why.to_string(),
    }
    .into())
}
