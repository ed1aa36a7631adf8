//! A run's state machine. [`next_step`] says what is to be done, and [`StoredRun::apply`] takes in what
//! came of that step. Neither function touches anything but the run, so tests drive both through any order of
//! events.
//!
//! ```text
//! installing ─> queued ─> cloning ─> setting_up ─> running ─> saving ─> checking ─> ended
//!                 │ ^                               ^   ^        ^          │        │ │
//!                 │ │                               │   └────────│─ retry ──┘        │ │
//!                 │ └──────────── continue ─────────│────────────│───────────────────┘ │
//!                 └─ a later attempt ───────────────┘            └─ rm or pr, if the ──┘
//!                                                                   session has woken
//! ```
//!
//! A run with nothing to install starts in `queued`, and a run can end from any state. The invariants:
//!
//! - A step whose event was lost can be taken again.
//! - Only [`judge`] says `succeeded`, and a check's result never outlasts the commit that it is for.
//! - Each check has a VM of its own, and no helper VM is left when a run ends by itself.
//! - A save that holds less than an older one never displaces the older save.

#[cfg(test)]
mod tests;

use chrono::{DateTime, Utc};
use paddock_protocol::{
    SessionId, SnapshotId,
    api::{Check, ExecEnding, InstallStage, RunLimits, RunOutcome, RunState},
};

use super::{
    judge::judge,
    outages::{Quit, Wait},
    progress::{
        Artifacts, Attempt, FinalSave, Inspection, PullRequestResult, Reopening, Save, Setup,
        Verdict,
    },
    retries::{self, Checked, Retry, Series},
    run::StoredRun,
};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Install,
    Clone,
    /// Takes the request's `install` one stage further.
    InstallDependencies,
    ReadBase,
    SetUp,
    OrderSnapshot,
    AwaitSnapshot(SnapshotId),
    /// Takes in what has been pushed to the branch of a run that is continued.
    CatchUp,
    Work,
    /// Waits until the agent, which has quit in an outage of its provider, is to be launched again.
    AwaitProvider,
    /// Seals the session, and finds out how the agent ended.
    Conclude,
    Save,
    KeepArtifacts,
    /// Pauses the session, which makes room for helpers.
    Rest,
    /// Saves from a copy of the session's disk, in a helper.
    Rescue,
    Inspect,
    Check(Subject),
    DismissHelper(SessionId),
    /// Starts the next attempt, since the check has failed.
    Retry,
    /// Pushes the result, and opens or updates the pull request.
    Publish,
    End,
}

/// What a check runs on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    Work,
    WorkWithBaseTests,
    Base,
}

#[derive(Clone, Debug)]
pub enum Event {
    Installed,
    Admitted {
        session: SessionId,
        at: DateTime<Utc>,
        deadline: Option<DateTime<Utc>>,
    },
    Cloned,
    DependenciesInstalled,
    BaseRead(String),
    SetUp(Setup),
    SnapshotOrdered(SnapshotId),
    SnapshotTaken,
    CaughtUp {
        notice: Option<String>,
    },
    AgentQuit(Quit),
    WaitEnded,
    /// The agent has exited, and is launched again to be told something.
    AgentInterrupted {
        at: DateTime<Utc>,
        had_answer: bool,
    },
    AgentExited(Result<ExecEnding, Verdict>),
    Concluded {
        ending: Verdict,
        last_words: Option<String>,
    },
    /// A save from while the agent is at work.
    SavedMeanwhile(Result<Save, String>),
    /// The final save. `wake` is the session's `wake`, from before the save began.
    Saved {
        save: Result<Save, String>,
        wake: i64,
        can_be_rescued: bool,
    },
    ArtifactsKept {
        artifacts: Artifacts,
        is_from_check: bool,
    },
    Rested,
    Rescued(Result<Save, String>),
    HelperStarted(SessionId),
    HelperDismissed,
    Inspected(Result<Box<Inspection>, String>),
    Checked {
        subject: Subject,
        check: Check,
        setup_failure: Option<String>,
    },
    /// `cost_usd` is what the run has cost so far.
    Retried {
        at: DateTime<Utc>,
        cost_usd: f64,
    },
    OutOfTime,
    Published(PullRequestResult),
    Judged,

