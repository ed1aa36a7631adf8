//! Changing what is wanted of a session. Requests take turns on its row, and the last one wins.
//!
//! A stop is never overtaken, since its caller relies on the guest's processes having ended. The
//! host is told of a later goal only once it has confirmed the stop.

use std::time::Duration;

use paddock_protocol::{
    HostId, Mebibytes, Resources, SessionId,
    api::{Resize, Session, SessionState, User, wire_name},
    event::{Action, Detail},
    host_link::Goal,
    run::Supervision,
};
use paddock_telemetry::trace;
use sqlx::{PgConnection, PgPool};

use super::{
    Stored,
    archive::{self, Phase},
    create::resized,
    forks, load, not_running, placement, restored,
    snapshots::outcomes,
    wait,
};
use crate::{
    catalog::quotas,
    error::{Error, Result},
    platform::{
        app::App,
        changes::{Change, announce},
    },
    trail,
};

/// For any change to take effect. Hosts give up sooner than this.
pub const SETTLE_LIMIT: Duration = Duration::from_secs(3600);

pub const DELETE_WAIT: Duration = Duration::from_secs(120);

/// Returns the session as it is once no other request is changing it.
pub async fn lock(tx: &mut PgConnection, id: SessionId) -> Result<Stored> {
    sqlx::query!("select id from sessions where id = $1 for no key update", id.0)
        .fetch_one(&mut *tx)
        .await?;
    load(tx, id).await
}

/// Gives a locked session a new generation, and tells its host.
pub async fn revise(tx: &mut PgConnection, stored: &Stored, goal: Goal, wake: bool) -> Result<()> {
    sqlx::query!(
        "update sessions
         set goal = $2, generation = generation + 1, traceparent = $4, changed_at = now(),
             wake = case when $3 then generation + 1 else wake end
         where id = $1",
        stored.session.id.0,
        wire_name(&goal),
        wake,
        trace::current(),
    )
    .execute(&mut *tx)
    .await?;
    announce(tx, Change::Intent { session: stored.session.id, host: stored.host }).await
}

/// Asks for a locked session to run at this size, if there is the room. A seal stays as it is.
pub async fn wake(tx: &mut PgConnection, stored: &Stored, size: Resources) -> Result<()> {
    restored::require_not_held(tx, stored).await?;
    if matches!(stored.phase, Phase::Here | Phase::Packing) {
        forks::check_one_ledger(tx, stored.session.id, stored.host).await?;
    }
    if !stored.holds_memory {
        let more = Resources { disk: Mebibytes(size.disk.0 - stored.session.size.disk.0), ..size };
        match stored.phase {
            Phase::Here | Phase::Packing => {
                _ = placement::place(tx, &placement::Wish::staying_on(stored.host, more)).await?
            }
            Phase::Leaving | Phase::Archived => placement::take_turn(tx).await?,
        }
        quotas::check(tx, stored.team, 0, more).await?;
    }
    sqlx::query!(
        "update sessions set cpus = $2, memory_mib = $3, disk_mib = $4, fault = null where id = $1",
        stored.session.id.0,
        i64::from(size.cpus),
        i64::from(size.memory.0),
        i64::from(size.disk.0),
    )
    .execute(&mut *tx)
    .await?;
    revise(tx, stored, Goal::Running, true).await?;
    archive::recall(tx, stored, size).await
}

/// Has `host` hold one of its own sessions, with no egress, until someone asks for that session to run.
pub async fn fail(db: &PgPool, session: SessionId, host: HostId, fault: &str) -> Result<()> {
    let mut tx = db.begin().await?;
    let failed = sqlx::query!(
        "update sessions s set fault = $3, generation = s.generation + 1, changed_at = now()
         from session_facts f where s.id = $1 and (f.session_id, f.host_id) = ($1, $2) and fault is null",
        session.0,
        host.0,
        fault,
    );
    if failed.execute(&mut *tx).await?.rows_affected() > 0 {
        announce(&mut tx, Change::Intent { session, host }).await?;
    }
    Ok(tx.commit().await?)
}

pub async fn record(
    tx: &mut PgConnection,
    actor: &str,
    session: SessionId,
    action: &str,
    detail: Option<String>,
) -> Result<()> {
    trail::record(tx, session, Detail::Api(Action::new(actor, action, detail))).await
}

/// For a locked session. Its host hears of this with the next revision.
pub async fn set_supervision(
    tx: &mut PgConnection,
    id: SessionId,
    run: &Supervision,
) -> Result<()> {
    sqlx::query!("update sessions set run = $2 where id = $1", id.0, serde_json::to_value(run)?)
        .execute(tx)
        .await?;
    Ok(())
}

