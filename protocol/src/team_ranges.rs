//! Private addresses that only some teams may reach. `server.toml` and `host.toml` have the same key for them.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Name;

/// Each team's ranges, by the team's name. No team ever gets the name of an earlier team.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TeamRanges(pub BTreeMap<Name, Vec<IpNet>>);

impl TeamRanges {
    pub fn of(&self, team: Option<&Name>) -> &[IpNet] {
        team.and_then(|team| self.0.get(team)).map_or(&[], Vec::as_slice)
    }

    pub fn all(&self) -> impl Iterator<Item = &IpNet> {
        self.0.values().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
