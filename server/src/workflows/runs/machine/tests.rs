//! The machine and the judge, in a simulated world where any step can go badly or lose its event.

use std::collections::HashSet;

use paddock_protocol::{
    RunId, SessionId, SnapshotId, TeamId, UserId,
    api::{Diffstat, RunOutcome, StartRun},
};
use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::workflows::runs::{
    judge::{unsaved_work, warnings},
    progress::{Note, Progress},
    protected::Findings,
    run::Plan,
};

const ATTEMPTS: u32 = 3;

/// What happens next.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Turn {
    /// The next step goes well.
    Works,
    /// It gives the answer that is bad for the run, such as a failed check.
    GoesBadly,
    /// It cannot be done at all.
    Fails,
    /// The server dies in the middle of it.
    Crashes,
    /// The workspace changes, if anyone is in it.
    Edits(Work),
    SavesMeanwhile,
    Cancels,
    Continues,
    Reopens,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Nothing,
    Source,
    Tests,
    TwoBranches,
}

struct World {
    run: StoredRun,
    /// What the workspace holds, and how often that has changed.
    work: (Work, u32),
    live_helpers: HashSet<SessionId>,
    /// Those in which a check has begun.
    used_helpers: HashSet<SessionId>,
    /// What has really passed, by commit.
    passed: Vec<(Option<String>, Subject)>,
    has_agent_ended_well: bool,
    has_saved_work: bool,
}

impl World {
    fn new(has_check: bool) -> Self {
        let request = StartRun {
            install: has_check.then(|| "install".to_owned()),
            check: has_check.then(|| "test".to_owned()),
            artifacts: vec!["*.png".to_owned()],
            ..StartRun::default()
        };
        let run = StoredRun {
            id: RunId::generate(),
            team: TeamId::generate(),
            owner: UserId::generate(),
            name: "night".to_owned(),
            state: RunState::Installing,
            plan: Box::new(Plan { request, ..Plan::default() }),
            progress: Box::<Progress>::default(),
            attempt: Box::new(Attempt {
                number: 1,
                limits: RunLimits { attempts: Some(ATTEMPTS), ..RunLimits::default() },
                series: Series { wants_pull_request: true, ..Series::default() },
                ..Attempt::default()
            }),
            session: None,
            job_offset: 0,
            hold: None,
            key: None,
            fence: None,
        };
        Self {
            run,
            work: (Work::Nothing, 0),
            live_helpers: HashSet::new(),
            used_helpers: HashSet::new(),
            passed: Vec::new(),
            has_agent_ended_well: false,
            has_saved_work: false,
        }
    }

    fn commit(&self) -> Option<String> {
        (self.work.0 != Work::Nothing).then(|| format!("{:?}", self.work))
    }

    fn save(&mut self, turn: Turn) -> Result<Save, String> {
        let mut notes = Vec::from_iter(
            (self.work.0 == Work::TwoBranches).then(|| Note::Candidate("other".to_owned())),
        );
        match turn {
            Turn::Fails => return Err("no".to_owned()),
            Turn::GoesBadly => notes.push(Note::Unsaved("large".to_owned())),
            _ => {}
        }
        Ok(Save { object: self.commit(), commit: self.commit(), notes, ..Save::default() })
    }

    fn start_helper(&mut self) -> SessionId {
        let helper = self.run.attempt.helper.unwrap_or_else(SessionId::generate);
        assert!(!self.used_helpers.contains(&helper), "a helper serves one check");
        self.live_helpers.insert(helper);
        assert_eq!(self.live_helpers.len(), 1);
        self.run.apply(Event::HelperStarted(helper));
        helper
    }

