//! The owner of a session's VM. The worker looks at what exists, takes the [`next_step`], and looks
//! again. [`super::plan`] has the diagram.

mod limits;
mod recovery;
mod save;
mod serve;
mod start;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use paddock_protocol::{
    Mebibytes, Name, SessionId,
    event::{Action, Detail, Gap},
    host_link::{Capture, Desired, Goal, Observed, Restore, Revision, Spec},
};
use paddock_telemetry::trace;
use tokio::{sync::watch, time::sleep};
use tracing::{Instrument, field::Empty, info_span};

use super::{
    activity::Activity,
    facts::{Facts, Failure, Hold},
    host::Host,
    plan::{Situation, Step, VmState, next_step},
};
use crate::{
    audit::GuestAudit,
    platform::files,
    storage::{Folder, footprint},
    vm::{Guest, Vm},
};

const LOG_LOST: &str = "the VM ended, and any of its audit log that was unread with it";
const RETRY_PAUSE: Duration = Duration::from_secs(2);

struct Running {
    vm: Vm,
    audit: GuestAudit,
    last_busy: Instant,
}

pub struct Worker {
    host: Arc<Host>,
    session: SessionId,
    folder: Folder,
    intents: watch::Receiver<Desired>,
    guests: watch::Sender<Option<Guest>>,
    activity: Activity,
    facts: Facts,
    running: Option<Running>,
    crashes: VecDeque<Instant>,
    run_progress: limits::Progress,
    /// The name that the guest last confirmed. A session from a warm pool gets a new name.
    confirmed_name: Option<Name>,
    /// The spec that the egress process last confirmed.
    enforced: Option<Spec>,
    /// Why the session is still running, though this intent asked for a pause.
    pause_refused: Option<(Revision, String)>,
}

impl Worker {
    pub fn new(
        host: Arc<Host>,
        intents: watch::Receiver<Desired>,
        guests: watch::Sender<Option<Guest>>,
        activity: Activity,
    ) -> Self {
        let session = intents.borrow().session;
        let folder = Folder(host.store.sessions().join(session.to_string()));
        let facts = recovery::load_facts(&host, session, &folder);
        let mut worker = Self {
            host,
            session,
            folder,
            intents,
            guests,
            activity,
            facts,
            running: None,
            crashes: VecDeque::new(),
            run_progress: None,
            confirmed_name: None,
            enforced: None,
            pause_refused: None,
        };
        match worker.host.launcher.adopt(&worker.folder) {
            Some(vm) => worker.own_vm(vm, Instant::now()),
            None => {
                // A worker that panicked may have left its guest there.
                worker.guests.send_replace(None);
                if worker.folder.ready_marker().exists() && !worker.folder.saved().0.exists() {
                    worker.record_gap(LOG_LOST);
                }
            }
        }
        worker
    }

