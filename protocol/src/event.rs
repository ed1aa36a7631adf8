//! The audit trail's entries.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{SessionId, policy::Verdict};

/// Who saw an event. What a guest reports is a claim: root in the guest can forge or withhold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Server,
    Host,
    Guest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Null for administration.
    pub session: Option<SessionId>,
    pub session_name: Option<String>,
    /// The names of the session's team, owner and host, as they were when the event was stored. An event of
    /// administration has a team if it concerns one.
    pub team: Option<String>,
    pub owner: Option<String>,
    pub host: Option<String>,
    /// Counts from 1 within a session, in the order of storage.
    pub seq: i64,
    /// The event's link in its hash chain, in hex. No other event has the same.
    #[serde(default)]
    pub hash: String,
    pub time: DateTime<Utc>,
    pub source: Source,
    #[serde(flatten)]
    pub detail: Detail,
    /// For a lookup, connection or request: the process that the guest claims made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<ClaimedProcess>,
    /// In place of `process`, when several connected to that place at once. Any of these processes
    /// may have made the connection.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<ClaimedProcess>,
    /// For a change to a file that something will run later: the sort of file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runs_later: Option<String>,
    /// The event is of a session that checked the run whose trail was asked for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_check: bool,
}

/// A process that is matched by destination, port and time when the trail is read. The match is no
/// part of the hash chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ClaimedProcess {
    /// Always `guest`.
    pub source: Source,
    pub pid: u32,
    pub exe: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Detail {
    Dns(Dns),
    Connect(Connect),
    /// The end of a connection that was recorded while still open, with its totals.
    Disconnect(Connect),
    Http(Http),
    Git(Git),
    Model(Model),
    Mcp(Mcp),
    Approval(ApprovalEvent),
    Exec(Exec),
    File(File),
    Socket(Socket),
    System(System),
    Recording(Recording),
    Ssh(Action),
    Api(Action),
    Lifecycle(Action),
    Gap(Gap),
}

impl Detail {
    pub const KINDS: &[&str] = &[
        "dns",
        "connect",
        "disconnect",
        "http",
        "git",
        "model",
        "mcp",
        "approval",
        "exec",
        "file",
        "socket",
        "system",
        "recording",
        "ssh",
        "api",
        "lifecycle",
        "gap",
    ];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Dns {
    pub destination: String,
    /// The record type asked for, such as `A`.
    pub query: String,
    pub verdict: Verdict,
    pub rule: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Connect {
    pub destination: String,
    /// 0 for protocols that have none.
    pub port: u16,
    /// `tcp`, `udp`, `icmp`, or an IP protocol number.
    pub protocol: String,
    pub verdict: Verdict,
    pub rule: Option<String>,
    /// Why the connection was refused or failed, when the rule does not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What a person can do to allow what was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    /// The real address that the host dialled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// The counts are not final, and a `disconnect` event follows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub open: bool,
}

/// A request that the proxy could read: any in plain HTTP, and those in intercepted TLS.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Http {
    pub destination: String,
    pub port: u16,
    pub method: String,
    /// With its query, in which whatever looks like a credential is redacted.
    pub path: String,
    /// Null if the guest left before there was an answer.
    pub status: Option<u16>,
    pub verdict: Verdict,
    pub rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What a person can do to allow what was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    /// The names of the secrets that were put in.
    pub secrets: Vec<String>,
    /// Tools that a model's provider would have run, and that `provider_tools` does not name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed_tools: Vec<String>,
    /// The model that the request is for, if the request is a call to a model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
}

/// A run's call to a model, once it is over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Model {
    pub destination: String,
    pub model: String,
    /// Null if the answer did not say.
    pub tokens: Option<crate::run::prices::Tokens>,
    /// How many searches the provider made for the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub searches: Option<u64>,
    /// In millionths of a dollar. Null if the cost is not known.
    pub cost: Option<u64>,
    /// Present if the provider failed the call: the provider's word for the error, such as
    /// `overloaded_error`. Without such a word, `http_` and the status, or `broken_stream`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The HTTP status of a call that failed. A stream can fail after 200.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The model that answered, if that is not the model that was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answered_by: Option<String>,
    /// The output limit that the proxy gave the call, since the budget could not cover more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lowered_output_limit: Option<u64>,
    /// The proxy took out the request's models to fall back on, since the budget could not cover them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub removed_fallbacks: bool,
    /// The price table lacks the model, so the team's fallback price was used.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub at_fallback_price: bool,
    /// The provider gave no final counts, so the cost is an upper estimate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_estimated: bool,
}

