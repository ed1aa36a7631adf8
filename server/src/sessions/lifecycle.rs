//! Changing what is wanted of a session. Requests take turns on the session's row, and the last one wins.
//!
//! A stop is never overtaken, since its caller relies on the guest's processes having ended. The
//! host is told of a later goal only once the host has confirmed the stop.

use paddock_protocol::{
    HostId, Mebibytes, Resources, SessionId,
    api::{Resize, SessionState},
    host_link::Goal,
};
use sqlx::{PgConnection, PgPool};

use super::{
    archive, forks, intent,
    placement::{self, PlacementRequest},
    restored,
    state::Phase,
    store::{
        quarantine_pauses,
        rows::{self, set_supervision},
        snapshots,
    },
    stored::{self, StoredSession, not_running},
};
use crate::{
    catalog::{quotas, templates::resized},
    error::{Error, Result, SessionError},
    platform::changes::{Change, announce},
};

/// Asks for a locked session to run at this size, if there is the room. A seal stays as it is.
///
/// An ended run's session needs no room for the disk that it has released, or a full host could neither
/// save nor delete such a session. Whoever lifts the seal asks for [`StoredSession::room_to_wake`].
pub async fn wake(tx: &mut PgConnection, stored: &StoredSession, size: Resources) -> Result<()> {
    stored.require_not_quarantined()?;
    restored::require_not_held(tx, stored).await?;
    if matches!(stored.phase, Phase::Here | Phase::Packing) {
        forks::check_one_ledger(tx, stored.session.id, stored.host).await?;
    }
    if !stored.holds_memory {
        let more = Resources { disk: Mebibytes(size.disk.0 - stored.session.size.disk.0), ..size };
        match stored.phase {
            Phase::Here | Phase::Packing => {
                _ = placement::place(
                    tx,
                    &placement::PlacementRequest::staying_on(stored.host, more),
                )
                .await?
            }
            Phase::Leaving | Phase::Archived => placement::lock(tx).await?,
        }
        quotas::check(tx, stored.team, 0, more).await?;
    }
    if stored.asleep_since.is_some() {
        give_sleep_back(tx, stored.session.id).await?;
    }
    quarantine_pauses::take(tx, stored.session.id).await?;
    rows::prepare_wake(tx, stored.session.id, size).await?;
    intent::revise(tx, stored, Goal::Running, true).await?;
    archive::bring_back(tx, stored, size).await
}

/// Time that a run has slept for an answer does not count against its `--timeout`, whoever wakes the run.
async fn give_sleep_back(tx: &mut PgConnection, id: SessionId) -> Result<()> {
    // The caller may have changed the run's limits since it read the session.
    let stored = stored::load(&mut *tx, id).await?;
    let Some(mut run) = stored.run.clone() else { return Ok(()) };
    run.deadline = stored.deadline();
    set_supervision(tx, id, &run).await?;
    forks::follow(tx, id, &run).await
}

/// Has `host` hold one of its own sessions, with no egress, until someone asks for that session to run.
pub async fn fail(db: &PgPool, session: SessionId, host: HostId, fault: &str) -> Result<()> {
    let mut tx = db.begin().await?;
    if rows::set_fault(&mut tx, session, host, fault).await? {
        announce(&mut tx, Change::Intent { session, host }).await?;
    }
    Ok(tx.commit().await?)
}

/// Like [`run`], and the only way for an ended run's session to get its egress and secrets back.
pub async fn resume(db: &PgPool, actor: &str, id: SessionId) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, id).await?;
    let sealed = stored.run.as_ref().filter(|run| run.is_over() && stored.goal != Goal::Deleted);
    match sealed {
        Some(run) if !stored.is_lost() => {
            if !stored.holds_memory {
                placement::place(&mut tx, &placement_to_wake(&stored)).await?;
                quotas::check(&mut tx, stored.team, 0, stored.room_to_wake()).await?;
            }
            let unsealed = forks::unsealed(&mut tx, run, stored.fork_of).await?;
            set_supervision(&mut tx, id, &unsealed).await?;
            wake(&mut tx, &stored, stored.session.size).await?;
            let detail = "with its egress and secrets".to_owned();
            intent::record(&mut tx, actor, id, "session.resume", Some(detail)).await?;
        }
        _ => run_locked(&mut tx, actor, &stored, Resize::default()).await?,
    }
    Ok(tx.commit().await?)
}

/// Wakes a paused session for a command, if `may_wake` still says so once the session is locked.
pub async fn wake_if(
    db: &PgPool,
    actor: &str,
    id: SessionId,
    may_wake: impl Fn(&StoredSession) -> bool,
) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, id).await?;
    if may_wake(&stored) {
        run_locked(&mut tx, actor, &stored, Resize::default()).await?;
    }
    Ok(tx.commit().await?)
}

