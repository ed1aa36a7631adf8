//! A run's receipt: an in-toto statement in a DSSE envelope.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::RunOutcome;
use crate::{RunId, SessionId};

/// A DSSE envelope, whose payload is an in-toto statement of version 1.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Receipt {
    pub payload_type: String,
    /// In base64.
    pub payload: String,
    pub signatures: Vec<ReceiptSignature>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ReceiptSignature {
    /// Ed25519, by the server's audit key, in base64.
    pub sig: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement {
    #[serde(rename = "_type")]
    pub kind: String,
    /// The commit, and then its diff if it has one.
    pub subject: Vec<StatementSubject>,
    pub predicate_type: String,
    pub predicate: RunPredicate,
}

impl Statement {
    pub const KIND: &str = "https://in-toto.io/Statement/v1";
    pub const PREDICATE_TYPE: &str = "urn:paddock:run:v1";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatementSubject {
    pub name: String,
    pub digest: BTreeMap<String, String>,
}

/// Released receipts must keep verifying, so a field that is added later needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunPredicate {
    pub id: RunId,
    pub name: String,
    pub team: String,
    pub owner: String,
    pub outcome: RunOutcome,
    /// The codes of the report's warnings.
    pub warnings: Vec<String>,
    pub attempts: i64,
    pub repo: Option<String>,
    pub base_commit: String,
    pub merge_base: Option<String>,
    /// The base commit, if the run changed nothing.
    pub commit: String,
    pub agent: Option<String>,
    pub model: Option<String>,
    pub command: Vec<String>,
    pub prompt_sha256: Option<String>,
    /// Those of `continue` and `tell`, in order.
    pub later_prompts_sha256: Vec<String>,
    #[serde(flatten)]
    pub confinement: Confinement,
    /// Every question that the run has put to a person, with its answer.
    #[serde(default)]
    pub approvals: Vec<super::ApprovalRecord>,
    pub check: Option<CheckResult>,
    pub check_with_base_tests: Option<CheckResult>,
    pub baseline: Option<CheckResult>,
    pub cost_usd: f64,
    pub started_at: Option<DateTime<Utc>>,
    pub ended_at: Option<DateTime<Utc>>,
    pub audit: ChainHead,
}

/// What a run's session was made of, and what the session was allowed when the run ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Confinement {
    pub template: String,
    /// The template that was asked for, if `template` is that one with an agent installed.
    pub built_on: Option<String>,
    /// The id of the template's disk. Null for a built-in template.
    pub template_layer: Option<uuid::Uuid>,
    pub policy_name: Option<String>,
    pub policy: serde_json::Value,
    /// The names of the secrets that were granted to the session or its check, or used by either.
    pub secrets: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckResult {
    pub command: String,
    pub passed: bool,
    pub exit_code: Option<u8>,
}

/// The newest event of the session's trail, when the receipt was signed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChainHead {
    pub trail: SessionId,
    pub seq: i64,
    pub hash: String,
}