/// Like [`run`], and the only way for an ended run's session to get its egress and secrets back.
pub async fn resume(db: &PgPool, actor: &str, id: SessionId) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = lock(&mut tx, id).await?;
    let sealed = stored.run.as_ref().filter(|run| run.is_over() && stored.goal != Goal::Deleted);
    match sealed {
        Some(run) if !stored.is_lost() => {
            let unsealed = forks::unsealed(&mut tx, run, stored.fork_of).await?;
            set_supervision(&mut tx, id, &unsealed).await?;
            wake(&mut tx, &stored, stored.session.size).await?;
            let detail = "with its egress and secrets".to_owned();
            record(&mut tx, actor, id, "session.resume", Some(detail)).await?;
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
    may_wake: impl Fn(&Stored) -> bool,
) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = lock(&mut tx, id).await?;
    if may_wake(&stored) {
        run_locked(&mut tx, actor, &stored, Resize::default()).await?;
    }
    Ok(tx.commit().await?)
}

/// Wakes, starts, or tries again. Asking twice changes nothing.
pub async fn run(db: &PgPool, actor: &str, id: SessionId, resize: Resize) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = lock(&mut tx, id).await?;
    run_locked(&mut tx, actor, &stored, resize).await?;
    Ok(tx.commit().await?)
}

async fn run_locked(
    tx: &mut PgConnection,
    actor: &str,
    stored: &Stored,
    resize: Resize,
) -> Result<()> {
    let (name, state, old) = (&stored.session.name, stored.session.state, stored.session.size);
    let size = resized(old, resize)?;
    if stored.is_lost() && stored.goal != Goal::Deleted {
        return Err(Error::conflict(
            "not_running",
            format!("{name} was lost with its host. `paddock rm {name}` frees the name"),
        ));
    } else if stored.goal == Goal::Deleted {
        return Err(not_running(&stored.session));
    } else if size.disk < old.disk {
        return Err(Error::invalid(format!("a disk can only grow. Ask for {} or more", old.disk)));
    } else if size != old && state != SessionState::Stopped {
        return Err(Error::conflict(
            "not_stopped",
            format!("to change its size, run `paddock stop {name}` first"),
        ));
    } else if stored.goal == Goal::Running
        && matches!(state, SessionState::Running | SessionState::Starting)
    {
        return Ok(());
    }
    wake(tx, stored, size).await?;
    let action = if stored.goal == Goal::Stopped { "session.start" } else { "session.resume" };
    record(tx, actor, stored.session.id, action, (size != old).then(|| size.to_string())).await
}

/// Pauses, stops or deletes. A delete works from any state, and with the host away.
pub async fn halt(db: &PgPool, actor: &str, id: SessionId, goal: Goal) -> Result<()> {
    halt_if(db, actor, id, goal, |_| true).await
}

