//! A run's egress ends at its deadline, also while the supervisor is down.

use std::{sync::Arc, time::Duration};

use paddock_protocol::{host_link::Spec, run::Supervision};
use tokio::time::sleep;

use super::{rules::Rules, session::Session};

/// A deadline is in wall-clock time, which one long sleep would not follow.
const INTERVAL: Duration = Duration::from_millis(500);

pub fn close_if_late(spec: &mut Spec) {
    if is_late(spec) {
        spec.close();
    }
}

fn is_late(spec: &Spec) -> bool {
    spec.run.as_ref().is_some_and(Supervision::is_past_deadline)
}

pub async fn enforce(session: Arc<Session>) {
    let mut changes = session.rules.subscribe();
    loop {
        session.rules.send_if_modified(|rules| {
            let is_due = is_late(&rules.spec);
            if is_due {
                let mut spec = rules.spec.clone();
                spec.close();
                *rules = Arc::new(Rules::new(spec, Default::default()));
            }
            is_due
        });
        let rules = changes.borrow_and_update().clone();
        let deadline = rules.spec.run.as_ref().and_then(|run| run.deadline);
        let is_closed = rules.spec.policy == Default::default();
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep(INTERVAL), if deadline.is_some() && !is_closed => {}
        }
    }
}
