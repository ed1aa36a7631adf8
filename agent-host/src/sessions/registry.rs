//! The table of sessions. The control loop calls in here, so nothing here waits for a disk.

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

use super::{
    activity::{Activity, ActivityGuard},
    facts::Facts,
    host::Host,
    housekeeping,
    monitor::{Exit, Monitor, Source},
    usage,
};
use crate::{lock, vm::Guest};

pub struct Sessions {
    pub host: Arc<Host>,
    entries: Mutex<HashMap<SessionId, Entry>>,
}

struct Entry {
    /// The newest intent, which may not be saved yet.
    intent: watch::Sender<Desired>,
    guest: watch::Receiver<Option<Guest>>,
    activity: Activity,
    usage: usage::History,
}

impl Sessions {
    /// Carries on from the saved intents, without waiting for the server.
    pub async fn resume(host: Host) -> Result<Arc<Self>> {
        let intents = host.records.recover(&host.store.sessions()).await?;
        let sessions = Arc::new(Self { host: Arc::new(host), entries: Mutex::default() });
        for desired in intents {
            sessions.add(&mut lock(&sessions.entries), desired, Source::Disk);
        }
        tokio::spawn(sessions.clone().keep_measuring());
        tokio::spawn(housekeeping::keep_tidy(sessions.host.clone()));
        Ok(sessions)
    }

    /// Passes a server's intent on to its session, unless the intent is stale.
    pub fn apply(self: &Arc<Self>, mut desired: Desired) {
        let mut entries = lock(&self.entries);
        match self.host.reports.latest(desired.session) {
            Some(Report { state: Observed::Deleted, .. }) => {
                if desired.goal == Goal::Deleted {
                    self.host.reports.publish(
                        &desired,
                        Observed::Deleted,
                        &Facts::default(),
                        None,
                        None,
                    );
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
        let Some(entry) = entries.get(&desired.session) else {
            self.host.records.note_fork(&desired);
            return self.add(&mut entries, desired, Source::Server);
        };
        let known = entry.intent.borrow().clone();
        if desired.fault.is_some() {
            // A faulty session does not run, and the old spec still says what the session is.
            desired.spec = known.spec.clone();
            desired.provenance = known.provenance.clone();
        }
        // An intent from the disk has no secrets' values, so the same revision can still be news.
        if known != desired && known.revision <= desired.revision && known.goal != Goal::Deleted {
            self.host.records.note_fork(&desired);
            entry.intent.send_replace(desired);
        }
    }

    /// The session's last intent, without its secrets' values.
    pub fn intent(&self, session: SessionId) -> Option<Desired> {
        let intent = lock(&self.entries).get(&session)?.intent.borrow().clone();
        Some(Desired { secret_values: Default::default(), ..intent })
    }

    /// The session's guest, if its VM is running. The session counts as in use until the guard is
    /// dropped.
    pub fn guest(&self, session: SessionId) -> Option<(Guest, ActivityGuard)> {
        let entries = lock(&self.entries);
        let entry = entries.get(&session)?;
        Some((entry.guest.borrow().clone()?, entry.activity.begin()))
    }

    pub fn usage(&self, session: SessionId) -> Vec<UsageSample> {
        let entries = lock(&self.entries);
        entries
            .get(&session)
            .map(|entry| Vec::from(entry.usage.samples.clone()))
            .unwrap_or_default()
    }

    fn add(
        self: &Arc<Self>,
        entries: &mut HashMap<SessionId, Entry>,
        first: Desired,
        source: Source,
    ) {
        let session = first.session;
        let (intent, intents) = watch::channel(first.clone());
        let (guests, guest) = watch::channel(None);
        let activity = Activity::default();
        let monitor = Monitor { host: self.host.clone(), guests, activity: activity.clone() };
        entries.insert(session, Entry { intent, guest, activity, usage: Default::default() });
        let sessions = self.clone();
        tokio::spawn(async move {
            let exit = monitor.run(first, source, intents).await;
            sessions.remove(session, exit);
        });
    }

    /// Applies the last intent again, since a newer one may have come while the monitor was ending.
    fn remove(self: &Arc<Self>, session: SessionId, exit: Exit) {
        let Some(entry) = lock(&self.entries).remove(&session) else { return };
        let last = entry.intent.borrow().clone();
        match exit {
            Exit::NotSaved(intent) if *intent == last => {}
            Exit::NotSaved(_) | Exit::Destroyed => self.apply(last),
        }
    }

    async fn keep_measuring(self: Arc<Self>) {
        loop {
            tokio::time::sleep(usage::INTERVAL).await;
            let running: Vec<_> = lock(&self.entries)
                .iter()
                .filter_map(|(session, entry)| Some((*session, entry.guest.borrow().as_ref()?.pid)))
                .collect();
            for (session, pid) in running {
                if let Some(reading) = usage::Reading::of(pid)
                    && let Some(entry) = lock(&self.entries).get_mut(&session)
                {
                    entry.usage.add(reading);
                }
            }
        }
    }
}