    fn perform(&mut self, step: Step, turn: Turn) -> Event {
        let failed = (RunOutcome::Failed, "no".to_owned());
        let head = self.run.progress.head_commit().cloned();
        match step {
            Step::Install | Step::Clone | Step::SetUp | Step::AwaitSnapshot(_)
                if turn == Turn::Fails =>
            {
                Event::Aborted { verdict: failed, save_error: None }
            }
            Step::Install => Event::Installed,
            Step::Clone => Event::Cloned,
            Step::InstallDependencies => Event::DependenciesInstalled,
            Step::ReadBase => Event::BaseRead("base".to_owned()),
            Step::SetUp => Event::SetUp(Setup::default()),
            Step::OrderSnapshot => Event::SnapshotOrdered(SnapshotId::generate()),
            Step::AwaitSnapshot(_) => Event::SnapshotTaken,
            Step::Work if turn == Turn::GoesBadly => Event::AgentQuit(Quit {
                why: "no".to_owned(),
                at: DateTime::UNIX_EPOCH,
                had_answer: true,
                is_doubtful: false,
            }),
            Step::AwaitProvider if turn == Turn::Works => Event::WaitEnded,
            Step::Work | Step::AwaitProvider => Event::AgentExited(Err(failed)),
            Step::CatchUp => Event::CaughtUp { notice: None },
            Step::Conclude => {
                self.has_agent_ended_well = turn == Turn::Works;
                let ending = if self.has_agent_ended_well {
                    (RunOutcome::Succeeded, "done".to_owned())
                } else {
                    failed
                };
                Event::Concluded { ending, last_words: None }
            }
            Step::Save => Event::Saved { save: self.save(turn), wake: 0, can_be_rescued: true },
            Step::Rest => Event::Rested,
            Step::Rescue => {
                self.start_helper();
                Event::Rescued(self.save(turn))
            }
            Step::Inspect if head.is_none() => Event::Inspected(Ok(Box::default())),
            Step::Inspect => {
                self.start_helper();
                let differ_from_base = head.as_ref().is_some_and(|it| it.contains("Tests"));
                let tests = Findings { differ_from_base, ..Findings::default() };
                let diffstat = Diffstat { files: 1, ..Diffstat::default() };
                let inspection =
                    Inspection { commit: head, tests, diffstat, ..Inspection::default() };
                Event::Inspected(if turn == Turn::Fails {
                    Err("no".to_owned())
                } else {
                    Ok(Box::new(inspection))
                })
            }
            Step::Check(subject) => {
                let helper = self.start_helper();
                self.used_helpers.insert(helper);
                let exit_code = (turn != Turn::Fails).then_some(u8::from(turn != Turn::Works));
                let passed = exit_code == Some(0);
                self.passed.extend(passed.then_some((head, subject)));
                let check =
                    Check { command: String::new(), passed, exit_code, output: String::new() };
                Event::Checked { subject, check, setup_failure: None }
            }
            Step::DismissHelper(helper) => {
                self.live_helpers.remove(&helper);
                Event::HelperDismissed
            }
            Step::KeepArtifacts => Event::ArtifactsKept {
                artifacts: Artifacts {
                    files: vec![("a.png".to_owned(), 1)],
                    ..Artifacts::default()
                },
                is_from_check: false,
            },
            Step::Retry if turn != Turn::Works => Event::OutOfTime,
            Step::Retry => Event::Retried { at: Utc::now(), cost_usd: 0.0 },
            Step::Publish => {
                let attempt = &self.run.attempt;
                assert!(
                    self.has_agent_ended_well
                        && attempt.stop.is_none()
                        && self.live_helpers.is_empty()
                );
                assert_eq!(attempt.pull_request, None, "an attempt is published once");
                Event::Published(PullRequestResult::Opened)
            }
            Step::End => Event::Judged,
        }
    }

    fn take(&mut self, turn: Turn) {
        let state = self.run.state;
        let can_go_on = state == RunState::Ended && self.run.progress.base_commit.is_some();
        match (turn, next_step(&self.run)) {
            (Turn::Edits(work), _) if state == RunState::Running => {
                self.work = (work, self.work.1 + 1)
            }
            (Turn::Edits(work), _) if can_go_on => {
                self.work = (work, self.work.1 + 1);
                self.run.apply(Event::Reopened { leaves_awake: false });
            }
            (Turn::SavesMeanwhile, Some(Step::Work)) => {
                let save = self.save(turn);
                self.run.apply(Event::SavedMeanwhile(save));
            }
            (Turn::Cancels, _) => {
                self.run.apply(Event::StopRequested((RunOutcome::Cancelled, String::new())))
            }
            (Turn::Continues, _) if can_go_on => {
                self.has_agent_ended_well = false;
                self.run.apply(Event::Continued(Continuation::default()));
            }
            (Turn::Reopens, _) if can_go_on => {
                self.run.apply(Event::Reopened { leaves_awake: false })
            }
            (Turn::Works, None) if state == RunState::Queued => {
                self.run.apply(Event::Admitted {
                    session: SessionId::generate(),
                    at: Utc::now(),
                    deadline: None,
                });
            }
            (Turn::Crashes, Some(step)) => drop(self.perform(step, Turn::Works)),
            (Turn::Works | Turn::GoesBadly | Turn::Fails, Some(step)) => {
                let event = self.perform(step, turn);
                self.run.apply(event);
            }
            _ => {}
        }
        // All that a server knows is what it has stored.
        self.run.progress = serde_json::from_value(serde_json::json!(self.run.progress)).unwrap();
        self.run.attempt = serde_json::from_value(serde_json::json!(self.run.attempt)).unwrap();
        self.check_invariants();
    }