/// Like [`halt`], if `is_due` still says so once the session is locked.
pub async fn halt_if(
    db: &PgPool,
    actor: &str,
    id: SessionId,
    goal: Goal,
    is_due: impl Fn(&Stored) -> bool,
) -> Result<()> {
    let mut tx = db.begin().await?;
    if is_due(&lock(&mut tx, id).await?) {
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
    let stored = lock(tx, id).await?;
    let has_no_memory =
        stored.goal == Goal::Stopped || stored.session.state == SessionState::Failed;
    // A pause that the host could not carry out may be asked for again.
    if stored.goal == goal && stored.session.state != SessionState::Running {
        return Ok(());
    } else if stored.goal == Goal::Deleted || (goal == Goal::Paused && has_no_memory) {
        return Err(not_running(&stored.session));
    }
    revise(tx, &stored, goal, false).await?;
    let action = match goal {
        Goal::Deleted => "session.delete",
        Goal::Stopped => "session.stop",
        _ => "session.pause",
    };
    if goal == Goal::Deleted {
        outcomes::drop_checkpoints(tx, id).await?;
    }
    if goal == Goal::Stopped {
        sqlx::query!("update sessions set pending_stop = generation where id = $1", id.0)
            .execute(&mut *tx)
            .await?;
    }
    archive::note_halt(tx, &stored, goal).await?;
    record(tx, actor, id, action, None).await
}

/// For a locked session that its host has reported stopped, under the intent of this generation.
pub async fn note_stopped(tx: &mut PgConnection, id: SessionId, generation: i64) -> Result<()> {
    let confirmed = sqlx::query!(
        "update sessions set pending_stop = null where id = $1 and pending_stop <= $2",
        id.0,
        generation
    );
    if confirmed.execute(&mut *tx).await?.rows_affected() == 0 {
        return Ok(());
    }
    let stored = load(&mut *tx, id).await?;
    match stored.goal {
        Goal::Running | Goal::Paused => {
            revise(tx, &stored, stored.goal, stored.goal == Goal::Running).await
        }
        _ => Ok(()),
    }
}

/// Waits until the session is no longer on its way anywhere, or its host is away.
pub async fn until_steady(app: &App, id: SessionId) -> Result<Stored> {
    wait(app, id, SETTLE_LIMIT, |it| !it.is_moving() || !it.session.host_online).await
}

/// Waits for a request to take effect, and says so if the session is not `wanted`. After a stop
/// that was carried out, a later request may have woken the session already.
pub async fn settle(app: &App, id: SessionId, wanted: SessionState) -> Result<Stored> {
    use SessionState::{Failed, Paused, Running, Stopped, Stopping};
    let was_stopped =
        |it: &Stored| wanted == Stopped && !it.is_stop_pending && it.session.state != Stopping;
    let is_settled = |it: &Stored| was_stopped(it) || !it.is_moving() || !it.session.host_online;
    let stored = wait(app, id, SETTLE_LIMIT, is_settled).await?;
    let name = &stored.session.name;
    let state = stored.session.state;
    match (state, &stored.session.detail) {
        _ if state == wanted || was_stopped(&stored) => Ok(stored),
        _ if stored.is_moving() => Err(host_is_away(&stored)),
        (Running, Some(reason)) if stored.goal == Goal::Paused => {
            withdraw_pause(&app.db, id).await?;
            Err(Error::conflict("pause_failed", format!("{name} is still running: {reason}")))
        }
        (Failed, _) => Err(not_running(&stored.session)),
        (Paused, Some(reason)) if stored.goal == Goal::Running => Err(Error::conflict(
            "superseded",
            format!("{name} was woken, but its host has paused it, because {reason}"),
        )),
        _ => Err(Error::conflict(
            "superseded",
            format!(
                "{name} may have been {} for a moment, but another request came later, and {name} is {}",
                wire_name(&wanted),
                wire_name(&state)
            ),
        )),
    }
}

/// Like [`settle`]. An error also says what has changed since `before`, and stays so.
pub async fn settle_from(app: &App, before: &Stored, wanted: SessionState) -> Result<Stored> {
    let id = before.session.id;
    let mut error = match settle(app, id, wanted).await {
        Err(error) if !error.is_database_away() => error,
        settled => return settled,
    };
    let now = load(&app.db, id).await?;
    let is_sealed = |it: &Stored| it.run.as_ref().is_some_and(Supervision::is_over);
    if now.session.size != before.session.size {
        error = error.noting(&format!("Its size has changed to {}", now.session.size));
    }
    if is_sealed(before) && !is_sealed(&now) {
        error = error.noting("It has been given back its egress and secrets");
    }
    Err(error)
}

/// Whoever is told that a pause failed must not have it happen later after all.
async fn withdraw_pause(db: &PgPool, id: SessionId) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = lock(&mut tx, id).await?;
    if (stored.goal, stored.session.state) == (Goal::Paused, SessionState::Running) {
        revise(&mut tx, &stored, Goal::Running, false).await?;
    }
    Ok(tx.commit().await?)
}

/// For a request that stands, and that the host has not carried out yet.
pub fn host_is_away(stored: &Stored) -> Error {
    let host = &stored.session.host;
    let detail = match stored.session.host_online {
        true => format!("the host {host} has not finished. It is still trying to do this"),
        false => format!("the host {host} has not answered. It will do this when it is back"),
    };
    Error::unavailable("host_offline", detail)
}

/// Waits for a new session, and removes it if it fails before it has ever run. A later request may
/// have paused or stopped the session already.
pub async fn until_started(app: &App, user: &User, id: SessionId) -> Result<Session> {
    use SessionState::{Deleted, Deleting, Failed, Starting};
    let is_settled =
        |it: &Stored| !it.is_moving() || (it.session.state != Starting && !it.session.host_online);
    let stored = wait(app, id, SETTLE_LIMIT, is_settled).await?;
    let name = &stored.session.name;
    let failure = match stored.session.state {
        Deleting | Deleted => {
            let detail = format!("{name} was created, and has already been deleted");
            return Err(Error::conflict("not_running", detail));
        }
        Failed if !stored.has_run => Some(stored.session.detail.clone().unwrap_or_default()),
        Failed | Starting => {
            return Err(not_running(&stored.session).about(&format!("{name} was created")));
        }
        // A stop hides that its snapshot could not be restored.
        _ if !stored.has_run => outcomes::failed_restore(&app.db, id).await?,
        _ => None,
    };
    let Some(failure) = failure else { return Ok(stored.session) };
    halt(&app.db, &user.name, id, Goal::Deleted).await?;
    wait(app, id, DELETE_WAIT, is_gone).await?;
    let detail = format!("{name} did not start, and was removed: {failure}");
    Err(Error::conflict("start_failed", detail))
}

pub fn is_gone(Stored { session, .. }: &Stored) -> bool {
    session.state == SessionState::Deleted || !session.host_online
}
