//! Storing what hosts ship. An event that cannot be read becomes a `gap`, and holds up no other.

use std::collections::{BTreeMap, HashSet};

use chrono::Datelike;
use paddock_protocol::{
    HostId, SessionId,
    event::{Detail, Gap, Source},
    host_link::{EventBatch, HostEvent, decode},
};
use serde_json::value::RawValue;
use sqlx::{PgConnection, PgPool};
use tracing::Instrument;
use uuid::Uuid;

use super::{NewEvent, from_server, quota, store_many};
use crate::{
    error::{Error, Result},
    platform::config::AuditQuota,
};

/// What could be read of a batch.
#[derive(Default)]
struct Reading {
    events: Vec<HostEvent>,
    /// How many of each session's events could not be.
    lost: BTreeMap<SessionId, u64>,
    /// An unreadable event does not even say whose it is.
    has_anonymous_loss: bool,
}

impl Reading {
    fn add(&mut self, event: &RawValue) {
        let session = match decode::<HostEvent>(event.get().as_bytes()) {
            // Postgres would refuse the whole batch over a time that it cannot hold.
            Ok(event) if (1..=9999).contains(&event.time.year()) => return self.events.push(event),
            Ok(event) => Some(event.session),
            Err(unreadable) => unreadable.part("/session"),
        };
        match session {
            Some(session) => *self.lost.entry(session).or_default() += 1,
            None => self.has_anonymous_loss = true,
        }
    }
}

/// Stores what is new in a host's batch. A host may speak only of its own sessions, and never in
/// the server's name.
pub async fn ingest(db: &PgPool, quota: AuditQuota, host: HostId, batch: EventBatch) -> Result<()> {
    to_the_end(store_batch(db.clone(), quota, host, batch)).await
}

/// For a batch that cannot be read at all.
pub async fn record_lost_batch(db: &PgPool, host: HostId) -> Result<()> {
    let db = db.clone();
    to_the_end(async move {
        let mut tx = db.begin().await?;
        let gaps = gaps_for_all(&mut tx, host).await?;
        store_many(&mut tx, gaps).await?;
        Ok(tx.commit().await?)
    })
    .await
}

/// In a task of its own, since `rows::copy` must reach its end even if the host's link does not.
async fn to_the_end(work: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    tokio::spawn(work.in_current_span()).await.map_err(Error::internal)?
}

async fn store_batch(db: PgPool, quota: AuditQuota, host: HostId, batch: EventBatch) -> Result<()> {
    let Some(end) = batch.events.last().map(|(offset, _)| *offset) else { return Ok(()) };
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
    let last_stored = batch.events.iter().map(|(offset, _)| *offset).rfind(|end| *end <= stored);
    let has_moved = last_stored.is_some_and(|end| end != stored);
    let mut reading = Reading { has_anonymous_loss: has_moved, ..Reading::default() };
    for (_, event) in batch.events.iter().filter(|(offset, _)| *offset > stored) {
        reading.add(event);
    }
    let events = admit(&mut tx, host, reading).await?;
    let events = quota::apply(&mut tx, quota, events).await?;
    store_many(&mut tx, events).await?;
    Ok(tx.commit().await?)
}

async fn admit(tx: &mut PgConnection, host: HostId, reading: Reading) -> Result<Vec<NewEvent>> {
    let named = reading.events.iter().map(|event| &event.session).chain(reading.lost.keys());
    let named: HashSet<Uuid> = named.map(|session| session.0).collect();
    let own: HashSet<Uuid> = sqlx::query_scalar!(
        "select session_id from session_facts where (host_id = $1 or $1 = any(past_hosts)) and session_id = any($2)",
        host.0,
        &Vec::from_iter(named),
    )
    .fetch_all(&mut *tx)
    .await?
    .into_iter()
    .collect();

    let name = sqlx::query_scalar!("select name from hosts where id = $1", host.0);
    let name = name.fetch_optional(&mut *tx).await?;
    let mut events = Vec::new();
    for HostEvent { session, time, source, detail, mark } in reading.events {
        let is_servers = source == Source::Server
            || matches!(detail, Detail::Api(_) | Detail::Ssh(_) | Detail::Approval(_));
        if is_servers || !own.contains(&session.0) {
            tracing::warn!(%host, %session, "dropped an event that is not the host's to report");
            continue;
        }
        events.push(NewEvent {
            session: Some(session),
            team: None,
            host: name.clone(),
            time,
            source,
            detail,
            mark,
        });
    }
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