/// Wakes a paused session, starts a stopped one, or tries a failed one again. Asking twice changes nothing.
pub async fn run(db: &PgPool, actor: &str, id: SessionId, resize: Resize) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, id).await?;
    run_locked(&mut tx, actor, &stored, resize).await?;
    Ok(tx.commit().await?)
}

async fn run_locked(
    tx: &mut PgConnection,
    actor: &str,
    stored: &StoredSession,
    resize: Resize,
) -> Result<()> {
    let name = &stored.session.name;
    let state = stored.session.state;
    let old = stored.session.size;
    let size = resized(old, resize)?;
    if stored.is_lost() && stored.goal != Goal::Deleted {
        return Err(SessionError::Lost { name: name.to_string() }.into());
    } else if stored.goal == Goal::Deleted {
        return Err(not_running(&stored.session));
    } else if size.disk < old.disk {
        return Err(Error::invalid(format!("a disk can only grow. Ask for {} or more", old.disk)));
    } else if size != old && state != SessionState::Stopped {
        return Err(SessionError::NotStopped { name: name.to_string() }.into());
    } else if stored.goal == Goal::Running
        && matches!(state, SessionState::Running | SessionState::Starting)
    {
        return Ok(());
    }
    wake(tx, stored, size).await?;
    let action = if stored.goal == Goal::Stopped { "session.start" } else { "session.resume" };
    intent::record(tx, actor, stored.session.id, action, (size != old).then(|| size.to_string()))
        .await
}

/// Pauses, stops or deletes a session. A delete works from any state, and with the host away.
pub async fn halt(db: &PgPool, actor: &str, id: SessionId, goal: Goal) -> Result<()> {
    halt_if(db, actor, id, goal, |_| true).await
}

/// Like [`halt`], if `is_due` still says so once the session is locked.
pub async fn halt_if(
    db: &PgPool,
    actor: &str,
    id: SessionId,
    goal: Goal,
    is_due: impl Fn(&StoredSession) -> bool,
) -> Result<()> {
    let mut tx = db.begin().await?;
    if is_due(&intent::lock(&mut tx, id).await?) {
        halt_within(&mut tx, actor, id, goal).await?;
    }
    Ok(tx.commit().await?)
}

/// Like [`halt`], as part of a larger transaction.
pub async fn halt_within(
    tx: &mut PgConnection,
    actor: &str,
    id: SessionId,
    goal: Goal,
) -> Result<()> {
    let stored = intent::lock(tx, id).await?;
    if goal != Goal::Paused {
        stored.require_not_quarantined()?;
    }
    // This request is later than any wake that a quarantine owes.
    quarantine_pauses::take(tx, id).await?;
    let has_no_memory =
        stored.goal == Goal::Stopped || stored.session.state == SessionState::Failed;
    // A pause that the host could not carry out may be asked for again.
    if stored.goal == goal && stored.session.state != SessionState::Running {
        return Ok(());
    } else if stored.goal == Goal::Deleted || (goal == Goal::Paused && has_no_memory) {
        return Err(not_running(&stored.session));
    }
    intent::revise(tx, &stored, goal, false).await?;
    let action = match goal {
        Goal::Deleted => "session.delete",
        Goal::Stopped => "session.stop",
        _ => "session.pause",
    };
    if goal == Goal::Deleted {
        snapshots::discard_checkpoints(tx, id).await?;
    }
    if goal == Goal::Stopped {
        rows::await_stop(tx, id).await?;
    }
    archive::note_halt(tx, &stored, goal).await?;
    intent::record(tx, actor, id, action, None).await
}

/// Confirms the pending stop of a locked session, which its host has reported stopped at `generation`. The
/// host is then told of any later goal.
pub async fn note_stopped(tx: &mut PgConnection, id: SessionId, generation: i64) -> Result<()> {
    if !rows::confirm_stop(tx, id, generation).await? {
        return Ok(());
    }
    let stored = stored::load(&mut *tx, id).await?;
    match stored.goal {
        Goal::Running | Goal::Paused => {
            intent::revise(tx, &stored, stored.goal, stored.goal == Goal::Running).await
        }
        _ => Ok(()),
    }
}

/// The room that a session takes when it wakes at its present size.
pub fn placement_to_wake(stored: &StoredSession) -> PlacementRequest {
    match stored.phase {
        Phase::Here | Phase::Packing => {
            PlacementRequest::staying_on(stored.host, stored.room_to_wake())
        }
        Phase::Leaving | Phase::Archived => archive::placement_of(stored, stored.session.size),
    }
}
