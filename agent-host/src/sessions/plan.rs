//! What to do next with a session. Recovery after a crash takes the same steps as everyday work,
//! because the choice depends only on what can be seen now.

use paddock_protocol::host_link::Goal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    Absent,
    /// Files or a process from a start that never finished, or from a VM that has ended.
    Remains,
    Ready,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Situation {
    /// The user's, unless the host is holding the session paused or could not pause it.
    pub goal: Goal,
    pub machine: Machine,
    /// The session has run, so its disk may hold work.
    pub has_run: bool,
    /// Its state is in a snapshot of its own, which is then the truth instead of its disk.
    pub is_saved: bool,
    /// Starting it has failed, and nobody has asked again since.
    pub failed: bool,
    pub snapshot_due: bool,
    pub restore_due: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Start(Origin),
    /// Keep the VM connected until it ends, goes idle, or the intent changes.
    Serve,
    /// Take a snapshot that the user ordered.
    Snapshot,
    /// Save memory and disk, and let go of the VM.
    Save,
    /// Keep the saved disk, and drop the saved memory.
    Unsave,
    PowerOff,
    /// Remove what belonged to one run of the VM.
    Clear,
    /// Wait for a new intent.
    Rest,
    /// Remove everything.
    Destroy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Template,
    Disk,
    Saved,
    /// The snapshot that the user ordered restored.
    Snapshot,
}

pub fn next_step(situation: Situation) -> Step {
    use {Machine::*, Situation as When};
    match situation {
        When { goal: Goal::Deleted | Goal::Released, .. } => Step::Destroy,
        When { machine: Remains, .. } => Step::Clear,
        // Saving first means that a restore which fails can be undone, and that the snapshot which
        // is ordered with a restore has the very last state.
        When { machine: Ready, restore_due: true, .. } => Step::Save,
        When { snapshot_due: true, has_run: true, .. } => Step::Snapshot,

        When { machine: Ready, goal: Goal::Paused, .. } => Step::Save,
        When { machine: Ready, goal: Goal::Stopped, .. } => Step::PowerOff,
        When { machine: Ready, .. } => Step::Serve,

        When { restore_due: true, .. } => Step::Start(Origin::Snapshot),
        When { goal: Goal::Stopped, is_saved: true, .. } => Step::Unsave,
        When { goal: Goal::Paused | Goal::Stopped, .. } | When { failed: true, .. } => Step::Rest,
        When { is_saved: true, .. } => Step::Start(Origin::Saved),
        When { has_run: true, .. } => Step::Start(Origin::Disk),
        When { has_run: false, .. } => Step::Start(Origin::Template),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    #[derive(Clone, Copy, Debug)]
    enum Turn {
        Works,
        Fails,
        Crashes,
        Asks(Goal),
        OrdersSnapshot,
        OrdersRestore,
    }

    /// A model of the worker.
    fn play(step: Step, turn: Turn, mut now: Situation) -> Situation {
        let is_restore = step == Step::Start(Origin::Snapshot);
        match (turn, step) {
            (Turn::Asks(goal), _) => (now.goal, now.failed) = (goal, false),
            (Turn::OrdersSnapshot, _) => now.snapshot_due = now.has_run,
            (Turn::OrdersRestore, _) => (now.goal, now.restore_due) = (Goal::Running, true),
            (Turn::Works, Step::Start(_)) => {
                now.machine = Machine::Ready;
                now.has_run = true;
                now.is_saved = false;
                now.failed = false;
                now.restore_due = false;
            }
            (_, Step::Start(_)) => {
                now.machine = Machine::Remains;
                now.is_saved |= is_restore && now.has_run;
                if matches!(turn, Turn::Fails) {
                    now.failed = !(is_restore && now.has_run);
                    now.restore_due = false;
                }
            }
            (Turn::Works, Step::Save) => (now.machine, now.is_saved) = (Machine::Remains, true),
            (Turn::Works, Step::Unsave) => now.is_saved = false,
            (Turn::Works, Step::Clear) => now.machine = Machine::Absent,
            (Turn::Works | Turn::Fails, Step::Snapshot) => now.snapshot_due = false,
            (Turn::Fails, Step::Serve) | (_, Step::PowerOff) => now.machine = Machine::Remains,
            _ => {}
        }
        now
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_run_of_requests_and_bad_luck_loses_work_or_starts_a_second_vm(
            turns in prop::collection::vec(select(vec![
                Turn::Works, Turn::Works, Turn::Works, Turn::Fails, Turn::Crashes,
                Turn::Asks(Goal::Running), Turn::Asks(Goal::Paused), Turn::Asks(Goal::Stopped),
                Turn::OrdersSnapshot, Turn::OrdersRestore,
            ]), 0..40),
        ) {
            let mut now = Situation {
                goal: Goal::Running, machine: Machine::Absent, has_run: false, is_saved: false,
                failed: false, snapshot_due: false, restore_due: false,
            };
            for turn in turns.into_iter().chain([Turn::Works; 8]) {
                let step = next_step(now);
                prop_assert_ne!(step, Step::Destroy);
                prop_assert_eq!(next_step(Situation { goal: Goal::Deleted, ..now }), Step::Destroy);
                if let Step::Start(origin) = step {
                    prop_assert_eq!(now.machine, Machine::Absent);
                    prop_assert!(origin != Origin::Template || !now.has_run);
                    prop_assert!(!(now.snapshot_due && now.has_run));
                    prop_assert!(origin != Origin::Disk || !now.is_saved);
                }
                now = play(step, turn, now);
            }
            let runs = now.goal == Goal::Running && !now.failed;
            prop_assert_eq!(next_step(now), if runs { Step::Serve } else { Step::Rest });
            prop_assert!(!now.snapshot_due && !now.restore_due);
        }
    }
}
