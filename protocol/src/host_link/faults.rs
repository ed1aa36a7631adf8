//! What stands in for a message that cannot be read, so that only its own session fails.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Desired, Goal, Image, Observed, Orders, Report, Revision, Spec, Unreadable};
use crate::{Name, Resources, SessionId, template};

impl Desired {
    /// An intent that allows nothing, for a session whose real one is not to be had.
    pub fn faulty(session: SessionId, revision: Revision, goal: Goal, fault: String) -> Self {
        Self {
            session,
            revision,
            goal,
            spec: Spec::unknown(),
            orders: Orders::default(),
            traceparent: None,
            secret_values: Default::default(),
            fault: Some(fault),
            provenance: None,
        }
    }
}

impl Spec {
    pub fn unknown() -> Self {
        Self {
            name: Name::literal("unknown"),
            image: Image::BuiltIn(Name::literal(template::BASE)),
            is_builder: false,
            size: Resources::SMALLEST,
            disk_rate: Default::default(),
            volumes: Vec::new(),
            policy: Default::default(),
            secrets: Vec::new(),
            idle_seconds: None,
            run: None,
            spending: Default::default(),
            fork_of: None,
            event_quota: None,
            team: None,
            answers: None,
        }
    }
}

impl Unreadable {
    /// `None` unless the message is an intent that names its session. `last` gives the session's
    /// last intent, which fills in the parts that cannot be read.
    pub fn as_intent(&self, last: impl FnOnce(SessionId) -> Option<Desired>) -> Option<Desired> {
        let session = self.part("/desired/session")?;
        let last = last(session);
        let revision = self.part("/desired/revision").or(last.as_ref().map(|it| it.revision));
        let orders = self.part("/desired/orders").or(last.map(|it| it.orders));
        let goal = self.part("/desired/goal").unwrap_or(Goal::Running);
        let fault = format!(
            "its host cannot read what the server asks of it ({}). An admin must upgrade the host",
            self.cause_without_secrets()?
        );
        Some(Desired {
            orders: orders.unwrap_or_default(),
            ..Desired::faulty(session, revision.unwrap_or_default(), goal, fault)
        })
    }

    /// A parser's complaint quotes the value that it refused, and users see this one.
    fn cause_without_secrets(&self) -> Option<String> {
        let mut intent: Value = self.part("/desired")?;
        intent.as_object_mut()?.insert("secret_values".to_owned(), json!({}));
        Some(match Desired::deserialize(&intent) {
            Ok(_) => "the values of its secrets".to_owned(),
            Err(error) => Self::new(Value::Null, &error).to_string(),
        })
    }

    /// `None` unless the message is a report that says where it belongs among its session's reports.
    pub fn as_report(&self, detail: String) -> Option<Report> {
        Some(Report {
            session: self.part("/report/session")?,
            revision: self.part("/report/revision")?,
            seq: self.part("/report/seq")?,
            state: Observed::Failed,
            // Nothing removes the session by itself while its disk may hold work.
            has_run: true,
            is_held: false,
            cutoff: None,
            outcomes: self.part("/report/outcomes").unwrap_or_default(),
            detail: Some(detail),
            disk_used: None,
            approvals: Default::default(),
            asleep_since: None,
        })
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::host_link::{ToHost, decode};

    const REVISION: Revision = Revision { epoch: 1, generation: 7 };

    fn with_value(pointer: &str, value: Value) -> Unreadable {
        let intent = Desired::faulty(SessionId::generate(), REVISION, Goal::Deleted, String::new());
        let mut message = json!(ToHost::Desired(Box::new(intent)));
        *message.pointer_mut(pointer).unwrap() = value;
        decode::<ToHost>(message.to_string().as_bytes()).unwrap_err()
    }

    #[test]
    fn an_intent_with_an_unknown_policy_key_allows_nothing_and_keeps_its_goal() {
        let policy = json!({"allow": ["a.test"], "telepathy": false});
        let intent = with_value("/desired/spec/policy", policy).as_intent(|_| None).unwrap();
        assert_eq!((intent.revision, intent.goal), (REVISION, Goal::Deleted));
        assert_eq!(intent.spec.policy, Default::default());
        assert!(intent.fault.unwrap().contains("telepathy"));
    }

    #[test]
    fn an_unknown_goal_removes_nothing() {
        let intent = with_value("/desired/goal", json!("hibernating")).as_intent(|_| None).unwrap();
        assert!(intent.fault.is_some() && !intent.goal.is_removal());
    }

    #[test]
    fn a_fault_never_quotes_a_secret() {
        let intent = with_value("/desired/secret_values", json!("hunter2")).as_intent(|_| None);
        assert!(!intent.unwrap().fault.unwrap().contains("hunter2"));
    }
}
