//! Questions to the audit trail, and its summed-up answers.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    Name, SessionId,
    event::Source,
    policy::{Rule, Verdict},
    secret::SecretValue,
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
    /// Only what used the secret of this name.
    #[param(value_type = Option<String>)]
    pub secret: Option<Name>,
    /// Only what this person, or this part of Paddock, did through the server.
    pub actor: Option<String>,
    /// Only the events of this person's sessions.
    #[param(value_type = Option<String>)]
    pub owner: Option<Name>,
    /// Only what was done with this API key or SSH key.
    pub key_id: Option<uuid::Uuid>,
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
    /// The sessions that have matching events, the latest first. Empty when the filter names a session.
    #[serde(default)]
    pub sessions: Vec<SessionActivity>,
    /// The guest's claim. Files that run later come first.
    pub files: Vec<ChangedFile>,
    /// The most frequent first.
    pub destinations: Vec<Visited>,
    /// All that left, to whatever destination.
    #[serde(default)]
    pub bytes_sent: i64,
    /// How many connections have not ended. Their bytes are in no count yet.
    #[serde(default)]
    pub open_connections: i64,
    /// The guest's claim of which credential files were read.
    #[serde(default)]
    pub reads: Vec<FileRead>,
    #[serde(default)]
    pub pushes: Vec<Push>,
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

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SessionActivity {
    pub session: SessionId,
    pub name: String,
    pub team: String,
    pub owner: String,
    pub events: i64,
    /// How many connections, requests and pushes went through.
    pub passed: i64,
    pub denied: i64,
    pub first_at: DateTime<Utc>,
    pub last_at: DateTime<Utc>,
}

/// All pushes to one ref, with one verdict.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Push {
    pub repo: String,
    #[serde(rename = "ref")]
    pub name: String,
    pub verdict: Verdict,
    pub count: i64,
    pub last_commit: String,
}

/// What to export. With no field at all, the trail of administration, which only an admin may export.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ExportFilter {
    /// A name, `name.team`, or an id.
    pub session: Option<String>,
    /// All of this team's trails.
    #[param(value_type = Option<String>)]
    pub team: Option<Name>,
    pub since: Option<DateTime<Utc>>,
    pub until: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSink {
    /// A receiver of OTLP over HTTP. A URL with no path gets `/v1/logs`.
    pub otlp: SecretValue,
    /// Sent with each request, and kept as a secret.
    #[serde(default)]
    pub headers: BTreeMap<String, SecretValue>,
}

/// A receiver to which the server sends the whole trail.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Sink {
    pub name: String,
    pub destination: String,
    /// About how many events the receiver has yet to take.
    pub pending: i64,
    /// How many records the receiver has taken, and then said that it drops.
    pub rejected: i64,
    pub sent_at: Option<DateTime<Utc>>,
    /// Why the last request failed, if it did.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FileRead {
    pub path: String,
    pub count: i64,
}
