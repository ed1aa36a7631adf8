//! The audit trail. This module stores events. Its submodules read, sign and prune the trail, and deliver
//! webhooks.
//!
//! Writers take turns under one lock, which each writer takes last in its transaction. The lock gives every
//! session gapless sequence numbers, and lets a reader follow the table by id without missing a row that
//! commits late.

pub mod bundle;
pub mod checkpoints;
pub mod contacts;
mod heads;
pub mod ingest;
pub mod quota;
pub mod recordings;
pub mod retention;
mod rows;
pub mod search;
pub mod summary;
pub mod webhooks;

use std::collections::{HashMap, HashSet};

use chrono::{DateTime, SubsecRound, Utc};
use paddock_protocol::{
    SessionId, TeamId,
    api::wire_name,
    event::{Action, Detail, Gap, Source},
    host_link::LogMark,
};
use paddock_trust::chain;
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

pub use self::ingest::record_lost_batch;
use self::{heads::Head, rows::Row};
use crate::{
    error::Result,
    platform::{clock, database::without_nul},
};

/// The advisory lock's key: "paddock" in ASCII.
const LOCK_KEY: i64 = 0x0070_6164_646f_636b;
/// The actor that the trail shows for what the server does when a time is up.
pub const TIMER: &str = "timer";

struct NewEvent {
    session: Option<SessionId>,
    /// The team of an event of administration. An event of a session belongs to the session's team.
    team: Option<TeamId>,
    time: DateTime<Utc>,
    source: Source,
    detail: Detail,
    mark: Option<LogMark>,
}

impl NewEvent {
    fn trail(&self) -> Uuid {
        self.session.map_or(Uuid::nil(), |session| session.0)
    }
}

/// Records something that the server saw, as part of the transaction that makes the change.
pub async fn record(tx: &mut PgConnection, session: SessionId, detail: Detail) -> Result<()> {
    store_one(tx, from_server(Some(session), None, detail)).await
}

/// Records an event of administration. With no team, only admins see the event.
pub async fn administration(
    tx: &mut PgConnection,
    team: Option<TeamId>,
    action: Action,
) -> Result<()> {
    store_one(tx, from_server(None, team, Detail::Api(action))).await
}

/// Says that the trail of administration is missing events.
pub async fn administration_gap(tx: &mut PgConnection, reason: &str) -> Result<()> {
    let gap = Gap { reason: reason.to_owned(), lost: None };
    store_one(tx, from_server(None, None, Detail::Gap(gap))).await
}

/// Records an action in a transaction of its own, before the action is taken, so that nothing is done
/// unrecorded.
pub async fn record_now(db: &PgPool, session: SessionId, detail: Detail) -> Result<()> {
    let mut tx = db.begin().await?;
    record(&mut tx, session, detail).await?;
    Ok(tx.commit().await?)
}

fn from_server(session: Option<SessionId>, team: Option<TeamId>, detail: Detail) -> NewEvent {
    NewEvent { session, team, time: clock::now(), source: Source::Server, detail, mark: None }
}

async fn lock(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("select pg_advisory_xact_lock($1)", LOCK_KEY).execute(tx).await?;
    Ok(())
}

async fn store_one(tx: &mut PgConnection, event: NewEvent) -> Result<()> {
    let mut heads = heads::lock(tx, HashSet::from([event.trail()])).await?;
    if let Some(row) = next_row(&mut heads, event)? {
        row.insert(tx).await?;
    }
    heads::save(tx, &heads).await
}

async fn store_many(tx: &mut PgConnection, events: Vec<NewEvent>) -> Result<()> {
    let mut heads = heads::lock(tx, events.iter().map(NewEvent::trail).collect()).await?;
    let rows = events.into_iter().filter_map(|event| next_row(&mut heads, event).transpose());
    rows::copy(tx, rows).await?;
    heads::save(tx, &heads).await
}

/// Puts the event at the end of its trail, unless that part of the guest's log is there already.
fn next_row(heads: &mut HashMap<Uuid, Head>, event: NewEvent) -> Result<Option<Row>> {
    let head = heads.entry(event.trail()).or_default();
    if let (Some(mark), Some(last)) = (event.mark, head.mark)
        && mark.log == last.log
        && mark.offset <= last.offset
    {
        return Ok(None);
    }
    head.mark = event.mark.or(head.mark);
    head.seq += 1;
    let detail = without_nul(&event.detail)?;
    // Postgres keeps microseconds, and the hash must be of the time that Postgres gives back.
    let time = event.time.trunc_subsecs(6);
    let source = wire_name(&event.source);
    let session = event.session.map(|session| session.0);
    let kind = detail["kind"].as_str().unwrap_or_default().to_owned();
    let json = detail.to_string();
    head.hash =
        chain::link(&head.hash, &chain::canonical(session, head.seq, time, &source, detail));
    head.gaps += i64::from(matches!(event.detail, Detail::Gap(_)));
    let team = event.team.map(|team| team.0).or(head.team);
    let hash = head.hash.clone();
    Ok(Some(Row { session, team, seq: head.seq, time, source, kind, detail: json, hash }))
}
