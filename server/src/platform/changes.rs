//! Wake-ups, pushed through Postgres so that they reach every server.
//!
//! A wake-up carries no state. Whoever wakes reads the database again, and whoever may have missed a
//! wake-up gets [`Change::Unknown`].

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use paddock_protocol::{BuildId, HostId, RunId, SessionId};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool, postgres::PgListener};
use tokio::sync::{mpsc, watch};
use uuid::Uuid;

use crate::error::Result;

/// How long a request waits for news. Proxies cut requests that are silent for 30 s.
pub const LONG_POLL: Duration = Duration::from_secs(25);
const CHANNEL: &str = "paddock_changes";
const MAX_QUEUED_CHANGES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Intent {
        session: SessionId,
        host: HostId,
    },
    /// Many of the host's sessions have new intents.
    Intents {
        host: HostId,
    },
    Fact {
        session: SessionId,
    },
    /// A quarantine has been imposed or lifted.
    Quarantines,
    /// Hosts may have snapshots or volumes to remove.
    Garbage,
    /// A key, a role, a user or a host has been taken away. Triggers announce most of this.
    Access,
    Build(BuildId),
    Run(RunId),
    /// The run has printed more.
    RunLog(RunId),
    Deliveries,
    /// A question has an answer.
    Approvals,
    /// A session lacks a secret's short-lived token.
    Tokens,
    Events,
    /// Anything may have changed.
    Unknown,
}

#[derive(Clone)]
pub struct Changes {
    subscribers: Arc<Mutex<HashMap<Uuid, Subscriber>>>,
    /// When the last change of any kind came.
    latest: watch::Sender<Instant>,
}

impl Default for Changes {
    fn default() -> Self {
        Self { subscribers: Arc::default(), latest: watch::Sender::new(Instant::now()) }
    }
}

/// A subscriber is woken only for the changes that matter to it, as every open connection has a subscriber.
struct Subscriber {
    matters: Box<dyn Fn(Change) -> bool + Send>,
    queue: mpsc::Sender<Change>,
}

pub struct Subscription {
    id: Uuid,
    changes: Changes,
    queue: mpsc::Receiver<Change>,
}

/// Tells every server of a change. The notification is delivered when the transaction commits.
pub async fn announce(db: &mut PgConnection, change: Change) -> Result<()> {
    let payload = serde_json::to_string(&change)?;
    sqlx::query!("select pg_notify($1, $2)", CHANNEL, payload).execute(db).await?;
    Ok(())
}

pub async fn announce_all(
    db: &mut PgConnection,
    changes: impl IntoIterator<Item = Change>,
) -> Result<()> {
    let payloads = changes.into_iter().map(|change| serde_json::to_string(&change));
    let payloads: Vec<String> = payloads.collect::<Result<_, _>>()?;
    sqlx::query!(
        "select pg_notify($1, payload) from unnest($2::text[]) as payload",
        CHANNEL,
        &payloads
    )
    .execute(db)
    .await?;
    Ok(())
}

impl Changes {
    pub async fn listen(db: &PgPool) -> sqlx::Result<Self> {
        let changes = Self::default();
        let db = db.clone();
        let mut listener = connect(&db).await?;
        let subscribers = changes.clone();
        tokio::spawn(async move {
            loop {
                // `recv` would reconnect without saying that notifications were lost.
                while let Ok(Some(notification)) = listener.try_recv().await {
                    let change = serde_json::from_str(notification.payload());
                    subscribers.broadcast(change.unwrap_or(Change::Unknown));
                }
                listener = loop {
                    match connect(&db).await {
                        Ok(listener) => break listener,
                        Err(_) => tokio::time::sleep(Duration::from_millis(500)).await,
                    }
                };
                subscribers.broadcast(Change::Unknown);
            }
        });
        Ok(changes)
    }

    /// Subscribe before reading, so that no change falls between the read and the subscription.
    pub fn subscribe(&self, matters: impl Fn(Change) -> bool + Send + 'static) -> Subscription {
        let id = Uuid::now_v7();
        let (sender, queue) = mpsc::channel(MAX_QUEUED_CHANGES);
        self.all().insert(id, Subscriber { matters: Box::new(matters), queue: sender });
        Subscription { id, changes: self.clone(), queue }
    }

    /// Wakes only this server's subscribers.
    pub fn broadcast(&self, change: Change) {
        self.latest.send_replace(Instant::now());
        for Subscriber { queue, .. } in
            self.all().values().filter(|it| change == Change::Unknown || (it.matters)(change))
        {
            // The queue's last place holds `Unknown`, which stands for all the changes that do not fit.
            let _ = queue.try_send(if queue.capacity() > 1 { change } else { Change::Unknown });
        }
    }

    /// Returns at once if there has been a change within `time`, and otherwise at the next change.
    pub async fn until_recent(&self, time: Duration) {
        let _ = self.latest.subscribe().wait_for(|latest| latest.elapsed() < time).await;
    }

    fn all(&self) -> MutexGuard<'_, HashMap<Uuid, Subscriber>> {
        self.subscribers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn connect(db: &PgPool) -> sqlx::Result<PgListener> {
    let mut listener = PgListener::connect_with(db).await?;
    listener.eager_reconnect(false);
    listener.listen(CHANNEL).await?;
    Ok(listener)
}

impl Subscription {
    /// Forgets the changes so far, for a subscriber that is about to read everything again.
    pub fn drain(&mut self) {
        while self.queue.try_recv().is_ok() {}
    }

    /// Waits for a change that matters, or for [`Change::Unknown`].
    pub async fn next(&mut self) -> Change {
        self.queue.recv().await.unwrap_or(Change::Unknown)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.changes.all().remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscriber_that_falls_behind_is_told_so() {
        let changes = Changes::default();
        let mut subscription = changes.subscribe(|change| change == Change::Events);
        (0..2 * MAX_QUEUED_CHANGES).for_each(|_| {
            [Change::Garbage, Change::Events]
                .into_iter()
                .for_each(|change| changes.broadcast(change))
        });
        let heard: Vec<_> = std::iter::from_fn(|| subscription.queue.try_recv().ok()).collect();
        assert_eq!(
            heard,
            [vec![Change::Events; MAX_QUEUED_CHANGES - 1], vec![Change::Unknown]].concat()
        );
        drop(subscription);
        assert!(changes.all().is_empty());
    }
}
