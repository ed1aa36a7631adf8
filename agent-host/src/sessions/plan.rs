//! What to do next with a session. Recovery after a crash takes the same steps as everyday work,
//! because the choice depends only on what can be seen now.
//!
//! ```text
//!                        Start(Template | Disk | Saved | Snapshot)
//!            +--------+ ------------------------------------------> +-------+
//! Wait,      | Absent |                                             | Ready |  Serve,
//! Snapshot,  +--------+ ---------------+                            +-------+  Snapshot
//! DropMemory     ^       a start fails |                                |
//!                |       or is cut off v                                | Save, PowerOff,
//!                |                 +-------+                            | or the VM ends
//!                +----- Clear ---- | Stale | <--------------------------+
//!                                  +-------+
//! ```
//!
//! `Destroy` leaves from any state, and ends the worker. Two invariants hold under any failures: a
//! VM starts only from `Absent`, and a session that has run never starts from its template again.

use paddock_protocol::host_link::Goal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmState {
    Absent,
    /// Files or a process from a start that never finished, or from a VM that has ended.
    Stale,
    Ready,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Situation {
    /// The user's goal, unless the host is holding the session paused or could not pause the
    /// session.
    pub goal: Goal,
    pub vm: VmState,
    /// The session has run, so its disk may hold work.
    pub has_run: bool,
    /// The session has a snapshot of its own, which overrides the disk.
    pub is_saved: bool,
    /// A start has failed, and nobody has asked again since.
    pub failed: bool,
    pub snapshot_due: bool,
    pub restore_due: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Start(Origin),
    /// Keep the VM connected until the VM ends, goes idle, or the intent changes.
    Serve,
    /// Take a snapshot that the user ordered.
    Snapshot,
    /// Save memory and disk, and let go of the VM.
    Save,
    /// Keep the saved disk, and drop the saved memory.
    DropMemory,
    PowerOff,
    /// Remove what belonged to one run of the VM.
    Clear,
    /// Wait for a new intent.
    Wait,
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
    use {Situation as When, VmState::*};
    match situation {
        When { goal: Goal::Deleted | Goal::Released, .. } => Step::Destroy,
        When { vm: Stale, .. } => Step::Clear,
        // Saving first means that a restore which fails can be undone, and that the snapshot which
        // is ordered with a restore has the very last state.
        When { vm: Ready, restore_due: true, .. } => Step::Save,
        When { snapshot_due: true, has_run: true, .. } => Step::Snapshot,

        When { vm: Ready, goal: Goal::Paused, .. } => Step::Save,
        When { vm: Ready, goal: Goal::Stopped, .. } => Step::PowerOff,
        When { vm: Ready, .. } => Step::Serve,

        When { restore_due: true, .. } => Step::Start(Origin::Snapshot),
        When { goal: Goal::Stopped, is_saved: true, .. } => Step::DropMemory,
        When { goal: Goal::Paused | Goal::Stopped, .. } | When { failed: true, .. } => Step::Wait,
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
    enum Event {
        Works,
        Fails,
        Crashes,
        Asks(Goal),
        OrdersSnapshot,
        OrdersRestore,
    }

    /// A model of the worker.
    fn play(step: Step, event: Event, mut now: Situation) -> Situation {
        let is_restore = step == Step::Start(Origin::Snapshot);
        match (event, step) {
            (Event::Asks(goal), _) => (now.goal, now.failed) = (goal, false),
            (Event::OrdersSnapshot, _) => now.snapshot_due = now.has_run,
            (Event::OrdersRestore, _) => (now.goal, now.restore_due) = (Goal::Running, true),
            (Event::Works, Step::Start(_)) => {
                now.vm = VmState::Ready;
                now.has_run = true;
                now.is_saved = false;
                now.failed = false;
                now.restore_due = false;
            }
            (_, Step::Start(_)) => {
                now.vm = VmState::Stale;
                now.is_saved |= is_restore && now.has_run;
                if matches!(event, Event::Fails) {
                    now.failed = !(is_restore && now.has_run);
                    now.restore_due = false;
                }
            }
            (Event::Works, Step::Save) => (now.vm, now.is_saved) = (VmState::Stale, true),
            (Event::Works, Step::DropMemory) => now.is_saved = false,
            (Event::Works, Step::Clear) => now.vm = VmState::Absent,
            (Event::Works | Event::Fails, Step::Snapshot) => now.snapshot_due = false,
            (Event::Fails, Step::Serve) | (_, Step::PowerOff) => now.vm = VmState::Stale,
            _ => {}
        }
        now
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_run_of_requests_and_bad_luck_loses_work_or_starts_a_second_vm(
            events in prop::collection::vec(select(vec![
                Event::Works, Event::Works, Event::Works, Event::Fails, Event::Crashes,
                Event::Asks(Goal::Running), Event::Asks(Goal::Paused), Event::Asks(Goal::Stopped),
                Event::OrdersSnapshot, Event::OrdersRestore,
            ]), 0..40),
        ) {
            let mut now = Situation {
                goal: Goal::Running, vm: VmState::Absent, has_run: false, is_saved: false,
                failed: false, snapshot_due: false, restore_due: false,
            };
            for event in events.into_iter().chain([Event::Works; 8]) {
                let step = next_step(now);
                prop_assert_ne!(step, Step::Destroy);
                prop_assert_eq!(next_step(Situation { goal: Goal::Deleted, ..now }), Step::Destroy);
                if let Step::Start(origin) = step {
                    prop_assert_eq!(now.vm, VmState::Absent);
                    prop_assert!(origin != Origin::Template || !now.has_run);
                    prop_assert!(!(now.snapshot_due && now.has_run));
                    prop_assert!(origin != Origin::Disk || !now.is_saved);
                }
                now = play(step, event, now);
            }
            let runs = now.goal == Goal::Running && !now.failed;
            prop_assert_eq!(next_step(now), if runs { Step::Serve } else { Step::Wait });
            prop_assert!(!now.snapshot_due && !now.restore_due);
        }
    }
}
