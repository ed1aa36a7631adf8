//! Waiting for a host to carry out a request, and saying truly how the request went.

use std::time::Duration;

use paddock_protocol::{
    SessionId,
    api::{Session, SessionState, User, wire_name},
    host_link::Goal,
    run::Supervision,
};
use sqlx::PgPool;

use super::{
    intent,
    lifecycle::halt,
    store::restores,
    stored::{self, StoredSession, not_running, wait},
};
use crate::{
    error::{Error, HostError, Result, SessionError},
    platform::app::App,
};

/// How long to wait for any change to take effect. Hosts give up sooner than this.
pub const SETTLE_LIMIT: Duration = Duration::from_secs(3600);
pub const DELETE_WAIT: Duration = Duration::from_secs(120);

/// Waits until the session is no longer on its way anywhere, or its host is away.
pub async fn until_steady(app: &App, id: SessionId) -> Result<StoredSession> {
    wait(app, id, SETTLE_LIMIT, |it| !it.is_moving() || !it.session.host_online).await
}

/// Waits for a request to take effect, and says so if the session is not `wanted`. After a stop
/// that was carried out, a later request may have woken the session already.
pub async fn settle(app: &App, id: SessionId, wanted: SessionState) -> Result<StoredSession> {
    use SessionState::{Failed, Paused, Running, Stopped, Stopping};
    let was_stopped = |it: &StoredSession| {
        wanted == Stopped && !it.is_stop_pending && it.session.state != Stopping
    };
    let is_settled =
        |it: &StoredSession| was_stopped(it) || !it.is_moving() || !it.session.host_online;
    let stored = wait(app, id, SETTLE_LIMIT, is_settled).await?;
    let name = &stored.session.name;
    let state = stored.session.state;
    match (state, &stored.session.detail) {
        _ if state == wanted || was_stopped(&stored) => Ok(stored),
        _ if stored.is_moving() => Err(host_is_away(&stored)),
        (Running, Some(reason)) if stored.goal == Goal::Paused => {
            withdraw_pause(&app.db, id).await?;
            Err(SessionError::PauseFailed { name: name.to_string(), reason: reason.to_string() }
                .into())
        }
        (Failed, _) => Err(not_running(&stored.session)),
        (Paused, Some(reason)) if stored.goal == Goal::Running => {
            Err(SessionError::PausedByHost { name: name.to_string(), reason: reason.to_string() }
                .into())
        }
        _ => Err(SessionError::Overtaken {
            name: name.to_string(),
            wanted: wire_name(&wanted),
            state: wire_name(&state),
        }
        .into()),
    }
}

/// Like [`settle`]. An error also says what has changed since `before`, and stays changed.
pub async fn settle_from(
    app: &App,
    before: &StoredSession,
    wanted: SessionState,
) -> Result<StoredSession> {
    let id = before.session.id;
    let mut error = match settle(app, id, wanted).await {
        Err(error) if !error.is_database_away() => error,
        settled => return settled,
    };
    let now = stored::load(&app.db, id).await?;
    let is_sealed = |it: &StoredSession| it.run.as_ref().is_some_and(Supervision::is_over);
    if now.session.size != before.session.size {
        error = error.noting(&format!("Its size has changed to {}", now.session.size));
    }
    if is_sealed(before) && !is_sealed(&now) {
        error = error.noting("It has been given back its egress and secrets");
    }
    Err(error)
}

/// Whoever is told that a pause failed must not have the pause happen later after all.
async fn withdraw_pause(db: &PgPool, id: SessionId) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, id).await?;
    if (stored.goal, stored.session.state) == (Goal::Paused, SessionState::Running) {
        intent::revise(&mut tx, &stored, Goal::Running, false).await?;
    }
    Ok(tx.commit().await?)
}

/// The error for a request that stands, and that the host has not carried out yet.
pub fn host_is_away(stored: &StoredSession) -> Error {
    let host = &stored.session.host;
    let detail = match stored.session.host_online {
        true => format!("the host {host} has not finished. It is still trying to do this"),
        false => format!("the host {host} has not answered. It will do this when it is back"),
    };
    HostError::Away(detail).into()
}

/// Waits for a new session, and deletes the session if it fails before it has ever run. A later request may
/// have paused or stopped the session already.
pub async fn until_started(app: &App, user: &User, id: SessionId) -> Result<Session> {
    use SessionState::{Deleted, Deleting, Failed, Starting};
    let is_settled = |it: &StoredSession| {
        !it.is_moving() || (it.session.state != Starting && !it.session.host_online)
    };
    let stored = wait(app, id, SETTLE_LIMIT, is_settled).await?;
    let name = &stored.session.name;
    let failure = match stored.session.state {
        Deleting | Deleted => {
            return Err(SessionError::AlreadyDeleted { name: name.to_string() }.into());
        }
        Failed if !stored.has_run => Some(stored.session.detail.clone().unwrap_or_default()),
        Failed | Starting => {
            return Err(not_running(&stored.session).about(&format!("{name} was created")));
        }
        // A stop hides that the session's snapshot could not be restored.
        _ if !stored.has_run => restores::last_failure(&app.db, id).await?,
        _ => None,
    };
    let Some(failure) = failure else { return Ok(stored.session) };
    halt(&app.db, &user.name, id, Goal::Deleted).await?;
    wait(app, id, DELETE_WAIT, is_gone).await?;

    Err(SessionError::StartFailed { name: name.to_string(), failure: failure.to_string() }.into())
}

pub fn is_gone(StoredSession { session, .. }: &StoredSession) -> bool {
    session.state == SessionState::Deleted || !session.host_online
}
