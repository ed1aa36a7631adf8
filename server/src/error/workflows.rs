//! Errors about runs, webhooks and sinks.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RunError {
    #[error("{0}")]
    StepFailed(String),
    #[error("there is no {kind} {name}. There are {known}")]
    SettingNotFound { kind: String, name: String, known: String },
    #[error("the run {name} {state} {why}. `paddock rm --force {name}` deletes it all the same")]
    Unsaved { name: String, state: String, why: String },
    #[error("{0}")]
    PullRequestFailed(String),
    /// The forge cannot be reached, has failed, or limits the rate. The same request may work later.
    #[error("{0}")]
    ForgeUnavailable(String),
    #[error(
        "{author} wrote the issue, and is not known to have write access to the repository. Read the issue. If it is \
         a task that you want done, add `--accept-issue {digest}`"
    )]
    IssueNotAccepted { author: String, digest: String },
    #[error("{0}")]
    NotAtWork(String),
    #[error("there is no schedule {name}. `paddock schedule ls` lists yours")]
    ScheduleNotFound { name: String },
    #[error("its last run, {run}, has not ended")]
    ScheduleBusy { run: String },
    #[error("{refs} cannot be pushed: {denial}. `paddock pull {name}` gets the work")]
    PushAboveCeiling { refs: String, denial: String, name: String },
    #[error("there is no run {reference}. `paddock runs` lists yours")]
    NotFound { reference: String },
    #[error("{0}")]
    NoWork(String),
    #[error("the run has just been purged")]
    Purged,
    #[error(
        "the run {name} is cancelled and its session is being deleted, but the run has not ended yet. Purge it again when it has"
    )]
    StillEnding { name: String },
    #[error("the run {name} has no session")]
    NoSession { name: String },
    #[error("the run has just changed. Try again")]
    Changed,
    #[error(
        "the team already has a run or session {name}. Choose another name. `paddock runs` and `paddock ls` show whose that one is, and `paddock continue {name}` tries a run of your own again"
    )]
    NameTaken { name: String },
    #[error("the team has {limit} runs waiting. Cancel some, or wait")]
    QueueFull { limit: String },
    #[error("{0}")]
    NotContinuable(String),
    #[error("its VM or its host was restarted")]
    JobLost,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum WebhookError {
    #[error("{0}")]
    Undelivered(String),
    #[error("there is no webhook {name}. `paddock webhook ls` lists yours")]
    NotFound { name: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SinkError {
    #[error("{0}")]
    Undelivered(String),
    #[error(
        "its events are kept until the sink {name} has taken them. See `paddock sink show {name}`"
    )]
    Behind { name: String },
    #[error("there is no sink {name}. `paddock sink ls` lists them")]
    NotFound { name: String },
}

impl RunError {
    pub fn step_failed(reason: impl Into<String>) -> super::Error {
        Self::StepFailed(reason.into()).into()
    }
}
