//! What a policy answers.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{rule::Rule, widening::Widening};

#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub enum Decision {
    /// With the rule that allows the traffic, if one rule does.
    Allow(Option<String>),
    /// The traffic goes through, because the policy only observes.
    Observe(Denial),
    /// The traffic waits for a person's answer. Holds the rule that asks.
    Ask(String),
    Deny(Denial),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Denial {
    /// A `deny` rule names the destination.
    Rule(Rule),
    /// An admin has blocked the destination for the whole installation.
    Blocked(Rule),
    /// Nothing allows the destination, and this rule would.
    Unlisted(Option<Rule>),
    /// The destination is allowed, but not for this use.
    Limited { reason: String, widening: Option<Widening> },
    /// The team's ceiling decided, so nothing that is done to the session can help.
    Ceiling(Box<Denial>),
}

/// A decision that lets something through.
#[derive(Clone, Debug, PartialEq)]
pub struct Permit {
    pub verdict: Verdict,
    pub rule: Option<String>,
    /// What would have stopped the traffic, if the policy did more than observe.
    pub observed: Option<Denial>,
}

/// A decision, as the audit trail has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allowed,
    Denied,
    /// The traffic went through, because the policy only observes.
    WouldDeny,
    /// The traffic needed a person's approval, and has not gone through.
    Asked,
}

impl Decision {
    /// The one place that says which decisions let something through. Whoever can ask a person does so first.
    pub fn enforce(self) -> Result<Permit, Denial> {
        match self {
            Self::Allow(rule) => Ok(Permit { verdict: Verdict::Allowed, rule, observed: None }),
            Self::Observe(denial) => {
                Ok(Permit { verdict: Verdict::WouldDeny, rule: None, observed: Some(denial) })
            }
            Self::Ask(rule) => {
                Err(Denial::limited(format!("the rule {rule} needs a person's approval"), None))
            }
            Self::Deny(denial) => Err(denial),
        }
    }

    /// Whether traffic that is under way must end. `was_asked` says that it waits for an approval, or has one.
    pub fn refuses(&self, was_asked: bool) -> bool {
        match self {
            Self::Deny(_) => true,
            Self::Ask(_) => !was_asked,
            Self::Allow(_) | Self::Observe(_) => false,
        }
    }

    /// The decision on something that needs both decisions. Of two that are alike, the first stands.
    pub fn stricter(self, other: Self) -> Self {
        let strictness = |decision: &Self| match decision {
            Self::Allow(_) => 0,
            Self::Observe(_) => 1,
            Self::Ask(_) => 2,
            Self::Deny(_) => 3,
        };
        if strictness(&other) > strictness(&self) { other } else { self }
    }

    /// The verdict and the deciding rule, for the audit trail.
    pub fn summary(self) -> (Verdict, Option<String>) {
        if let Self::Ask(rule) = self {
            return (Verdict::Asked, Some(rule));
        }
        match self.enforce() {
            Ok(Permit { verdict, rule, .. }) => (verdict, rule),
            Err(denial) => (Verdict::Denied, denial.rule().map(Rule::to_string)),
        }
    }
}

impl Verdict {
    pub fn went_through(self) -> bool {
        match self {
            Self::Allowed | Self::WouldDeny => true,
            Self::Denied | Self::Asked => false,
        }
    }
}

impl Denial {
    pub(super) fn limited(reason: impl Into<String>, widening: Option<Widening>) -> Self {
        Self::Limited { reason: reason.into(), widening }
    }

    pub fn rule(&self) -> Option<&Rule> {
        match self {
            Self::Rule(rule) | Self::Blocked(rule) => Some(rule),
            Self::Ceiling(denial) => denial.rule(),
            Self::Unlisted(_) | Self::Limited { .. } => None,
        }
    }

    /// `None` where the rule, or the lack of one, says it all.
    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Rule(_) | Self::Unlisted(_) => None,
            Self::Blocked(_) | Self::Limited { .. } | Self::Ceiling(_) => Some(self.to_string()),
        }
    }

    pub fn widening(&self) -> Option<Widening> {
        match self {
            Self::Unlisted(rule) => rule.clone().map(Widening::Allow),
            Self::Limited { widening, .. } => widening.clone(),
            Self::Rule(_) | Self::Blocked(_) | Self::Ceiling(_) => None,
        }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(rule) => write!(f, "the rule deny = {rule} forbids it"),
            Self::Blocked(rule) => {
                write!(f, "an admin has blocked {rule} for the whole installation")
            }
            Self::Unlisted(_) => f.write_str("no rule allows it"),
            Self::Limited { reason, .. } => f.write_str(reason),
            Self::Ceiling(denial) => {
                write!(
                    f,
                    "in the team's ceiling policy, which only a team owner can change, {denial}"
                )
            }
        }
    }
}
