//! Hosts that are older than the server. Such a host keeps the sessions that it has, and gets no others.

use paddock_protocol::host_link::{Capabilities, Capability, Desired, Goal, Spec};

/// The one place where an intent is put in terms that its host can read. The first release refuses
/// a key of a policy or a price table that it does not know, and drops its link over that.
///
/// `spent_elsewhere` is what the session's run had spent when the first release moved it to this host.
pub fn adapt(mut intent: Desired, host: &Capabilities, spent_elsewhere: u64) -> Desired {
    if !host.has(Capability::Spending) {
        limit_without_meter(&mut intent.spec);
    }
    if let Some(run) = intent.spec.run.as_mut().filter(|_| !host.has(Capability::SharedLedger)) {
        // Such a host's ledger has only what one session has spent there.
        let out_of_reach = if intent.spec.fork_of.is_some() { u64::MAX } else { spent_elsewhere };
        run.budget = run.budget.map(|budget| budget.saturating_sub(out_of_reach));
    }
    if !host.has(Capability::FailClosed) {
        intent.provenance = None;
        if intent.fault.is_some() && !intent.goal.is_removal() {
            // The host would ignore the fault, and start a VM from a spec that only stands in.
            intent.goal = Goal::Paused;
            intent.orders.restore = None;
        }
    }
    if !host.has(Capability::Approvals) {
        intent.spec.policy = intent.spec.policy.without_asks();
        intent.spec.answers = None;
    }
    if !host.has(Capability::Blocks) {
        let policy = &mut intent.spec.policy;
        policy.deny.append(&mut policy.blocked);
    }
    if !host.has(Capability::EventQuota) {
        intent.spec.event_quota = None;
    }
    if !host.has(Capability::AnonymousReads) {
        intent.spec.policy = intent.spec.policy.without_anonymous_reads();
    }
    if !host.has(Capability::LeastReach) {
        intent.spec.policy = intent.spec.policy.as_of_first_release();
    }
    if let Some(run) = intent.spec.run.as_mut().filter(|_| !host.has(Capability::GatewayMetering)) {
        run.prices = run.prices.as_of_first_release();
    }
    intent
}

/// Such a host meters only runs. Any other session that has a limit loses its secrets for models instead.
fn limit_without_meter(spec: &mut Spec) {
    let limit = spec.spending_limit();
    match (std::mem::take(&mut spec.spending).prices, &mut spec.run) {
        (None, Some(run)) => run.budget = limit,
        (Some(prices), _) if limit.is_some() => spec
            .secrets
            .retain(|binding| !binding.to.iter().any(|rule| prices.meters(&rule.example().0))),
        _ => {}
    }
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
            adapt(intent, host, 0).goal
        };
        assert_eq!(goal_for(Goal::Running, &Capabilities::default()), Goal::Paused);
        assert_eq!(goal_for(Goal::Deleted, &Capabilities::default()), Goal::Deleted);
        assert_eq!(goal_for(Goal::Running, &Capabilities::current()), Goal::Running);
    }
}
