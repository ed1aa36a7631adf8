//! What the scripted host makes of one session's intents.

use chrono::{DateTime, Utc};
use paddock_protocol::{
    Mebibytes,
    approval::Logbook,
    guest::Exit,
    host_link::{Desired, Goal, Observed, Outcome, Report, RestoreMode},
    run::Cutoff,
};

use crate::{
    platform::clock,
    tests::harness::guest::{Guest, Scripts},
};

const ENDED_RUN_DISK: Mebibytes = Mebibytes::gib(1);
const INTERRUPTED: Exit = Exit::Signal { number: 2, core_dumped: false };

/// The reasons with which the host fails what it is asked to do.
#[derive(Default)]
pub struct Faults {
    pub start: Option<String>,
    pub snapshot: Option<String>,
}

pub struct Vm {
    pub intent: Desired,
    /// `None` until the host has acted on an intent.
    pub report: Option<Report>,
    pub guest: Guest,
    pub logbook: Option<Logbook>,
    hold: Option<Hold>,
    /// With the prefix of the jobs of the attempt that it ended.
    cutoff: Option<(String, Cutoff)>,
    outcomes: Vec<Outcome>,
}

/// A state that the host has decided on. Only a newer request to run ends it.
struct Hold {
    wake: i64,
    state: Observed,
    reason: String,
    asleep_since: Option<DateTime<Utc>>,
}

impl Vm {
    pub fn new(intent: Desired, scripts: Scripts) -> Self {
        let guest = Guest::new(intent.spec.name.as_str(), scripts);
        Self {
            intent,
            report: None,
            guest,
            logbook: None,
            hold: None,
            cutoff: None,
            outcomes: Vec::new(),
        }
    }

    pub fn state(&self) -> Option<Observed> {
        self.report.as_ref().map(|report| report.state)
    }

    /// Nothing brings a deleted session back.
    pub fn accept(&mut self, intent: Desired) {
        let would_revive = self.intent.goal == Goal::Deleted && intent.goal != Goal::Deleted;
        if intent.revision >= self.intent.revision && !would_revive {
            self.intent = intent;
        }
    }

    pub fn cut_off(&mut self, cutoff: Cutoff) {
        let run = self.intent.spec.run.as_ref().expect("only a run has limits");
        self.cutoff = Some((run.jobs.clone(), cutoff));
        self.guest.end_jobs(INTERRUPTED);
        self.hold_as(Observed::Paused, "its run has reached a limit");
    }

    fn hold_as(&mut self, state: Observed, reason: &str) {
        self.hold = Some(Hold {
            wake: self.intent.orders.wake,
            state,
            reason: reason.to_owned(),
            asleep_since: None,
        });
    }

    pub fn sleep(&mut self) {
        self.hold_as(Observed::Paused, "it waits for a person's approval");
        self.hold.iter_mut().for_each(|hold| hold.asleep_since = Some(clock::now()));
    }

    /// A VM that runs hears of the answers to its questions.
    fn take_answers(&mut self) {
        let answers =
            Vec::from_iter(self.intent.spec.answers.iter().flatten().map(|answer| answer.id));
        self.logbook
            .iter_mut()
            .for_each(|logbook| logbook.waiting.retain(|it| !answers.contains(&it.id)));
    }

    pub fn converge(&mut self, faults: &Faults) {
        self.hold.take_if(|hold| hold.wake != self.intent.orders.wake);
        self.carry_out_orders(faults);
        if self.intent.goal == Goal::Running && self.hold.is_none() {
            match &faults.start {
                Some(reason) if self.state() != Some(Observed::Running) => {
                    self.hold_as(Observed::Failed, reason);
                }
                _ => self.enforce_deadline(),
            }
        }
        let state = match self.intent.goal {
            Goal::Running => self.hold.as_ref().map_or(Observed::Running, |hold| hold.state),
            Goal::Paused => Observed::Paused,
            Goal::Stopped => Observed::Stopped,
            Goal::Deleted => Observed::Deleted,
            Goal::Released => Observed::Released,
        };
        if !matches!(state, Observed::Running | Observed::Paused) {
            self.guest.power_off();
        }
        if state == Observed::Running {
            self.take_answers();
        }
        self.publish(state);
    }

    fn enforce_deadline(&mut self) {
        let run = self.intent.spec.run.as_ref().filter(|run| !run.is_sealed);
        if run.and_then(|run| run.deadline).is_none_or(|deadline| deadline > clock::now()) {
            return;
        }
        match self.guest.has_running_job() {
            true => self.cut_off(Cutoff::TimedOut),
            false => self.hold_as(Observed::Paused, "its run's deadline has passed"),
        }
    }

    /// Each order is carried out once, and its outcome is reported for as long as the order is repeated.
    fn carry_out_orders(&mut self, faults: &Faults) {
        let orders = &self.intent.orders;
        let earlier = std::mem::take(&mut self.outcomes);
        let done = |operation| earlier.iter().find(|it| it.operation == operation).cloned();
        for capture in &orders.snapshots {
            self.outcomes.push(done(capture.snapshot.0).unwrap_or_else(|| {
                self.guest.save_as(capture.snapshot);
                Outcome { operation: capture.snapshot.0, error: faults.snapshot.clone() }
            }));
        }
        if let Some(restore) = orders.restore {
            self.outcomes.push(done(restore.operation).unwrap_or_else(|| {
                self.guest.restore(restore.snapshot, restore.mode == RestoreMode::Rescue);
                Outcome { operation: restore.operation, error: None }
            }));
        }
    }

    fn publish(&mut self, state: Observed) {
        let last = self.report.as_ref();
        let hold = self.hold.as_ref().filter(|hold| hold.state == state);
        let jobs = self.intent.spec.run.as_ref().map(|run| &run.jobs);
        let is_over = self.intent.spec.run.as_ref().is_some_and(|run| run.is_over());
        let mut report = Report {
            session: self.intent.session,
            revision: self.intent.revision,
            seq: last.map_or(0, |last| last.seq),
            state,
            has_run: state == Observed::Running || last.is_some_and(|last| last.has_run),
            is_held: hold.is_some_and(|hold| hold.asleep_since.is_none())
                && state == Observed::Paused,
            cutoff: self.cutoff.as_ref().filter(|(of, _)| Some(of) == jobs).map(|(_, it)| *it),
            outcomes: self.outcomes.clone(),
            detail: hold.map(|hold| hold.reason.clone()),
            disk_used: (is_over && state == Observed::Paused).then_some(ENDED_RUN_DISK),
            approvals: self.logbook.clone(),
            asleep_since: hold.and_then(|hold| hold.asleep_since),
        };
        if last != Some(&report) {
            report.seq += 1;
            self.report = Some(report);
        }
    }
}
