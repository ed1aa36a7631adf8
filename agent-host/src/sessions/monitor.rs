//! The task beside each session's worker. The monitor saves each intent before the worker sees it,
//! and replaces a worker that panics.
//!
//! A new worker starts from the disk and adopts the VM, just as after a restart of the supervisor.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};
use paddock_protocol::host_link::{Desired, Observed};
use tokio::{sync::watch, time::sleep};

use super::{activity::Activity, facts::Facts, host::Host, worker::Worker};
use crate::{platform::threads, vm::Guest};

/// A session's limits go unwatched while it has no worker, so the pauses stay short.
const RESTART_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(5))
    .without_max_times();

#[derive(Clone)]
pub struct Monitor {
    pub host: Arc<Host>,
    pub guests: watch::Sender<Option<Guest>>,
    pub activity: Activity,
}

/// Where a session's first intent came from.
#[derive(PartialEq)]
pub enum Source {
    Disk,
    Server,
}

pub enum Exit {
    /// The session was deleted or released.
    Destroyed,
    /// The session never started, since the disk did not take this first intent.
    NotSaved(Box<Desired>),
}

impl Monitor {
    pub async fn run(
        self,
        first: Desired,
        source: Source,
        mut later: watch::Receiver<Desired>,
    ) -> Exit {
        if source == Source::Server
            && let Err(error) = self.save(&first).await
            // Deleting is how a full disk gets room again.
            && !first.goal.is_removal()
        {
            let reason = format!("its host cannot save it: {error:#}");
            self.host.reports.publish(
                &first,
                Observed::Failed,
                &Facts::default(),
                Some(reason),
                None,
            );
            return Exit::NotSaved(Box::new(first));
        }
        let saved = watch::Sender::new(first);
        let mut worker = pin!(self.keep_worker_running(saved.subscribe()));
        loop {
            tokio::select! {
                biased;
                () = &mut worker => return Exit::Destroyed,
                Ok(()) = later.changed() => {
                    let desired = later.borrow_and_update().clone();
                    // A full disk must not block a stop or a narrower policy. The server sends
                    // every intent again after a restart.
                    let _ = self.save(&desired).await;
                    saved.send_replace(desired);
                }
            }
        }
    }

    async fn save(&self, desired: &Desired) -> Result<()> {
        let host = self.host.clone();
        let intent = desired.clone();
        let saved = threads::run(async move { host.records.save_intent(&intent) }).await.flatten();
        match &saved {
            Ok(()) => tracing::debug!(step = "intent-saved"),
            Err(error) => tracing::error!(session = %desired.session, "{error:#}"),
        }
        saved
    }

    /// Returns when a worker has destroyed the session.
    async fn keep_worker_running(&self, intents: watch::Receiver<Desired>) {
        let session = intents.borrow().session;
        for pause in RESTART_BACKOFF.build() {
            let Self { host, guests, activity } = self.clone();
            let intents = intents.clone();
            let work = async move { Worker::new(host, intents, guests, activity).run().await };
            match threads::run(work).await {
                Ok(()) => return,
                Err(error) => {
                    tracing::error!(%session, "restarting the session's worker: {error:#}")
                }
            }
            sleep(pause).await;
        }
    }
}
