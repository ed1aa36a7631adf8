//! Hosts that are older than the server. Such a host keeps the sessions that it has, and gets no others.

use paddock_protocol::host_link::{Capabilities, Capability, Desired, Goal};

/// The one place where an intent is put in terms that its host can read. The first release refuses
/// a key of a policy or a price table that it does not know, and drops its link over that.
pub fn adapt(mut intent: Desired, host: &Capabilities) -> Desired {
    if !host.has(Capability::FailClosed) && intent.fault.is_some() && !intent.goal.removes_it() {
        // The host would ignore the fault, and start a VM from a spec that only stands in.
        intent.goal = Goal::Paused;
        intent.orders.restore = None;
    }
    intent
}

#[cfg(test)]
mod tests {
    use paddock_protocol::{SessionId, host_link::Revision};

    use super::*;

    #[test]
    fn a_host_that_knows_no_faults_is_told_to_pause_but_still_deletes() {
        let goal_for = |goal, host: &Capabilities| {
            let intent =
                Desired::faulty(SessionId::generate(), Revision::default(), goal, String::new());
            adapt(intent, host).goal
        };
        assert_eq!(goal_for(Goal::Running, &Capabilities::default()), Goal::Paused);
        assert_eq!(goal_for(Goal::Deleted, &Capabilities::default()), Goal::Deleted);
        assert_eq!(goal_for(Goal::Running, &Capabilities::current()), Goal::Running);
    }
}