    fn check_invariants(&mut self) {
        let progress = &self.run.progress;
        let has_work = [&progress.save, &progress.earlier_save]
            .into_iter()
            .flatten()
            .any(|it| it.object.is_some());
        assert!(has_work || !self.has_saved_work, "saved work was replaced by nothing");
        self.has_saved_work = has_work;
        assert!(self.run.attempt.series.retries < ATTEMPTS);

        assert_eq!(self.run.state == RunState::Ended, self.run.attempt.verdict.is_some());
        let Some((outcome, _)) = &self.run.attempt.verdict else { return };
        assert!(self.live_helpers.is_empty());
        if *outcome == RunOutcome::Succeeded {
            assert!(self.has_agent_ended_well && unsaved_work(&self.run).is_none());
            assert!(
                progress.head_commit() == self.commit().as_ref()
                    && self.work.0 != Work::TwoBranches
            );
            if self.run.plan.request.check.is_some() {
                assert!(self.passed.contains(&(self.commit(), Subject::Work)));
                assert!(
                    self.work.0 != Work::Tests
                        || self.passed.contains(&(self.commit(), Subject::WorkWithBaseTests))
                );
            }
        }
    }

    /// Takes the steps that are left, each as `turn_for` says.
    fn finish(&mut self, turn_for: impl Fn(Option<Step>) -> Turn) -> RunOutcome {
        for _ in 0..60 {
            self.take(turn_for(next_step(&self.run)));
        }
        self.run.attempt.verdict.clone().expect("a run that is left alone ends").0
    }
}

fn turns(pool: &'static [Turn]) -> impl Strategy<Value = Vec<Turn>> {
    prop::collection::vec(prop_oneof![2 => Just(Turn::Works), 1 => select(pool)], 0..120)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_order_of_events_gives_a_false_success_or_loses_saved_work(
        has_check: bool,
        turns in turns(&[
            Turn::GoesBadly, Turn::Fails, Turn::Crashes, Turn::Crashes, Turn::SavesMeanwhile, Turn::Cancels, Turn::Continues,
            Turn::Reopens, Turn::Edits(Work::Nothing), Turn::Edits(Work::Source), Turn::Edits(Work::Tests),
            Turn::Edits(Work::TwoBranches),
        ]),
    ) {
        let mut world = World::new(has_check);
        turns.into_iter().for_each(|turn| world.take(turn));
        world.finish(|_| Turn::Works);
    }

    #[test]
    fn no_number_of_crashes_keeps_good_work_from_succeeding(
        turns in turns(&[Turn::Crashes, Turn::SavesMeanwhile, Turn::Continues, Turn::Reopens, Turn::Edits(Work::Source), Turn::Edits(Work::Tests)]),
    ) {
        let mut world = World::new(true);
        turns.into_iter().for_each(|turn| world.take(turn));
        prop_assert_eq!(world.finish(|_| Turn::Works), RunOutcome::Succeeded);
        prop_assert!(world.run.progress.baseline.is_some());
    }
}

#[test]
fn each_kind_of_trouble_has_its_outcome_and_its_warnings() {
    use RunOutcome::{Failed, NeedsReview, Succeeded};
    let [work, base_tests, base] =
        [Subject::Work, Subject::WorkWithBaseTests, Subject::Base].map(Step::Check);
    for (edit, bad_steps, outcome, codes) in [
        (Work::Source, &[base][..], Succeeded, ""),
        (Work::Nothing, &[], Succeeded, "no_change"),
        (Work::Source, &[work], Failed, ""),
        (Work::Source, &[work, base], Failed, "baseline_failed"),
        (Work::Tests, &[base_tests], NeedsReview, ""),
        (Work::TwoBranches, &[work], NeedsReview, ""),
        (Work::Source, &[Step::Save], Succeeded, ""),
        (Work::Source, &[Step::Save, Step::Rescue], NeedsReview, "unsaved_work"),
        (Work::Source, &[Step::Conclude], Failed, ""),
    ] {
        let mut world = World::new(true);
        world.work.0 = edit;
        let is_bad = |step: Option<Step>| step.is_some_and(|step| bad_steps.contains(&step));
        let found = world.finish(|step| if is_bad(step) { Turn::GoesBadly } else { Turn::Works });
        let warned =
            Vec::from_iter(warnings(&world.run, 0, false).into_iter().map(|it| it.code)).join(" ");
        assert_eq!((found, warned.as_str()), (outcome, codes), "{edit:?} {bad_steps:?}");
    }
}
