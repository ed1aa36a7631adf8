//! The steps of every change to a session: lock the session, revise its intent, record the change.

use paddock_protocol::{
    SessionId,
    event::{Action, Detail},
    host_link::Goal,
};
use sqlx::PgConnection;
use uuid::Uuid;

use super::{
    store::rows,
    stored::{self, StoredSession},
};
use crate::{
    error::Result,
    platform::changes::{Change, announce, announce_all},
    trail,
};

/// Locks a session's row, and returns the session as it is once no other request is changing it.
pub async fn lock(tx: &mut PgConnection, id: SessionId) -> Result<StoredSession> {
    sqlx::query!("select id from sessions where id = $1 for no key update", id.0)
        .fetch_one(&mut *tx)
        .await?;
    stored::load(tx, id).await
}

/// Gives a locked session a new generation, and tells its host.
pub async fn revise(
    tx: &mut PgConnection,
    stored: &StoredSession,
    goal: Goal,
    wake: bool,
) -> Result<()> {
    rows::revise(tx, stored.session.id, goal, wake).await?;
    announce(tx, Change::Intent { session: stored.session.id, host: stored.host }).await
}

/// Like [`revise`], for many locked sessions. Those of `to_pause` are to be paused, and the others keep their goals.
pub async fn revise_all(tx: &mut PgConnection, sessions: &[Uuid], to_pause: &[Uuid]) -> Result<()> {
    let hosts = rows::revise_all(tx, sessions, to_pause).await?;
    announce_all(tx, hosts.into_iter().map(|host| Change::Intents { host })).await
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