    /// Returns when the session has been deleted or released.
    pub async fn run(mut self) {
        loop {
            let desired = self.intents.borrow_and_update().clone();
            if let Err(error) = self.check_records(&desired) {
                tracing::error!(session = %self.session, "{error:#}");
            }
            let step = next_step(self.situation(&desired));
            let span = info_span!("session", id = %self.session, ?step, trace_id = Empty);
            let span = trace::continue_in(span, desired.traceparent.as_deref());
            match self.execute(step, &desired).instrument(span.clone()).await {
                Ok(()) if step == Step::Destroy => return,
                Ok(()) => {}
                Err(error) => {
                    span.in_scope(|| tracing::error!("{error:#}"));
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    fn situation(&self, desired: &Desired) -> Situation {
        let goal = match desired.goal {
            Goal::Running if self.hold_reason(desired).is_some() => Goal::Paused,
            Goal::Paused if self.refusal(desired).is_some() && desired.fault.is_none() => {
                Goal::Running
            }
            goal => goal,
        };
        let vm = match self.running {
            Some(_) => VmState::Ready,
            None if self.folder.runtime_dir().exists() => VmState::Stale,
            None => VmState::Absent,
        };
        Situation {
            goal,
            vm,
            has_run: self.facts.has_run,
            // Dropping saved memory takes the session's volumes, which a faulty spec may not list.
            is_saved: self.folder.saved().0.exists() && desired.fault.is_none(),
            failed: self.facts.failure(&desired.orders).is_some(),
            snapshot_due: self.due_snapshot(desired).is_some(),
            restore_due: self.due_restore(desired).is_some(),
        }
    }

    fn hold_reason(&self, desired: &Desired) -> Option<String> {
        let hold = self.facts.hold(&desired.orders).map(|hold| hold.reason.clone());
        desired.fault.clone().or(hold)
    }

    fn refusal(&self, desired: &Desired) -> Option<String> {
        self.pause_refused
            .clone()
            .filter(|(revision, _)| *revision == desired.revision)
            .map(|(_, why)| why)
    }

    fn due_snapshot(&self, desired: &Desired) -> Option<Capture> {
        desired
            .orders
            .snapshots
            .iter()
            .copied()
            .find(|capture| !self.facts.is_done(capture.snapshot.0))
    }

    fn due_restore(&self, desired: &Desired) -> Option<Restore> {
        desired.orders.restore.filter(|restore| !self.facts.is_done(restore.operation))
    }

    async fn execute(&mut self, step: Step, desired: &Desired) -> Result<()> {
        if matches!(step, Step::Serve | Step::Snapshot | Step::Save | Step::PowerOff) {
            self.thaw(desired).await;
        }
        if matches!(step, Step::Snapshot | Step::Save | Step::PowerOff) {
            self.enforce_or_detach(desired).await;
        }
        match step {
            Step::Start(origin) => self.start(origin, desired).await,
            Step::Serve => self.serve(desired).await,
            Step::Snapshot => self.snapshot(desired).await,
            Step::Save => self.save(desired).await,
            Step::DropMemory => self.drop_memory(desired).await,
            Step::PowerOff => self.power_off(desired).await,
            Step::Clear => self.clear().await,
            Step::Wait => self.wait(desired).await,
            Step::Destroy => self.destroy(desired).await,
        }
    }

    /// A report on this intent tells the server that its policy is in force. If the egress process
    /// will not take the policy, the session has no egress at all.
    async fn enforce_or_detach(&mut self, desired: &Desired) {
        let Some(Running { vm, .. }) = &self.running else { return };
        if desired.fault.is_none() {
            if self.enforced.as_ref() == Some(&desired.spec) {
                return;
            }
            match self.host.attach(desired, &self.folder, &vm.network).await {
                Ok(()) => return self.enforced = Some(desired.spec.clone()),
                Err(error) => tracing::error!("{error:#}"),
            }
        }
        self.enforced = None;
        self.host.egress.detach(self.session).await;
    }

    fn own_vm(&mut self, vm: Vm, last_busy: Instant) {
        let audit = GuestAudit::follow(self.session, &vm, self.host.spool.clone());
        self.guests.send_replace(Some(vm.guest.clone()));
        self.running = Some(Running { vm, audit, last_busy });
    }

    fn release_vm(&mut self) -> Option<Running> {
        self.run_progress = None;
        self.enforced = None;
        self.guests.send_replace(None);
        self.running.take()
    }

    async fn clear(&mut self) -> Result<()> {
        self.release_vm();
        self.host.egress.detach(self.session).await;
        tracing::debug!(step = "egress-detached");
        self.host.launcher.clear(&self.folder).await?;
        tracing::debug!(step = "cleared");
        Ok(())
    }

    async fn wait(&mut self, desired: &Desired) -> Result<()> {
        if !self.facts.has_run {
            files::remove_folder(&self.folder.0).await?;
        }
        self.facts.disk_used = self.measure_disk(desired);
        match (desired.goal, self.facts.failure(&desired.orders)) {
            (Goal::Stopped, _) => self.report(desired, Observed::Stopped, None),
            (Goal::Running, _) if desired.fault.is_some() => {
                self.report(desired, Observed::Failed, desired.fault.clone());
            }
            (_, Some(reason)) => self.report(desired, Observed::Failed, Some(reason.to_owned())),
            (_, None) => self.report(desired, Observed::Paused, self.hold_reason(desired)),
        }
        Ok(self.intents.changed().await?)
    }

    /// Ended runs pile up, so each gives back the part of its disk that it has not used. A session that
    /// cannot be measured keeps its whole share.
    fn measure_disk(&self, desired: &Desired) -> Option<Mebibytes> {
        desired.spec.run.as_ref().filter(|run| run.is_over() && self.facts.has_run)?;
        footprint(&self.host.store, &self.folder, &desired.spec.image)
            .inspect_err(|error| tracing::warn!("cannot measure the session's disk: {error:#}"))
            .ok()
    }

    async fn destroy(&mut self, desired: &Desired) -> Result<()> {
        if let Some(running) = &mut self.running {
            running.audit.drain().await;
            if desired.spec.volumes.iter().any(|mount| mount.volume.is_some()) {
                // What was written to a volume must not go with the VM's page cache.
                let _ = running.vm.power_off().await;
            }
        }
        self.clear().await?;
        files::remove_folder(&self.folder.0).await?;
        tracing::debug!(step = "disk-removed");
        let (action, state) = if desired.goal == Goal::Released {
            ("archived", Observed::Released)
        } else {
            ("deleted", Observed::Deleted)
        };
        self.record(action, None);
        self.host.egress.logbook(self.session).remove()?;
        self.host.records.remove(self.session).await?;
        tracing::debug!(step = "records-removed");
        self.report(desired, state, None);
        Ok(())
    }

    fn fail(&mut self, desired: &Desired, reason: String) -> Result<()> {
        self.record("failed", Some(reason.clone()));
        self.crashes.clear();
        self.facts.failure = Some(Failure { wake: desired.orders.wake, reason });
        self.save_facts()
    }

    fn hold(&mut self, desired: &Desired, reason: String, is_idle: bool) -> Result<()> {
        self.facts.hold =
            Some(Hold { wake: desired.orders.wake, reason, is_idle, asleep_since: None });
        self.pause_refused = None;
        self.save_facts()
    }

    fn sleep_until_answered(&mut self, desired: &Desired) -> Result<()> {
        let reason = "it waits for a person's approval".to_owned();
        let asleep_since = Some(chrono::Utc::now());
        self.facts.hold =
            Some(Hold { wake: desired.orders.wake, reason, is_idle: true, asleep_since });
        self.save_facts()
    }

    /// The facts hold in memory even if the disk is too full to save them.
    fn save_facts(&self) -> Result<()> {
        self.host.records.save_facts(self.session, &self.facts)
    }

    fn progress(&self, desired: &Desired, detail: &str) {
        self.report(desired, Observed::Starting, Some(detail.to_owned()));
    }

    fn report(&self, desired: &Desired, state: Observed, detail: Option<String>) {
        self.host.reports.publish(
            desired,
            state,
            &self.facts,
            detail,
            self.host.logbook(self.session),
        );
    }

    fn record_gap(&self, reason: &str) {
        self.host
            .spool
            .record(self.session, Detail::Gap(Gap { reason: reason.to_owned(), lost: None }));
    }

    fn record(&self, action: &str, detail: Option<String>) {
        tracing::info!(detail, "{action}");
        self.host
            .spool
            .record(self.session, Detail::Lifecycle(Action::new("host", action, detail)));
    }
}
