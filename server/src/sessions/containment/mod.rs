//! Stopping an incident: [`quarantine`] freezes sessions, and [`blocks`] closes destinations to all of them.
//!
//! Either change is one transaction, which revises all the sessions concerned at once and tells each host once.
//! The intent that a host is sent follows from these tables, whatever else is stored of a session.

pub mod blocks;
mod confirmation;
pub mod evidence;
pub mod quarantine;
mod target;

use paddock_protocol::text::printable;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::error::{Error, Result};

const MAX_REASON_CHARACTERS: usize = 500;

fn parse_reason(reason: Option<&str>) -> Result<Option<String>> {
    let reason = reason.map(str::trim).filter(|reason| !reason.is_empty());
    if reason.is_some_and(|reason| reason.chars().count() > MAX_REASON_CHARACTERS) {
        return Err(Error::invalid(format!(
            "a reason has at most {MAX_REASON_CHARACTERS} characters"
        )));
    }
    Ok(reason.map(printable))
}

/// Those of some locked sessions that may have a running VM. Any other session gets a new intent before it runs.
async fn awake(tx: &mut PgConnection, sessions: &[Uuid]) -> Result<Vec<Uuid>> {
    let awake = sqlx::query_scalar!(
        "select s.id from sessions s join session_facts f on f.session_id = s.id
         where s.id = any($1) and holds_memory(s, f) and f.state <> 'deleted'",
        sessions,
    );
    Ok(awake.fetch_all(tx).await?)
}
