//! Users, teams and their credentials.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{KeyId, Mebibytes, Name, TeamId, TokenId, UserId, template::Digest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Owner,
    Member,
    /// Reads sessions and their audit trail, and changes nothing.
    Auditor,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Membership {
    pub team_id: TeamId,
    pub team: String,
    pub role: Role,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct User {
    pub id: UserId,
    pub name: String,
    pub admin: bool,
    pub teams: Vec<Membership>,
    /// For the caller, the scope of the key in use.
    pub scope: Scope,
    /// None of the user's keys or sign-ins works.
    #[serde(default)]
    pub suspended: bool,
    /// For the caller, the API key in use.
    #[serde(skip)]
    pub key: Option<TokenId>,
}

/// The name and address on a user's commits.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CommitIdentity {
    pub user: String,
    pub name: String,
    pub email: String,
    /// False while `name` is the account's.
    pub is_name_set: bool,
    /// False while `email` is the account's, or made up from the account's name.
    pub is_email_set: bool,
}

/// What is left out stays as it is. Signing in never uses this address.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SetCommitIdentity {
    pub name: Option<String>,
    pub email: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateUser {
    pub name: Name,
    pub team: Name,
    /// Defaults to `member`.
    pub role: Option<Role>,
    #[serde(default)]
    pub admin: bool,
    /// Whoever signs in with this address through OIDC is this user.
    pub email: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Team {
    pub id: TeamId,
    pub name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateTeam {
    pub name: Name,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetMember {
    pub role: Role,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SshKey {
    pub id: KeyId,
    pub fingerprint: String,
    pub comment: String,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    pub last_used_at: Option<DateTime<Utc>>,
    /// The client's address at that time.
    pub last_used_from: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AddSshKey {
    /// One line in OpenSSH's format, as in `id_ed25519.pub`.
    pub public_key: String,
    /// An admin may add a key for someone else.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Name>,
}

/// An API key.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub id: TokenId,
    pub name: String,
    pub scope: Scope,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    /// To within a minute.
    pub last_used_at: Option<DateTime<Utc>>,
    /// The client's address at that time.
    pub last_used_from: Option<String>,
    /// Shown once, at creation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateToken {
    pub name: Name,
    /// An admin may make a key for someone else.
    pub user: Option<Name>,
    pub expires_in_seconds: Option<u32>,
    #[serde(default)]
    pub scope: Scope,
    /// The hash of a key that `paddock login` has made, and waits to have approved.
    pub approve: Option<Digest>,
}

/// A short-lived JWT, or a one-time code to sign in or enrol a host with.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ExpiringToken {
    pub token: String,
    pub expires_at: DateTime<Utc>,
}

/// The most that an API key may do of what its user may.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// Nothing but `/metrics`.
    Metrics,
    /// Making sessions and runs, and using only those that this key has made.
    Own,
    /// Looking.
    Read,
    /// Also sessions, runs, templates and volumes.
    Use,
    /// Also policies, secrets, credentials and administration.
    #[default]
    Full,
}

/// What is left out has no limit. Sessions that are paused or stopped take no CPUs or memory.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    pub sessions: Option<u32>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<Mebibytes>,
    /// Volumes count too.
    pub disk_mib: Option<Mebibytes>,
    /// What calls to models may cost in one calendar month, in UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub monthly_spend_usd: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TeamDetails {
    pub id: TeamId,
    pub name: String,
    pub quota: Quota,
    pub used: Quota,
    #[serde(default)]
    pub lifetimes: Lifetimes,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Member {
    pub name: String,
    pub email: Option<String>,
    pub role: Role,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetEmail {
    /// Whoever signs in with this address through OIDC is this user.
    pub email: Option<String>,
}

/// How long a team's new sessions may idle and live. A session that asks for nothing gets the default, or without
/// a default the greatest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Lifetimes {
    pub idle_seconds: Option<u32>,
    pub max_idle_seconds: Option<u32>,
    pub ttl_seconds: Option<u32>,
    pub max_ttl_seconds: Option<u32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSuspension {
    pub suspended: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    pub to: Name,
}

/// Something that a user has made or been handed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Belonging {
    /// `session`, `run`, `snapshot`, `volume`, `template`, `policy`, `secret` or `pool`.
    pub kind: String,
    pub name: String,
    pub team: String,
}
