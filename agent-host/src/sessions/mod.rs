//! The sessions on this host.
//!
//! An intent is saved before anything acts on it, and each session has one task that converges on
//! it. A session that the server stops mentioning is left alone: only an explicit delete or release
//! removes a disk.

mod activity;
pub mod capture;
mod facts;
mod host;
mod plan;
mod record_store;
mod reports;
mod templates;
mod usage;
mod worker;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use paddock_protocol::{
    SessionId,
    api::UsageSample,
    host_link::{Desired, Goal, Observed, Report},
};

use tokio::sync::watch;

use self::{
    activity::{Visit, Visits},
    facts::Facts,
    worker::Worker,
};
pub use self::{host::Host, record_store::RecordStore, reports::Reports, templates::Templates};
use crate::{lock, vm::Guest};

pub struct Sessions {
    pub host: Arc<Host>,
    workers: Mutex<HashMap<SessionId, Handle>>,
}

struct Handle {
    intent: watch::Sender<Desired>,
    guest: watch::Receiver<Option<Guest>>,
    visits: Visits,
    usage: usage::History,
}

impl Sessions {
    /// Carries on from the saved intents, without waiting for the server.
    pub async fn resume(host: Host) -> Result<Arc<Self>> {
        let intents = host.records.recover(&host.store.sessions()).await?;
        let sessions = Arc::new(Self { host: Arc::new(host), workers: Mutex::default() });
        for desired in intents {
            sessions.spawn(&mut lock(&sessions.workers), desired);
        }
        tokio::spawn(sessions.clone().keep_measuring());
        Ok(sessions)
    }

    async fn keep_measuring(self: Arc<Self>) {
        loop {
            tokio::time::sleep(usage::INTERVAL).await;
            let running: Vec<_> = lock(&self.workers)
                .iter()
                .filter_map(|(id, worker)| Some((*id, worker.guest.borrow().as_ref()?.pid)))
                .collect();
            for (session, pid) in running {
                if let (Some(reading), Some(worker)) =
                    (usage::Reading::of(pid), lock(&self.workers).get_mut(&session))
                {
                    worker.usage.add(reading);
                }
            }
        }
    }

    pub fn usage(&self, session: SessionId) -> Vec<UsageSample> {
        lock(&self.workers)
            .get(&session)
            .map_or(Vec::new(), |worker| worker.usage.samples.iter().copied().collect())
    }

    /// The session's last intent, without its secrets' values.
    pub fn intent(&self, session: SessionId) -> Option<Desired> {
        let intent = lock(&self.workers).get(&session)?.intent.borrow().clone();
        Some(Desired { secret_values: Default::default(), ..intent })
    }

    pub fn apply(self: &Arc<Self>, mut desired: Desired) {
        let host = &self.host;
        let session = desired.session;
        let mut workers = lock(&self.workers);
        match host.reports.latest(session) {
            Some(Report { state: Observed::Deleted, .. }) => {
                if desired.goal == Goal::Deleted {
                    host.reports.publish(&desired, Observed::Deleted, &Facts::default(), None);
                }
                return;
            }
            // Another server's intent may be late.
            Some(Report { state: Observed::Released, revision, .. })
                if desired.revision <= revision =>
            {
                return;
            }
            _ => {}
        }
        let known = workers.get(&session).map(|worker| worker.intent.borrow().clone());
        if let Some(known) = known.as_ref().filter(|_| desired.fault.is_some()) {
            // Nothing runs or gets out by this spec, but it says what the session is.
            desired.spec = known.spec.clone();
            desired.provenance = known.provenance.clone();
        }
        // An intent that was read from the disk has no secrets' values, so the same one is news.
        let is_stale = |known: Desired| {
            known == desired || known.revision > desired.revision || known.goal == Goal::Deleted
        };
        if known.is_some_and(is_stale) {
            return;
        }
        match host.records.save_intent(&desired) {
            Err(error) if !desired.goal.is_removal() && !workers.contains_key(&session) => {
                let reason = format!("its host cannot save it: {error:#}");
                return host.reports.publish(
                    &desired,
                    Observed::Failed,
                    &Facts::default(),
                    Some(reason),
                );
            }
            // Deleting is how a full disk gets room again, and the server repeats it if need be.
            Err(error) => tracing::error!("{error:#}"),
            Ok(()) => {}
        }
        tracing::debug!(step = "intent-saved");
        match workers.get(&session) {
            Some(worker) => drop(worker.intent.send_replace(desired)),
            None => self.spawn(&mut workers, desired),
        }
    }

    /// The session's guest, while it is running.
    pub fn visit(&self, session: SessionId) -> Option<(Guest, Visit)> {
        let workers = lock(&self.workers);
        let worker = workers.get(&session)?;
        Some((worker.guest.borrow().clone()?, worker.visits.begin()))
    }

    fn spawn(self: &Arc<Self>, workers: &mut HashMap<SessionId, Handle>, desired: Desired) {
        let session = desired.session;
        let (intent, intents) = watch::channel(desired);
        let (guests, guest) = watch::channel(None);
        let visits = Visits::default();
        workers.insert(
            session,
            Handle { intent, guest, visits: visits.clone(), usage: Default::default() },
        );
        let sessions = self.clone();
        tokio::spawn(async move {
            Worker::new(sessions.host.clone(), intents, guests, visits).run().await;
            // A session that was released may have been given back in the meantime.
            let last = lock(&sessions.workers)
                .remove(&session)
                .map(|worker| worker.intent.borrow().clone());
            last.into_iter().for_each(|desired| sessions.apply(desired));
        });
    }
}
