//! Two operations on one session at the same time. Whatever each answered must be true afterwards.

use paddock_tests::{Fleet, Outcome, SECOND_SERVER, eventually, quote};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use serde_json::Value;

use super::{PATIENCE_SECONDS, SIZE};

/// An error with any of these phrases says that the request stands, or may have been carried out.
const OPEN_ENDED: [&str; 5] = [
    "It will do this when it is back",
    "may have been carried out",
    "may or may not have been made",
    "may have been done",
    "cannot read the answer",
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    Pause,
    Resume,
    Stop,
    Resize,
    Restore,
    Fork,
    Snapshot,
    Remove,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Done,
    NotDone,
    Unknown,
}

#[derive(Debug)]
struct Answer {
    operation: Operation,
    outcome: Outcome,
}

/// The race's session has the file `v`, which holds `new`, and holds `old` in the snapshot `old`.
#[derive(Debug)]
pub struct Race {
    session: String,
    answers: Vec<Answer>,
}

impl Race {
    /// Call this while no part of the fleet is failing.
    pub fn prepare(fleet: &Fleet, random: &mut StdRng, session: String) -> Self {
        let rest =
            ["true", "true", "paddock pause $s", "paddock stop $s"][random.random_range(0..4)];
        fleet
            .run(&format!(
                "s={session}; paddock create $s {SIZE}; ssh $s@gateway 'echo old >v'
                 paddock snapshot create $s old; ssh $s@gateway 'echo new >v; sync v'; {rest}"
            ))
            .ok();
        Self { session, answers: Vec::new() }
    }

    pub fn run(&mut self, fleet: &Fleet, random: &mut StdRng) {
        use Operation::*;
        let all = [Pause, Resume, Stop, Resize, Restore, Fork, Snapshot, Remove];
        let pair: Vec<Operation> = all.sample(random, 2).copied().collect();
        let delays = [0, random.random_range(0..120)];
        std::thread::scope(|scope| {
            let start = |(operation, delay)| {
                let server = if random.random() { SECOND_SERVER } else { "" };
                let script = quote(&format!("{server} {}", self.command(operation)));
                let script =
                    format!("sleep {delay}e-3; timeout {PATIENCE_SECONDS} bash -c {script}");
                scope.spawn(move || Answer { operation, outcome: fleet.run(&script) })
            };
            let threads: Vec<_> = pair.into_iter().zip(delays).map(start).collect();
            self.answers = threads
                .into_iter()
                .map(|thread| thread.join().expect("the command could be started"))
                .collect();
        });
    }

    fn command(&self, operation: Operation) -> String {
        let session = &self.session;
        match operation {
            Operation::Pause => format!("paddock pause {session}"),
            Operation::Resume => format!("paddock resume {session}"),
            Operation::Stop => format!("paddock stop {session}"),
            Operation::Resize => format!("paddock start {session} --cpus 2"),
            Operation::Restore => format!("paddock restore {session} old"),
            Operation::Fork => format!("paddock fork {session} {session}-fork"),
            Operation::Snapshot => format!("paddock snapshot create {session} raced"),
            Operation::Remove => format!("paddock rm {session}"),
        }
    }

    fn verdict(&self, operation: Operation) -> Verdict {
        let answer = self.answers.iter().find(|answer| answer.operation == operation);
        answer.map_or(Verdict::NotDone, Answer::verdict)
    }

    #[track_caller]
    fn expect(&self, operation: Operation, has_happened: bool) {
        let contradiction = if has_happened { Verdict::NotDone } else { Verdict::Done };
        assert_ne!(self.verdict(operation), contradiction, "{operation:?} in {self:#?}");
    }

    /// Call this once the fleet is whole again. Returns how many answers were definite.
    pub fn check(self, fleet: &Fleet) -> usize {
        let name = &self.session;
        let fork = format!("{name}-fork");
        let session = wait_until_settled(fleet, name);
        let is_deleted = session["state"] == "deleted";
        self.expect(Operation::Remove, is_deleted);
        self.expect(Operation::Resize, session["cpus"] == 2);
        let snapshot = fleet.run(&format!("paddock snapshot show {name}:raced"));
        self.expect(Operation::Snapshot, snapshot.status == 0);

        let fork_state = wait_until_settled(fleet, &fork)["state"].clone();
        self.expect(Operation::Fork, !fork_state.is_null() && fork_state != "deleted");
        if self.verdict(Operation::Fork) == Verdict::Done {
            let content = content(fleet, &fork);
            let may_be_old = self.verdict(Operation::Restore) != Verdict::NotDone;
            assert!(content == "new" || (content == "old" && may_be_old), "{content}: {self:#?}");
        }
        if !is_deleted {
            self.check_state(&session);
            self.check_restore(fleet);
        }
        fleet.wait_until(&format!("paddock rm {name}"));
        if !fork_state.is_null() {
            fleet.wait_until(&format!("paddock rm {fork}"));
        }
        self.answers.iter().filter(|answer| answer.verdict() != Verdict::Unknown).count()
    }

    /// A pause or a stop lasts, unless the other operation asks for a state too.
    fn check_state(&self, session: &Value) {
        use Operation::{Fork, Pause, Snapshot, Stop};
        if self.answers.iter().any(|answer| matches!(answer.operation, Fork | Snapshot)) {
            for (operation, state) in [(Pause, "paused"), (Stop, "stopped")] {
                let is_true = self.verdict(operation) != Verdict::Done || session["state"] == state;
                assert!(is_true, "{session:#} after {self:#?}");
            }
        }
    }

    fn check_restore(&self, fleet: &Fleet) {
        let name = &self.session;
        let is_restored = content(fleet, name) == "old";
        self.expect(Operation::Restore, is_restored);
        if is_restored {
            fleet.wait_until(&format!(
                "paddock start {name}; paddock restore {name} before-restore-1 --disk-only"
            ));
        }
        assert_eq!(content(fleet, name), "new", "{self:#?}");
    }
}

impl Answer {
    fn verdict(&self) -> Verdict {
        let says = |words: &str| self.outcome.stderr.contains(words);
        match self.outcome.status {
            0 => Verdict::Done,
            1 if self.operation == Operation::Resize && says("size has changed") => Verdict::Done,
            1 if self.operation == Operation::Restore && says("has been done") => Verdict::Done,
            1 if !OPEN_ENDED.into_iter().any(says) => Verdict::NotDone,
            _ => Verdict::Unknown,
        }
    }
}

/// The session once its state has stopped changing, or null if the session never existed.
fn wait_until_settled(fleet: &Fleet, name: &str) -> Value {
    let look = || {
        let (status, session) =
            fleet.api("$PADDOCK_TOKEN", "GET", &format!("/v1/sessions/{name}"), "");
        if status == 404 { Value::Null } else { session }
    };
    let states = ["running", "paused", "stopped", "failed", "deleted"];
    eventually(look, |it| it.is_null() || states.iter().any(|state| it["state"] == *state))
}

fn content(fleet: &Fleet, name: &str) -> String {
    fleet.wait_until(&format!("paddock start {name} >&2; ssh {name}@gateway cat v"))
}
