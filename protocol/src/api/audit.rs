//! Questions to the audit trail, and its summed-up answers.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    Name,
    event::Source,
    policy::{Rule, Verdict},
};

/// An event must match all that is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct EventFilter {
    /// A name, `name.team`, or an id. Defaults to all events that the caller may see.
    pub session: Option<String>,
    /// Leave out what a fork's parents did before it.
    pub own: Option<bool>,
    #[param(value_type = Option<String>)]
    pub team: Option<Name>,
    /// Kinds of event, separated by commas.
    pub kind: Option<String>,
    #[param(inline)]
    pub source: Option<Source>,
    pub since: Option<DateTime<Utc>>,
    pub until: Option<DateTime<Utc>>,
    /// Only what concerns a destination that this rule covers.
    #[param(value_type = Option<String>)]
    pub to: Option<Rule>,
    /// Only files and requests at or under this path. `*` stands for anything.
    pub path: Option<String>,
    #[param(inline)]
    pub verdict: Option<Verdict>,
    /// Text to find anywhere in an event, in any case.
    pub text: Option<String>,
    /// For lists: order by arrival instead of by time, wait up to 25 seconds for something new, and
    /// always give a `next_cursor`.
    pub follow: Option<bool>,
    /// For lists: from the last page's `next_cursor`.
    pub cursor: Option<String>,
    /// For each list, from 1 to 1000. Defaults to 100.
    pub limit: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    /// The guest's claim. Files that run later come first.
    pub files: Vec<ChangedFile>,
    /// The most frequent first.
    pub destinations: Vec<Visited>,
    pub secrets: Vec<SecretUse>,
    pub gaps: Vec<GapCount>,
    /// A list was longer than `limit`.
    pub truncated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ChangedFile {
    pub path: String,
    pub ops: Vec<String>,
    pub count: i64,
    /// The sort of file, if something will run the file later.
    pub runs_later: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Visited {
    pub destination: String,
    pub port: u16,
    pub verdict: Verdict,
    pub connections: i64,
    pub bytes_sent: i64,
    pub bytes_received: i64,
    /// A run's check did this, and not the run's own session.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_check: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SecretUse {
    pub name: String,
    pub destination: String,
    pub requests: i64,
    /// A run's check did this, and not the run's own session.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_check: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct GapCount {
    pub reason: String,
    pub count: i64,
    /// How many events were lost, as far as is known.
    pub lost: Option<i64>,
}
