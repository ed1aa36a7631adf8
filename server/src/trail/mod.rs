//! The audit trail. This module stores events. Its submodules read, sign, send and prune the trail, and
//! deliver webhooks.
//!
//! A writer locks the [`heads`] of its trails, last in its transaction, which gives every trail gapless sequence
//! numbers. The [`horizon`] lets a reader follow the table by id without missing a row that commits late.

pub mod bundle;
pub mod checkpoints;
pub mod collection;
pub mod contacts;
mod heads;
mod horizon;
pub mod ingest;
pub mod quota;
pub mod recordings;
pub mod refusals;
pub mod retention;
mod rows;
pub mod search;
pub mod sinks;
pub mod spend;
pub mod summary;
pub mod totals;
pub mod webhooks;

use std::collections::{BTreeSet, HashMap};

use chrono::{DateTime, SubsecRound, Utc};
use paddock_protocol::{
    SessionId, TeamId,
    api::{ChainHead, wire_name},
    event::{Action, ApprovalEvent, Detail, Gap, Source},
    host_link::LogMark,
};
use paddock_trust::chain;
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

pub use self::ingest::record_lost_batch;
use self::{heads::Head, rows::Row};
use crate::{
    error::Result,
    platform::{clock, database::without_nul, requester},
};

/// The actor that the trail shows for what the server does when a time is up.
pub const TIMER: &str = "timer";

struct NewEvent {
    session: Option<SessionId>,
    /// The team of an event of administration, with its name. An event of a session belongs to the session's team.
    team: Option<(TeamId, String)>,
    /// The host that has shipped the event, which the session may have left since.
    host: Option<String>,
    time: DateTime<Utc>,
    source: Source,
    detail: Detail,
    mark: Option<LogMark>,
    /// What the event counts as against a quota.
    cost: u64,
}

impl NewEvent {
    fn trail(&self) -> Uuid {
        self.session.map_or(Uuid::nil(), |session| session.0)
    }
}

/// Records something that the server saw, as part of the transaction that makes the change.
pub async fn record(tx: &mut PgConnection, session: SessionId, detail: Detail) -> Result<()> {
    store_one(tx, from_server(Some(session), detail)).await
}

/// Records the same event for many sessions.
pub async fn record_for_all(
    tx: &mut PgConnection,
    sessions: &[Uuid],
    detail: Detail,
) -> Result<()> {
    let events = sessions.iter().map(|id| from_server(Some(SessionId(*id)), detail.clone()));
    store(tx, events.collect()).await
}

/// Records an event of administration. With no team, only admins see the event.
pub async fn administration(
    tx: &mut PgConnection,
    team: Option<TeamId>,
    action: Action,
) -> Result<()> {
    let name = sqlx::query_scalar!("select name from teams where id = $1", team.map(|team| team.0));
    let team = team.zip(name.fetch_optional(&mut *tx).await?);
    store_one(tx, NewEvent { team, ..from_server(None, Detail::Api(action)) }).await
}

/// Says that the trail of administration is missing events.
pub async fn administration_gap(tx: &mut PgConnection, reason: &str) -> Result<()> {
    let gap = Gap { reason: reason.to_owned(), lost: None };
    store_one(tx, from_server(None, Detail::Gap(gap))).await
}

/// Records an action in a transaction of its own, before the action is taken, so that nothing is done
/// unrecorded. With no session, only admins see the event.
pub async fn record_now(
    db: &PgPool,
    session: impl Into<Option<SessionId>>,
    detail: Detail,
) -> Result<()> {
    let event = from_server(session.into(), detail);
    let mut tx = db.begin().await?;
    store_one(&mut tx, event).await?;
    Ok(tx.commit().await?)
}

fn from_server(session: Option<SessionId>, mut detail: Detail) -> NewEvent {
    if let Detail::Api(action)
    | Detail::Ssh(action)
    | Detail::Approval(ApprovalEvent { action, .. }) = &mut detail
    {
        add_requester(action);
    }
    NewEvent {
        session,
        team: None,
        host: None,
        time: clock::now(),
        source: Source::Server,
        detail,
        mark: None,
        cost: 0,
    }
}

/// What Paddock does by itself in the course of a request is not the requester's doing.
fn add_requester(action: &mut Action) {
    let Some(requester) = requester::current() else { return };
    let identity = requester.identity.get();
    if identity.is_none_or(|identity| identity.user == action.actor) {
        action.key_id = identity.map(|identity| identity.key);
        action.address = Some(requester.address.to_string());
        action.forwarded_for = requester.forwarded_for.map(|address| address.to_string());
    }
}

/// The number and the hash of the newest event in a session's trail.
pub async fn head(db: &PgPool, session: SessionId) -> Result<ChainHead> {
    let head = sqlx::query!("select seq, hash from event_heads where session_id = $1", session.0);
    let head = head.fetch_one(db).await?;
    Ok(ChainHead { trail: session, seq: head.seq, hash: hex::encode(head.hash) })
}

async fn store_one(tx: &mut PgConnection, event: NewEvent) -> Result<()> {
    store(tx, vec![event]).await
}

async fn store(tx: &mut PgConnection, events: Vec<NewEvent>) -> Result<()> {
    let mut heads = heads::lock(tx, &trails_of(&events)).await?;
    let rows = events.into_iter().filter_map(|event| next_row(&mut heads, event).transpose());
    rows::insert(tx, rows.collect::<Result<_>>()?).await?;
    heads::save(tx, &heads).await
}

fn trails_of(events: &[NewEvent]) -> Vec<Uuid> {
    Vec::from_iter(BTreeSet::from_iter(events.iter().map(NewEvent::trail)))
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
    let mut detail = without_nul(&event.detail)?;
    let (team, team_name) = event.team.unzip();
    // The names are hashed with the rest, so whose an event was cannot be changed unnoticed either.
    for (field, name) in [
        ("team", team_name.or_else(|| head.team_name.clone())),
        ("owner", head.owner.clone()),
        ("host", event.host.or_else(|| head.host.clone())),
    ] {
        if let Some(name) = name {
            detail[field] = name.into();
        }
    }
    // Postgres keeps microseconds, and the hash must be of the time that Postgres gives back.
    let time = event.time.trunc_subsecs(6);
    let source = wire_name(&event.source);
    let session = event.session.map(|session| session.0);
    let kind = detail["kind"].as_str().unwrap_or_default().to_owned();
    let json = detail.to_string();
    head.hash =
        chain::link(&head.hash, &chain::canonical(session, head.seq, time, &source, detail));
    head.gaps += i64::from(matches!(event.detail, Detail::Gap(_)));
    let team = team.map(|team| team.0).or(head.team);
    let hash = head.hash.clone();
    Ok(Some(Row { session, team, seq: head.seq, time, source, kind, detail: json, hash }))
}
