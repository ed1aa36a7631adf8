//! Narrowing a list of sessions or runs.

use crate::Name;

/// An item must match all that is given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ListFilter {
    pub team: Option<Name>,
    pub owner: Option<Name>,
    pub labels: Vec<(String, String)>,
    /// Any of these. For a run, an outcome counts as a state.
    pub states: Vec<String>,
    pub older_than_seconds: Option<u32>,
}

impl ListFilter {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The filter as the parameters of a query.
    pub fn to_query(&self) -> Vec<(&'static str, String)> {
        let single = [
            ("team", self.team.as_ref().map(Name::to_string)),
            ("owner", self.owner.as_ref().map(Name::to_string)),
            ("state", Some(self.states.join(",")).filter(|states| !states.is_empty())),
            ("older_than_seconds", self.older_than_seconds.map(|seconds| seconds.to_string())),
        ];
        let single = single.into_iter().filter_map(|(name, value)| Some((name, value?)));
        single
            .chain(self.labels.iter().map(|(key, value)| ("label", format!("{key}={value}"))))
            .collect()
    }
}
