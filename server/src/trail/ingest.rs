//! Storing what hosts ship. An event that cannot be read becomes a `gap`, and holds up no other.

use std::collections::{BTreeMap, BTreeSet};

use chrono::Datelike;
use paddock_protocol::{
    HostId, SessionId, SpoolId,
    event::{Detail, Gap, Source},
    host_link::{EventBatch, EventQuota, HostEvent, decode},
};
use serde_json::value::RawValue;
use sqlx::{PgConnection, PgPool};
use tracing::Instrument;

use super::{
    NewEvent, from_server, heads, next_row, quota::Usage, rows, spend, store, totals, trails_of,
};
use crate::{
    error::{Error, Result},
    platform::config::AuditQuota,
};

/// Handing so few events to another thread would take longer than parsing them.
const FEW_EVENTS: usize = 16;

/// A host's batch whose events have been parsed, each after its end in the spool.
pub struct ParsedBatch {
    spool: SpoolId,
    lines: Vec<(i64, Line)>,
}

/// An event, or else the session of an event that cannot be read, if it says that much.
type Line = Result<NewEvent, Option<SessionId>>;

impl ParsedBatch {
    pub async fn parse(EventBatch { spool, events, .. }: EventBatch) -> Result<Self> {
        let count = events.len();
        let parse = move || events.iter().map(|(end, event)| (*end, parse_line(event))).collect();
        let lines = match count {
            ..=FEW_EVENTS => parse(),
            _ => tokio::task::spawn_blocking(parse).await.map_err(Error::internal)?,
        };
        Ok(Self { spool, lines })
    }
}

fn parse_line(event: &RawValue) -> Line {
    match decode::<HostEvent>(event.get().as_bytes()) {
        // Postgres would refuse the whole batch over a time that it cannot hold.
        Ok(HostEvent { session, time, source, detail, mark })
            if (1..=9999).contains(&time.year()) =>
        {
            let cost = EventQuota::cost(&detail);
            Ok(NewEvent {
                session: Some(session),
                team: None,
                host: None,
                time,
                source,
                detail,
                mark,
                cost,
            })
        }
        Ok(event) => Err(Some(event.session)),
        Err(unreadable) => Err(unreadable.part("/session")),
    }
}

/// What is new in a batch.
#[derive(Default)]
struct Reading {
    events: Vec<NewEvent>,
    /// How many of each session's events could not be read.
    lost: BTreeMap<SessionId, u64>,
    /// An unreadable event does not even say whose it is.
    has_anonymous_loss: bool,
}

impl Reading {
    fn add(&mut self, line: Line) {
        match line {
            Ok(event) => self.events.push(event),
            Err(Some(session)) => *self.lost.entry(session).or_default() += 1,
            Err(None) => self.has_anonymous_loss = true,
        }
    }
}

/// Stores what is new in a host's batch. A host may speak only of its own sessions, and never in
/// the server's name.
pub async fn ingest(
    db: &PgPool,
    quota: AuditQuota,
    host: HostId,
    batch: ParsedBatch,
) -> Result<()> {
    // A task of its own, since `rows::copy` must reach its end even if the host's link does not.
    let store = store_batch(db.clone(), quota, host, batch);
    tokio::spawn(store.in_current_span()).await.map_err(Error::internal)?
}

/// For a batch that cannot be read at all.
pub async fn record_lost_batch(db: &PgPool, host: HostId) -> Result<()> {
    let mut tx = db.begin().await?;
    let gaps = gaps_for_all(&mut tx, host).await?;
    store(&mut tx, gaps).await?;
    Ok(tx.commit().await?)
}

