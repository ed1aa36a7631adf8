//! Watching a VM that runs.

use std::time::{Duration, Instant};

use anyhow::Result;
use chrono::Utc;
use paddock_protocol::{
    api::wire_name,
    approval::Logbook,
    guest::{Reply, Request},
    host_link::{Desired, Goal, Observed},
    run::{Cutoff, Supervision},
};
use tokio::time::{sleep, timeout};

use super::{
    LOG_LOST, RETRY_PAUSE, Running, Worker,
    limits::{self, Breach},
    recovery::LEDGER_LOST,
};
use crate::{
    sessions::{activity::Activity, host::Host},
    vm::Guest,
};

/// A VM that ends this often within [`CRASH_WINDOW`] is not booted again.
const MAX_CRASHES: usize = 3;
const CRASH_WINDOW: Duration = Duration::from_secs(600);

const LOGBOOK_INTERVAL: Duration = Duration::from_millis(200);

impl Worker {
    pub(super) async fn serve(&mut self, desired: &Desired) -> Result<()> {
        if self.confirmed_name.as_ref() != Some(&desired.spec.name) {
            return self.rename(desired).await;
        }
        let has_cutoff = self.facts.cutoff(desired).is_some();
        // An agent that is refused for its budget may exit before the watch below has seen the
        // refusal.
        if !has_cutoff && let Some(cutoff) = limits::recorded_cutoff(desired, &self.host.records) {
            return self.cut_off(desired, cutoff);
        }
        // The server makes this gap, so the follower of the guest's log never sees it.
        let drops_claims =
            desired.spec.event_quota.is_some_and(|it| it.drops_claims_at(Utc::now()));
        if drops_claims && desired.spec.policy.pause_on_gap {
            let reason = "its audit has a gap: its guest's events are past a quota until 00:00 UTC";
            return self.hold(desired, reason.to_owned(), false);
        }
        let refusal = self.refusal(desired);
        let egress_crashes = self.host.egress.crashes();
        let mut egress_changes = self.host.egress.changes();
        let Some(Running { vm, audit, last_busy }) = &mut self.running else { return Ok(()) };

        // Attaching runs beside the limits, which never wait for the egress process.
        let enforce = async {
            self.enforced.take_if(|spec| *spec != desired.spec);
            while let Err(error) = self.host.attach(desired, &self.folder, &vm.network).await {
                tracing::error!("it has no egress for now: {error:#}");
                self.host.egress.detach(self.session).await;
                sleep(RETRY_PAUSE).await;
            }
            if let Some(deadline) = desired.spec.run.as_ref().and_then(|run| run.deadline) {
                tracing::debug!(step = "deadline-enforced", %deadline);
            }
            self.enforced = Some(desired.spec.clone());
            let report = |logbook| {
                self.host.reports.publish(
                    desired,
                    Observed::Running,
                    &self.facts,
                    refusal.clone(),
                    logbook,
                );
            };
            until_sleep_is_due(&self.host, desired, refusal.is_none(), report).await;
        };

        tokio::select! {
            () = enforce => return self.sleep_until_answered(desired),
            never = vm.keep_clock_adjusted() => match never {},
            never = vm.keep_reclaiming_memory() => match never {},
            _ = self.intents.changed() => return Ok(()),
            _ = egress_changes.changed() => {
                if self.host.egress.crashes() != egress_crashes {
                    self.record_gap("the egress process ended, and what was under way was not recorded");
                }
                return Ok(());
            }
            () = until_idle(desired, &vm.guest, &self.activity, last_busy) => {
                return self.hold(desired, "it was idle".to_owned(), true);
            }
            gap = audit.until_gap(), if desired.spec.policy.pause_on_gap => {
                return self.hold(desired, format!("its audit has a gap: {gap}"), false);
            }
            breach = limits::until_breach(desired, has_cutoff, &vm.guest, &self.host, &mut self.run_progress) => return match breach {
                Breach::Cutoff(cutoff) => self.cut_off(desired, cutoff),
                Breach::Terminated => self.hold(desired, "its run has reached a limit".to_owned(), false),
                Breach::LedgerLost => self.hold(desired, LEDGER_LOST.to_owned(), false),
            },
            () = vm.exited() => {}
        }
        let reason = format!("the VM ended by itself{}", vm.console_summary().await);
        self.record("exited", Some(reason.clone()));
        self.record_gap(LOG_LOST);
        if desired.spec.policy.pause_on_gap {
            self.hold(desired, format!("its audit has a gap: {LOG_LOST}"), false)?;
        }
        self.release_vm();
        self.crashes.retain(|crash| crash.elapsed() < CRASH_WINDOW);
        self.crashes.push_back(Instant::now());
        if self.crashes.len() >= MAX_CRASHES {
            return self.fail(desired, format!("{MAX_CRASHES} times in a row, {reason}"));
        }
        Ok(())
    }

