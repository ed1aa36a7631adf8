//! What a host can enforce. A server is upgraded first, and so must know what each host would ignore.

use std::collections::BTreeSet;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Capability {
    /// HTTPS is intercepted unless the policy passes it through.
    Interception,
    /// Presets only download, model keys only run inference, and git tokens only fetch.
    LeastReach,
    /// A run and its forks spend from one ledger, which never shows less than the server has counted.
    SharedLedger,
    /// A session whose intent has a [`super::Desired::fault`] is held, and keeps its spec.
    FailClosed,
    /// A session is slowed past its [`super::EventQuota`].
    EventQuota,
    /// A read at a run's forge can pass without the run's token.
    AnonymousReads,
    /// A price table can have aliases, a fallback price and more rates, and gateways are metered.
    GatewayMetering,
    /// A policy can have the installation's blocks.
    Blocks,
    /// Any session is metered, and held to its [`crate::run::Spending`].
    Spending,
    /// A policy can ask a person, and can have rules on MCP tools.
    Approvals,
}

/// The first release declares none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Capabilities(BTreeSet<Capability>);

impl Capabilities {
    /// What this release's hosts have. Every policy relies on these defaults, even an empty one.
    pub fn current() -> Self {
        Self(BTreeSet::from([
            Capability::Interception,
            Capability::LeastReach,
            Capability::SharedLedger,
            Capability::FailClosed,
            Capability::EventQuota,
            Capability::AnonymousReads,
            Capability::GatewayMetering,
            Capability::Blocks,
            Capability::Spending,
            Capability::Approvals,
        ]))
    }

    pub fn has(&self, capability: Capability) -> bool {
        self.0.contains(&capability)
    }

    /// What the host lacks to take a new session.
    pub fn missing(&self) -> Vec<Capability> {
        Self::current().0.difference(&self.0).copied().collect()
    }
}

/// A newer host may declare more than this release knows.
impl<'de> Deserialize<'de> for Capabilities {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let declared = Vec::<Value>::deserialize(deserializer)?;
        Ok(Self(declared.iter().filter_map(|name| Capability::deserialize(name).ok()).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_capability_is_ignored() {
        let declared: Capabilities =
            serde_json::from_str(r#"["telepathy", "interception", {"level": 2}]"#).unwrap();
        assert_eq!(declared, Capabilities([Capability::Interception].into()));
        assert!(declared.missing().contains(&Capability::LeastReach));
        assert_eq!(Capabilities::current().missing(), []);
    }
}