async fn store_batch(
    db: PgPool,
    quota: AuditQuota,
    host: HostId,
    batch: ParsedBatch,
) -> Result<()> {
    let Some(end) = batch.lines.last().map(|(offset, _)| *offset) else { return Ok(()) };
    let mut tx = db.begin().await?;
    // The update changes nothing, but locks the row against another server with the same batch.
    let stored = sqlx::query_scalar!(
        "insert into spool_cursors values ($1, $2, 0)
         on conflict (host_id, spool_id) do update set stored = spool_cursors.stored returning stored",
        host.0,
        batch.spool.0,
    )
    .fetch_one(&mut *tx)
    .await?;
    if end <= stored {
        return Ok(());
    }
    sqlx::query!(
        "update spool_cursors set stored = $3 where host_id = $1 and spool_id = $2",
        host.0,
        batch.spool.0,
        end
    )
    .execute(&mut *tx)
    .await?;
    // What is stored ends where a line ends, unless damage has moved the lines. Events that are not
    // stored may then have slid below the cursor.
    let last_stored = batch.lines.iter().map(|(offset, _)| *offset).rfind(|end| *end <= stored);
    let has_moved = last_stored.is_some_and(|end| end != stored);
    let mut reading = Reading { has_anonymous_loss: has_moved, ..Reading::default() };
    for (_, line) in batch.lines.into_iter().filter(|(offset, _)| *offset > stored) {
        reading.add(line);
    }
    let events = admit(&mut tx, host, reading).await?;
    append(&mut tx, quota, events).await?;
    Ok(tx.commit().await?)
}

async fn append(tx: &mut PgConnection, quota: AuditQuota, events: Vec<NewEvent>) -> Result<()> {
    let trails = trails_of(&events);
    let mut heads = heads::lock_once(tx, &trails).await?;
    let mut usage = Usage::load(&mut *tx, quota, &trails).await?;
    let events = usage.count(tx, events).await?;
    let sums = totals::sum_up(&heads, &events);
    spend::count_events(tx, &events).await?;
    rows::copy(tx, events.into_iter().filter_map(|event| next_row(&mut heads, event).transpose()))
        .await?;
    heads::save(tx, &heads).await?;
    // Other hosts' batches need a team's rows too, so these are locked last.
    usage.save(tx).await?;
    totals::add(tx, sums).await
}

async fn admit(tx: &mut PgConnection, host: HostId, reading: Reading) -> Result<Vec<NewEvent>> {
    let named =
        trails_of(&reading.events).into_iter().chain(reading.lost.keys().map(|session| session.0));
    let known = sqlx::query!(
        r#"select (select name from hosts where id = $1), array(
               select session_id from session_facts
               where (host_id = $1 or $1 = any(past_hosts)) and session_id = any((select $2::uuid[])::uuid[])
           ) as "sessions!""#,
        host.0,
        &Vec::from_iter(named),
    );
    let known = known.fetch_one(&mut *tx).await?;
    let own = BTreeSet::from_iter(known.sessions);
    let mut events = reading.events;
    events.retain_mut(|event| {
        event.host = known.name.clone();
        let is_servers = event.source == Source::Server
            || matches!(event.detail, Detail::Api(_) | Detail::Ssh(_) | Detail::Approval(_));
        let is_own = !is_servers && own.contains(&event.trail());
        if !is_own {
            tracing::warn!(%host, session = %event.trail(), "dropped an event that is not the host's to report");
        }
        is_own
    });
    for (session, count) in reading.lost.into_iter().filter(|(id, _)| own.contains(&id.0)) {
        events.push(gap(session, "the server cannot read events from its host", Some(count)));
    }
    if reading.has_anonymous_loss {
        events.extend(gaps_for_all(tx, host).await?);
    }
    Ok(events)
}

async fn gaps_for_all(tx: &mut PgConnection, host: HostId) -> Result<Vec<NewEvent>> {
    let sessions = sqlx::query_scalar!(
        "select session_id from session_facts where host_id = $1 and state <> 'deleted' and phase <> 'archived'",
        host.0
    );
    let reason =
        "its host shipped events that cannot be read, and they may have been this session's";
    Ok(sessions.fetch_all(tx).await?.into_iter().map(|id| gap(id.into(), reason, None)).collect())
}

fn gap(session: SessionId, reason: &str, lost: Option<u64>) -> NewEvent {
    from_server(Some(session), Detail::Gap(Gap { reason: reason.to_owned(), lost }))
}