    /// The first reason stands. A run that has not started ends at once.
    StopRequested(Verdict),
    /// The run cannot go on, and takes no further step.
    Aborted {
        verdict: Verdict,
        save_error: Option<String>,
    },
    Continued(Continuation),
    Reopened {
        leaves_awake: bool,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Continuation {
    pub prompt: Option<String>,
    pub limits: RunLimits,
    pub failed_check: Option<String>,
    pub ci_report: Option<String>,
    pub wants_pull_request: bool,
}

impl StoredRun {
    pub(super) fn retry(&self) -> Retry {
        let attempt = &self.attempt;
        let is_as_agent_left_it = attempt.stop.is_none() && attempt.reopening.is_none();
        retries::decide(Checked {
            series: &attempt.series,
            allowed: attempt.limits.attempts,
            ending: attempt
                .ending
                .as_ref()
                .filter(|_| is_as_agent_left_it)
                .map(|(outcome, _)| *outcome),
            has_check_failed: attempt.check.as_ref().is_some_and(|it| it.exit_code > Some(0)),
            has_changed_result: self.has_changed_result(),
            is_out_of_time: attempt.is_out_of_time,
        })
    }

    /// Whether a reopened run has turned out to have the result that it had.
    pub(super) fn is_as_it_ended(&self) -> bool {
        self.attempt
            .reopening
            .as_ref()
            .is_some_and(|it| it.commit.as_ref() == self.progress.head_commit())
    }

    pub(super) fn apply(&mut self, event: Event) {
        let can_resume = self.can_resume();
        let progress = &mut self.progress;
        let attempt = &mut self.attempt;
        attempt.waiting_for = None;
        match event {
            Event::Installed => self.state = RunState::Queued,
            Event::Admitted { session, at, deadline } => {
                self.session = Some(session);
                progress.started_at.get_or_insert(at);
                attempt.started_at = Some(at);
                attempt.deadline = deadline;
                attempt.series.seconds = deadline.map(|deadline| (deadline - at).num_seconds());
                self.state = match progress.base_commit {
                    Some(_) => RunState::Running,
                    None => RunState::Cloning,
                };
            }
            Event::Cloned => self.state = RunState::SettingUp,
            Event::DependenciesInstalled => {
                progress.install.stage = InstallStage::Done;
                progress.install.inputs = None;
            }
            Event::BaseRead(commit) => {
                // A branch that the run was given is other people's from the start.
                progress.publication.shared_tip =
                    self.plan.request.branch.as_ref().map(|_| commit.clone());
                progress.cloned_commit = Some(commit);
            }
            Event::SetUp(setup) => progress.setup = Some(setup),
            Event::SnapshotOrdered(snapshot) => progress.snapshot = Some(snapshot),
            Event::SnapshotTaken => {
                progress.base_commit = progress.setup.as_ref().map(|it| it.base_commit.clone());
                self.state = RunState::Running;
            }
            Event::AgentQuit(quit) => {
                progress.has_history |= quit.had_answer;
                attempt.is_under_way |= quit.had_answer;
                attempt.instructions.advance(quit.had_answer && can_resume);
                attempt.outages.begin_wait(quit);
            }
            Event::AgentInterrupted { at, had_answer } => {
                progress.has_history |= had_answer;
                attempt.is_under_way |= had_answer;
                attempt.instructions.advance(had_answer && can_resume);
                attempt.outages.relaunch(at, had_answer);
            }
            Event::WaitEnded => attempt.outages.end_wait(),
            Event::CaughtUp { notice } => {
                attempt.must_catch_up = false;
                attempt.notice = notice;
            }
            Event::AgentExited(exit) => {
                attempt.exit = Some(exit);
                self.state = RunState::Saving;
            }
            Event::Concluded { ending, last_words } => {
                attempt.ending = Some(ending);
                attempt.last_words = last_words;
            }
            Event::SavedMeanwhile(save) => self.take_save(save),
            Event::Saved { save, wake, can_be_rescued } => {
                let is_whole = save.as_ref().is_ok_and(|save| save.unsaved().is_empty());
                let leaves_awake = attempt.reopening.as_ref().is_some_and(|it| it.leaves_awake);
                progress.saved_wake = (!leaves_awake).then_some(wake);
                attempt.final_save = match can_be_rescued && !is_whole {
                    true => FinalSave::NeedsRescue,
                    false => FinalSave::Done,
                };
                self.take_save(save);
            }
            Event::ArtifactsKept { artifacts, is_from_check: true } => {
                progress.checks_artifacts = artifacts
            }
            Event::ArtifactsKept { artifacts, is_from_check: false } => {
                attempt.has_kept_artifacts = true;
                progress.agents_artifacts = artifacts;
                progress.checks_artifacts = Artifacts::default();
            }
            Event::Rested => self.state = RunState::Checking,
            Event::Rescued(save) => {
                attempt.final_save = FinalSave::Done;
                // What the session's own VM saved still stands, and says what it lacks.
                if save.is_ok() || attempt.save_error.is_some() {
                    self.take_save(save);
                }
            }
            Event::HelperStarted(helper) => {
                attempt.helpers_started += u32::from(attempt.helper != Some(helper));
                attempt.helper = Some(helper);
                attempt.is_helper_clean = false;
                attempt.job = None;
            }
            Event::HelperDismissed => {
                attempt.helper = None;
                attempt.is_helper_clean = false;
            }
            Event::Inspected(inspection) => {
                attempt.is_inspected = true;
                attempt.is_helper_clean = attempt.helper.is_some() && inspection.is_ok();
                match inspection {
                    Ok(inspection) => progress.inspection = Some(*inspection),
                    Err(error) => attempt.inspection_error = Some(error),
                }
            }
            Event::Checked { subject, check, setup_failure } => {
                attempt.is_helper_clean = false;
                attempt.setup_failure = attempt.setup_failure.take().or(setup_failure);
                if subject == Subject::Base || progress.head_commit().is_none() {
                    progress.baseline = Some(check.clone());
                }
                match subject {
                    Subject::Work => attempt.check = Some(check),
                    Subject::WorkWithBaseTests => attempt.check_with_base_tests = Some(check),
                    Subject::Base => {}
                }
            }
            Event::Retried { at, cost_usd } => self.begin_retry(at, cost_usd),
            Event::OutOfTime => attempt.is_out_of_time = true,
            Event::Published(result) => attempt.pull_request = Some(result),
            Event::Judged => self.end(judge(self)),
            Event::StopRequested(verdict) => {
                if self.state != RunState::Ended {
                    let verdict = attempt.stop.get_or_insert(verdict).clone();
                    if self.state <= RunState::Queued {
                        self.end(verdict);
                    }
                }
            }
            Event::Aborted { verdict, save_error } => {
                attempt.save_error = save_error.or(attempt.save_error.take());
                let verdict = attempt.stop.clone().unwrap_or(verdict);
                self.end(verdict);
            }
            Event::Continued(continuation) => self.begin_series(continuation),
            Event::Reopened { leaves_awake } => {
                let commit = progress.head_commit().cloned();
                attempt.reopening = Some(Reopening { leaves_awake, commit });
                attempt.final_save = FinalSave::Due;
                attempt.is_inspected &= attempt.inspection_error.take().is_none();
                attempt.verdict = None;
                self.state = RunState::Saving;
            }
        }
        if self.state == RunState::Running {
            self.attempt.waiting_for = self.attempt.outages.wait.as_ref().map(Wait::describe);
        }
    }

    fn begin_series(&mut self, continuation: Continuation) {
        let Continuation { prompt, limits, failed_check, ci_report, wants_pull_request } =
            continuation;
        let cost_before_usd = self.progress.cost_usd;
        self.progress.baseline.take_if(|baseline| baseline.exit_code.is_none());
        *self.attempt = Attempt {
            prompt,
            limits,
            failed_check,
            ci_report,
            cost_before_usd,
            series: Series { cost_before_usd, wants_pull_request, ..Series::default() },
            must_catch_up: true,
            ..self.next_attempt()
        };
        self.state = RunState::Queued;
    }

    fn begin_retry(&mut self, at: DateTime<Utc>, cost_before_usd: f64) {
        let before = self.attempt.clone();
        *self.attempt = Attempt {
            prompt: before.prompt,
            limits: before.limits,
            failed_check: before.check_output,
            ci_report: before.ci_report,
            cost_before_usd,
            series: Series { retries: before.series.retries + 1, ..before.series },
            started_at: Some(at),
            deadline: before.deadline,
            alerts: before.alerts,
            ..self.next_attempt()
        };
        self.state = RunState::Running;
    }

    fn next_attempt(&self) -> Attempt {
        Attempt {
            number: self.attempt.number + 1,
            resumes: self.progress.has_history,
            result_before: self.progress.result().cloned(),
            save_error: self.attempt.save_error.clone(),
            ..Attempt::default()
        }
    }

    fn take_save(&mut self, save: Result<Save, String>) {
        let progress = &mut self.progress;
        let attempt = &mut self.attempt;
        let was_whole = attempt.save_error.is_none()
            && progress.save.as_ref().is_some_and(|it| it.unsaved().is_empty());
        attempt.save_error = save.as_ref().err().cloned();
        let Ok(save) = save else { return };
        if save.commit.as_ref() != progress.head_commit() {
            attempt.is_inspected = false;
            attempt.inspection_error = None;
            attempt.check = None;
            attempt.check_output = None;
            attempt.check_with_base_tests = None;
            attempt.setup_failure = None;
            // Whatever stopped the attempt had no say about this commit.
            if attempt.reopening.is_some() {
                attempt.stop = None;
                attempt.is_changed_afterwards |= was_whole;
            }
        }
        // A person may have restored the session, and with that taken back work that was reported.
        let replaces_result = |older: &Save| {
            attempt.reopening.as_ref().is_some_and(|it| {
                it.commit.is_some() && older.commit == it.commit && save.commit != it.commit
            })
        };
        let is_kept = |older: &Save| save.is_worse_than(older) || replaces_result(older);
        let older = progress.save.take().filter(is_kept);
        let earlier =
            progress.earlier_save.take().filter(|it| is_kept(it) || attempt.reopening.is_some());
        progress.earlier_save = match (older, earlier) {
            (Some(older), Some(earlier)) if older.is_worse_than(&earlier) => Some(earlier),
            (older, earlier) => older.or(earlier),
        };
        attempt.commit = save.commit.clone();
        progress.save = Some(save);
    }

    fn end(&mut self, verdict: Verdict) {
        let attempt = &mut self.attempt;
        // An attempt that is reopened later is judged anew, from how its agent ended.
        attempt.ending.get_or_insert_with(|| verdict.clone());
        attempt.verdict = Some(verdict);
        self.state = RunState::Ended;
    }
}

/// `None` while the run is queued or has ended.
pub fn next_step(run: &StoredRun) -> Option<Step> {
    let progress = &run.progress;
    let attempt = &run.attempt;
    Some(match run.state {
        RunState::Queued | RunState::Ended => return None,
        RunState::Installing => Step::Install,
        RunState::Cloning => Step::Clone,
        RunState::SettingUp
            if run.plan.request.install.is_some()
                && progress.install.stage != InstallStage::Done =>
        {
            Step::InstallDependencies
        }
        RunState::SettingUp if progress.cloned_commit.is_none() => Step::ReadBase,
        RunState::SettingUp if progress.setup.is_none() => Step::SetUp,
        RunState::SettingUp => progress.snapshot.map_or(Step::OrderSnapshot, Step::AwaitSnapshot),
        RunState::Running if attempt.outages.wait.is_some() => Step::AwaitProvider,
        RunState::Running if attempt.must_catch_up => Step::CatchUp,
        RunState::Running => Step::Work,
        RunState::Saving if attempt.ending.is_none() => Step::Conclude,
        RunState::Saving if attempt.final_save == FinalSave::Due => Step::Save,
        RunState::Saving
            if !attempt.has_kept_artifacts && !run.plan.request.artifacts.is_empty() =>
        {
            Step::KeepArtifacts
        }
        RunState::Saving => Step::Rest,
        RunState::Checking => match (attempt.helper, next_examination(run)) {
            (Some(_), step @ Step::Check(_)) if attempt.is_helper_clean => step,
            (Some(helper), _) => Step::DismissHelper(helper),
            (None, step) => step,
        },
    })
}

fn next_examination(run: &StoredRun) -> Step {
    let attempt = &run.attempt;
    if attempt.final_save == FinalSave::NeedsRescue {
        return Step::Rescue;
    } else if !attempt.is_inspected {
        return Step::Inspect;
    }
    let can_check = attempt.stop.is_none()
        && attempt.save_error.is_none()
        && attempt.inspection_error.is_none();
    let inspection = run.progress.current_inspection();
    match &attempt.check {
        _ if run.plan.request.check.is_none() || !can_check => last_step(run),
        None => Step::Check(Subject::Work),
        Some(check)
            if check.passed
                && attempt.check_with_base_tests.is_none()
                && inspection.is_some_and(|it| it.tests.differ_from_base) =>
        {
            Step::Check(Subject::WorkWithBaseTests)
        }
        Some(_) if run.progress.baseline.is_none() && !run.is_as_it_ended() => {
            Step::Check(Subject::Base)
        }
        Some(_) if run.retry() == Retry::Due => Step::Retry,
        Some(_) => last_step(run),
    }
}

/// The pull request comes before the end, so that whoever waits for the run finds it.
fn last_step(run: &StoredRun) -> Step {
    let attempt = &run.attempt;
    let is_due = attempt.series.wants_pull_request
        && attempt.pull_request.is_none()
        && attempt.reopening.is_none()
        && run.progress.head_commit().is_some();
    match judge(run).0 {
        RunOutcome::Succeeded | RunOutcome::NeedsReview if is_due => Step::Publish,
        _ => Step::End,
    }
}