/// A call to a tool, at an MCP server that a rule names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Mcp {
    pub destination: String,
    pub port: u16,
    pub path: String,
    pub tool: String,
    pub verdict: Verdict,
    pub rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What a person can do to allow what was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

/// A question to a person, or what became of one. `action` is `requested`, `approved`, `refused`, `expired`,
/// `withdrawn` or `used`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ApprovalEvent {
    pub id: crate::ApprovalId,
    #[serde(flatten)]
    pub action: Action,
    pub destination: String,
    pub port: u16,
    /// What was asked, in one line. Whatever looks like a credential in a query is redacted.
    pub what: String,
    /// The SHA-256 of all that the person was shown of the request.
    pub fingerprint: String,
}

/// One ref of a push. The git server may still have refused the ref.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Git {
    pub repo: String,
    #[serde(rename = "ref")]
    pub name: String,
    pub old: String,
    pub new: String,
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What a person can do to allow what was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Exec {
    pub argv: Vec<String>,
    /// The true number of arguments, also when `argv` is cut.
    pub argc: u32,
    pub exe: String,
    pub cwd: String,
    pub uid: u32,
    pub euid: u32,
    pub pid: u32,
    pub ppid: u32,
    /// `argv` is incomplete.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// Some text was not UTF-8, so `argv`, `exe` and `cwd` use `\xNN` for such bytes and `\\` for
    /// a backslash.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub escaped: bool,
}

/// The process that did something in the guest. Text that is not UTF-8 has `\xNN` for such bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GuestProcess {
    pub pid: u32,
    pub uid: u32,
    pub exe: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = FileEvent)]
pub struct File {
    pub op: FileOp,
    /// Absolute, as the process saw it. The path starts with `?` if its folder is not known.
    pub path: String,
    /// The new path, after `rename`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// In octal, after `chmod`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
    #[serde(flatten)]
    pub by: GuestProcess,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileOp {
    Create,
    /// The file was opened for writing, or truncated.
    Write,
    Delete,
    Rename,
    Chmod,
    Chown,
    /// Only of the paths that are watched as sensitive.
    Read,
}

/// An attempt to connect, as the guest saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Socket {
    /// `resolver` for port 53, since every lookup ends at the host's.
    pub destination: String,
    pub port: u16,
    #[serde(flatten)]
    pub by: GuestProcess,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct System {
    /// `become_root`, `load_module`, `unload_module`, `mount`, `unmount`, `out_of_memory` or `disk_full`.
    pub op: String,
    /// The module or the mount point.
    pub target: Option<String>,
    #[serde(flatten)]
    pub by: GuestProcess,
}

/// What a terminal showed to someone, as an asciicast. The event's time is its start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Recording {
    pub id: uuid::Uuid,
    pub actor: String,
    pub seconds: u64,
    pub bytes: u64,
    pub sha256: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Action {
    pub actor: String,
    pub action: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The fingerprint of the SSH key used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The id of the API key or the SSH key used, as `paddock token ls` or `paddock key ls` shows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_id: Option<uuid::Uuid>,
    /// The address that the request came from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    /// For a request from the server's own machine: the client that a reverse proxy there has named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forwarded_for: Option<String>,
    /// `denied` for a request or a login that was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// The names of the secrets that the server itself used for the action.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
}

impl Action {
    pub fn new(actor: impl Into<String>, action: &str, detail: Option<String>) -> Self {
        Self { actor: actor.into(), action: action.to_owned(), detail, ..Self::default() }
    }
}

/// Events are known to be missing here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Gap {
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<u64>,
}