    fn cut_off(&mut self, desired: &Desired, cutoff: Cutoff) -> Result<()> {
        self.facts.last_cutoff = desired.spec.run.as_ref().map(|run| (run.jobs.clone(), cutoff));
        self.record("run_cut_off", Some(wire_name(&cutoff)));
        self.save_facts()
    }

    async fn rename(&mut self, desired: &Desired) -> Result<()> {
        let Some(Running { vm, .. }) = &self.running else { return Ok(()) };
        tracing::debug!(step = "rename");
        let identify = vm.guest.call(|| self.identify(desired));
        let renamed =
            vm.guest.deadlines.within(10.0, "the guest did not take its name", identify).await;
        let renamed = renamed.and(vm.limit_disks(desired.spec.disk_rate).await);
        tracing::debug!(step = "renamed");
        // After a restart of the supervisor renaming is only a precaution, and a guest that is
        // merely busy must not lose its memory over a precaution.
        let is_new_name = self.confirmed_name.replace(desired.spec.name.clone()).is_some();
        match (renamed, &mut self.running) {
            (Err(error), _) if is_new_name => {
                self.record("exited", Some(format!("{error:#}")));
                self.release_vm();
            }
            (_, Some(running)) => running.last_busy = Instant::now(),
            (_, None) => {}
        }
        Ok(())
    }
}

/// Reports the session as running, and again whenever its logbook changes.
async fn until_sleep_is_due(
    host: &Host,
    desired: &Desired,
    can_pause: bool,
    report: impl Fn(Option<Logbook>),
) {
    let spec = &desired.spec;
    let is_at_work = spec.fork_of.is_none()
        && spec.run.as_ref().is_some_and(|run| !run.is_sealed && run.deadline.is_some());
    let mut reported = host.logbook(desired.session);
    report(reported.clone());
    if reported.is_none() && !spec.policy.asks() {
        return std::future::pending().await;
    }
    loop {
        sleep(LOGBOOK_INTERVAL).await;
        let logbook = host.logbook(desired.session);
        if can_pause && is_at_work && logbook.as_ref().is_some_and(|it| it.is_sleep_due) {
            return;
        } else if logbook != reported {
            report(logbook.clone());
            reported = logbook;
        }
    }
}

/// A guest that does not answer counts as busy.
async fn until_idle(
    desired: &Desired,
    guest: &Guest,
    activity: &Activity,
    last_busy: &mut Instant,
) {
    let seconds = desired.spec.idle_seconds.filter(|_| desired.goal == Goal::Running);
    let Some(limit) = seconds.map(|seconds| Duration::from_secs(seconds.into())) else {
        return std::future::pending().await;
    };
    // Whatever an ended run has left behind must not be able to keep its session awake.
    if desired.spec.run.as_ref().is_some_and(Supervision::is_over) {
        return activity.until_idle_for(limit).await;
    }
    loop {
        sleep((limit / 4).min(Duration::from_secs(30))).await;
        match timeout(guest.deadlines.seconds(10.0), guest.call(|| Request::IsBusy)).await {
            Ok(Ok(Reply::Busy(false))) if last_busy.elapsed() >= limit => return,
            Ok(Ok(Reply::Busy(false))) => {}
            _ => *last_busy = Instant::now(),
        }
    }
}
