//! Runs, their settings, and webhooks.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Artifact, Contact, CreateSession, GapCount, NextStep, RunInstall, SecretUse, Visited};
use crate::{
    Name, RunId, SessionId,
    policy::{Preset, Repo, Rule},
    secret::SecretValue,
    template::{Definition, Digest},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StartRun {
    /// The run's session, whose name is the run's too.
    pub session: CreateSession,
    /// A Dockerfile or a dev container to start from, in place of the session's template. The server builds it
    /// with the session's size and grants, unless the same has been built before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<Box<Definition>>,
    /// An HTTPS address to clone. With `upload`, only where a pull request would go.
    pub repo: Option<String>,
    /// A git bundle with `HEAD` in it, to clone instead.
    pub upload: Option<Digest>,
    /// With `upload`, the contents of its LFS files: a tar that is laid out like `.git/lfs/objects`.
    pub lfs_upload: Option<Digest>,
    /// The name and address on the run's commits. Both default to those of `GET /v1/me/git`.
    pub author_name: Option<String>,
    pub author_email: Option<String>,
    /// The branch to start from, and to open a pull request against. Defaults to the repository's own.
    pub base: Option<String>,
    /// An existing branch to start from in place of `base`, and to push to. Never the default branch.
    pub branch: Option<String>,
    /// Open a pull request if the run succeeds, and a draft if it needs review.
    pub pr: bool,
    /// The address of an issue of the repository. Its title and text come before any `prompt`.
    pub issue: Option<String>,
    /// The issue's `digest`, which is needed if its author cannot write to the repository.
    pub accept_issue: Option<String>,
    /// Globs of files in the repository's folder to keep, from the agent's session and from the check's.
    pub artifacts: Vec<String>,
    /// The private submodules, to which the forge's token may go. Any other is fetched without a token.
    pub submodules: Vec<Repo>,
    /// The paths of submodules to leave empty.
    pub skip_submodules: Vec<String>,
    /// A profile, which needs a `prompt`. Without a profile there must be a `command`.
    pub agent: Option<Name>,
    pub model: Option<String>,
    pub prompt: Option<String>,
    /// A program and its arguments. No shell reads them.
    pub command: Vec<String>,
    /// A bash script that installs dependencies before `setup`. The script sees only the repository's
    /// manifests and lock files, and its result is cached.
    pub install: Option<String>,
    /// Globs of more files that `install` needs.
    pub install_files: Vec<String>,
    /// Bash scripts, run in the repository. Any command that fails, in a pipe too, fails its script.
    pub setup: Option<String>,
    pub check: Option<String>,
    /// This key and the two after it hold for `install` and `setup`, and are withdrawn before the agent starts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub setup_allow: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub setup_presets: Vec<Preset>,
    /// A set-up that runs again over the agent's changes gets none of these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub setup_secrets: Vec<Name>,
    /// Granted to the check alone. The agent's code runs there, and can use these secrets.
    pub check_secrets: Vec<Name>,
    /// Globs of more paths that the check must also pass with as the base has them.
    pub protect: Vec<String>,
    /// Globs of tests that the task is meant to change.
    pub unprotect: Vec<String>,
    /// Keep the snapshot after set-up under this label, for later runs to start `from`.
    pub keep_prepared: Option<Name>,
    pub limits: RunLimits,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunLimits {
    /// How often the agent may try, for as long as the check fails. From 1, which is the default, to 50.
    pub attempts: Option<u32>,
    /// For all attempts together.
    pub budget_usd: Option<f64>,
    pub until: Option<DateTime<Utc>>,
    /// Counts from when the run leaves the queue. Without this or `until`, 8 hours.
    pub timeout_seconds: Option<u32>,
    /// How long the run may go with no output and no model call. Defaults to 30 minutes.
    pub stall_seconds: Option<u32>,
    /// Defaults to an hour.
    pub check_timeout_seconds: Option<u32>,
    /// How often the work is saved during the run. Defaults to 5 minutes.
    pub save_seconds: Option<u32>,
}

impl RunLimits {
    /// Either way of giving a deadline replaces both of `other`'s.
    pub fn or(self, other: Self) -> Self {
        let deadline =
            if self.until.is_some() || self.timeout_seconds.is_some() { self } else { other };
        Self {
            attempts: self.attempts.or(other.attempts),
            budget_usd: self.budget_usd.or(other.budget_usd),
            stall_seconds: self.stall_seconds.or(other.stall_seconds),
            check_timeout_seconds: self.check_timeout_seconds.or(other.check_timeout_seconds),
            save_seconds: self.save_seconds.or(other.save_seconds),
            ..deadline
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ContinueRun {
    pub prompt: Option<String>,
    /// Give the agent the pull request's unresolved comments and failed CI checks, and then update the pull request.
    pub from_review: bool,
    /// What is left out stays as it was, apart from `until`.
    pub limits: RunLimits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Installing,
    Queued,
    Cloning,
    SettingUp,
    Running,
    Saving,
    Checking,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunOutcome {
    Succeeded,
    /// The agent ended well, but a person must judge its result. `reason` says why.
    NeedsReview,
    Failed,
    TimedOut,
    OverBudget,
    Stalled,
    Cancelled,
    Interrupted,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Run {
    pub id: RunId,
    pub name: String,
    pub team: String,
    pub owner: String,
    pub state: RunState,
    /// Null until the run has ended.
    pub outcome: Option<RunOutcome>,
    /// Why the run stopped, or what it is waiting for.
    pub reason: Option<String>,
    /// What a reader must know before acting on the outcome.
    pub warnings: Vec<Warning>,
    /// The set-up has worked, and so has the agent's first model call.
    pub under_way: bool,
    /// Counts from 1, and rises with each further try and each `continue`.
    pub attempt: i64,
    /// Every attempt, the present one last.
    pub attempts: Vec<RunAttempt>,
    pub session: Option<SessionId>,
    pub repo: Option<String>,
    pub branch: String,
    pub agent: Option<String>,
    pub prompt: Option<String>,
    pub command: Vec<String>,
    /// Null for a run with no `install`.
    pub install: Option<RunInstall>,
    pub base_commit: Option<String>,
    /// The newer commit of the base branch that the work has taken in. The diff then starts there.
    pub merge_base: Option<String>,
    /// The last commit that was saved. Null if nothing has changed.
    pub head_commit: Option<String>,
    pub saved_at: Option<DateTime<Utc>>,
    /// Why the latest save failed, or what that save lacks. An earlier save may have worked.
    pub save_error: Option<String>,
    /// The session has been awake since the run's last save, so it may have newer work. Deleting the
    /// session, or opening a pull request, saves again.
    pub woken_since_save: bool,
    /// Branches, stashes and checkouts that were saved, and are not part of `head_commit`.
    pub other_work: Vec<OtherWork>,
    /// The last save before one that held less. `GET …/bundle?earlier=true` has it.
    pub earlier_saved_at: Option<DateTime<Utc>>,
    /// The check on `head_commit`, or on the base commit if nothing has changed.
    pub check: Option<Check>,
    /// The check on `head_commit` with the base's tests. Null if the tests are the same, or `check`
    /// failed.
    pub check_with_base_tests: Option<Check>,
    /// The check on the base commit.
    pub baseline: Option<Check>,
    /// Worked out where the check runs, and not where the agent did.
    pub diffstat: Option<Diffstat>,
    pub cost_usd: f64,
    pub budget_usd: Option<f64>,
    /// Calls to models that the price table lacks.
    pub unpriced_calls: i64,
    /// The host has not delivered all its events, so costs and denials may still grow.
    pub events_pending: bool,
    /// The agent's own claim.
    pub last_words: Option<String>,
    pub pull_request: Option<String>,
    /// The issue that the task came from.
    pub issue: Option<String>,
    /// The schedule that started the run.
    pub schedule: Option<String>,
    #[serde(default)]
    pub artifacts: Vec<Artifact>,
    pub next_step: Option<NextStep>,
    pub deadline: Option<DateTime<Utc>>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub ended_at: Option<DateTime<Utc>>,
}

impl Run {
    pub fn has_failed_to_start(&self) -> bool {
        self.outcome.is_some_and(|outcome| outcome != RunOutcome::Succeeded) && !self.under_way
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Warning {
    /// Such as `no_change`, `baseline_failed`, `tests_removed`, `protected_changed` or `unsaved_work`.
    pub code: String,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RunAttempt {
    /// The attempt's result. Null if nothing had changed, or the attempt has not been saved.
    pub commit: Option<String>,
    pub check: Option<Check>,
    pub cost_usd: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct OtherWork {
    /// The branch that `paddock pull` makes of this work.
    pub branch: String,
    pub commit: String,
    /// This commit could be the run's result as well as `head_commit`.
    pub is_candidate: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Check {
    pub command: String,
    pub passed: bool,
    /// Null if the check did not run to its end.
    pub exit_code: Option<u8>,
    /// The output's last lines, or why the check did not run.
    pub output: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Diffstat {
    pub files: u64,
    pub insertions: u64,
    pub deletions: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Report {
    #[serde(flatten)]
    pub run: Run,
    pub destinations: Vec<Visited>,
    pub denied: Vec<Contact>,
    /// The run's policy only observes, so the session could reach every destination that no `deny`
    /// names.
    pub is_open: bool,
    /// What no rule allows, and was delivered because the policy only observes.
    pub observed: Vec<Contact>,
    /// What the set-up made or changed in the repository, which is not part of the work. At most 200.
    pub setup_files: Vec<String>,
    pub secrets: Vec<SecretUse>,
    /// Every question that the run has put to a person, with its answer.
    #[serde(default)]
    pub approvals: Vec<super::ApprovalRecord>,
    /// From the diff, and from the guest's audit for what is outside it.
    pub risky_files: Vec<RiskyFile>,
    pub gaps: Vec<GapCount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RiskyFile {
    pub path: String,
    pub runs_later: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RunLog {
    /// What the clone, the set-up, the agent and the check printed.
    pub text: String,
    /// Pass as `cursor`. Null once the run has ended and all has been read.
    pub next_cursor: Option<i64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OpenPullRequest {
    pub title: Option<String>,
    /// A secret for the repository's destination. Defaults to the only one.
    pub secret: Option<Name>,
}

/// An agent's profile, or the price table.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Document {
    pub name: String,
    /// TOML.
    pub source: String,
    /// The team has not changed the document.
    pub built_in: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetDocument {
    pub source: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum WebhookFormat {
    #[default]
    Json,
    Slack,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetWebhook {
    /// The URL is kept as a secret, since Slack's URLs are secrets.
    pub url: SecretValue,
    #[serde(default)]
    pub format: WebhookFormat,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Webhook {
    pub name: String,
    pub destination: String,
    pub format: WebhookFormat,
    /// Deliveries that are still being tried.
    pub pending: i64,
    /// Why the last delivery failed, if it did.
    pub error: Option<String>,
    /// The secret that checks signatures. Shown once, when the webhook is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signing_secret: Option<String>,
}
