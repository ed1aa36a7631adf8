//! Errors about sessions: their placement, snapshots, restores, volumes, guests and previews, and E2B's
//! sandboxes.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SessionError {
    #[error("there is no such recording. `paddock recording ls {name}` lists them")]
    RecordingNotFound { name: String },
    #[error("there is no session {reference}. {yours}. Log in as `new` to make one")]
    LoginNotFound { reference: String, yours: String },
    #[error("{name} is not held. `paddock adopt` lists those that are")]
    NotHeld { name: String },
    #[error("{name} was lost with its host. `paddock rm {name}` frees the name")]
    Lost { name: String },
    #[error("to change its size, run `paddock stop {name}` first")]
    NotStopped { name: String },
    #[error("several teams have a session {name}. Say {name}.{first} or {name}.{second}")]
    Ambiguous { name: String, first: String, second: String },
    #[error("{name} is held, because {why}")]
    Held { name: String, why: String },
    #[error("{name} is still running: {reason}")]
    PauseFailed { name: String, reason: String },
    #[error("{name} was woken, but its host has paused it, because {reason}")]
    PausedByHost { name: String, reason: String },
    #[error(
        "{name} may have been {wanted} for a moment, but another request came later, and {name} is {state}"
    )]
    Overtaken { name: String, wanted: String, state: String },
    #[error("{name} was created, and has already been deleted")]
    AlreadyDeleted { name: String },
    #[error("{name} did not start, and was removed: {failure}")]
    StartFailed { name: String, failure: String },
    #[error("{0}")]
    NotRunning(String),
    #[error("there is no session {reference}. `paddock ls` lists yours")]
    NotFound { reference: String },
    #[error(
        "the team already has a session {name}. Choose another name. `paddock ls` shows whose that session is"
    )]
    NameTaken { name: String },
    #[error("the team already has a session of that name. Choose another with `--team`")]
    NameTakenInTeam,
    #[error("{0}")]
    PoolFailed(String),
    #[error("it is wanted, deleted or out of reach")]
    ArchiveOvertaken,
    #[error("its host cannot pause it")]
    CannotPause,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PlacementError {
    #[error(
        "it shares a budget with {name}, which is awake on another host. Run `paddock pause {name}` first"
    )]
    BudgetElsewhere { name: String },
    #[error(
        "no host has room for {size}. The most that is free is {free}. Ask for less, or remove a session of your own with `paddock rm`"
    )]
    NoRoom { size: String, free: String },
    #[error(
        "each host that could run it needs an upgrade to enforce its policy: {names}. An admin can check with `paddock host ls`"
    )]
    HostsOutdated { names: String },
    #[error(
        "no host{which} is connected that could run it. An admin can check with `paddock host ls`"
    )]
    NoHost { which: String },
    #[error("no host is large enough for {size}. See `paddock host ls`")]
    TooLarge { size: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SnapshotError {
    #[error("{0}")]
    Failed(String),
    #[error("there is no snapshot {reference}. `paddock snapshot ls` lists yours")]
    NotFound { reference: String },
    #[error("several snapshots are called that. Say {first} or {second}")]
    Ambiguous { first: String, second: String },
    #[error("{name} is being saved or restored. Try again when that is done")]
    Busy { name: String },
    #[error("the checks of the run {run} start from {session_name}:{label}. {remedy}")]
    NeededByRun { run: String, session_name: String, label: String, remedy: String },
    #[error("another server is uploading it")]
    BeingUploaded,
    #[error("the only host that had it is gone")]
    Lost,
    #[error("{0}")]
    Damaged(String),
    #[error("the snapshot has just been deleted")]
    JustDeleted,
    #[error("{name} already has a snapshot {label}. Choose another label")]
    LabelTaken { name: String, label: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RestoreError {
    #[error("{0}")]
    Failed(String),
    #[error(
        "the run {run} has not ended, and a restore would replace its work. Run `paddock wait {run}` or `paddock cancel {run}` first"
    )]
    RunAtWork { run: String },
    #[error(
        "{name} is not on a host. Run `paddock resume {name}` first, or use `paddock create --from`"
    )]
    NotOnHost { name: String },
    #[error("{name} is being stopped. Try again when that is done")]
    BeingStopped { name: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum VolumeError {
    #[error(
        "there is no volume {name}. `paddock volume ls` lists them, and `paddock volume create {name}` makes it"
    )]
    NotFound { name: String },
    #[error("the volume {name} belongs to {session}, until that has been deleted")]
    InUse { name: String, session: String },
    #[error("the team already has a volume {name}. Choose another name")]
    NameTaken { name: String },
    #[error("the volume {name} has just been taken or deleted")]
    JustTaken { name: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum GuestError {
    #[error("{0}")]
    DiskFull(String),
    #[error("the session did not end the command in time")]
    CommandOverran,
    #[error("the session has stopped listening")]
    StoppedListening,
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    PermissionDenied(String),
    #[error("{0}")]
    ToolFailed(String),
    #[error("the session's agent misbehaved: {what}")]
    Misbehaved { what: String },
    #[error("{0}")]
    Refused(String),
    #[error("cannot reach {name}: {error}. See `paddock show {name}`")]
    Unreachable { name: String, error: String },
    #[error(
        "{name} runs the guest agent of an older Paddock, which cannot {missing}. \
         `paddock stop {name} && paddock start {name}` boots it with its host's present agent, \
         which keeps its files and ends its processes"
    )]
    Outdated { name: String, missing: paddock_protocol::guest::Feature },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PreviewError {
    #[error("open a link from `paddock port NAME PORT --preview`")]
    NoPass,
    #[error("a preview takes no requests from other origins")]
    ForeignOrigin,
    #[error("the port does not speak HTTP: {error}")]
    NotHttp { error: String },
    #[error("the server has no `preview_url`. Ask an admin, or use `paddock port`")]
    NotConfigured,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SandboxError {
    #[error("the sandbox was not found")]
    NotFound,
    #[error("a running sandbox was not found{why}")]
    NotRunning { why: String },
    #[error("Paddock does not support this part of E2B's API")]
    Unsupported,
    #[error("{0}")]
    NothingToDo(String),
    #[error("there is no such process")]
    ProcessNotFound,
    #[error("{bytes} bytes of output were not read in time")]
    OutputLost { bytes: String },
    #[error("the command timed out")]
    CommandTimedOut,
    #[error("there is no such template")]
    TemplateNotFound,
    #[error("the sandbox's answer is not understood")]
    BadAnswer,
    #[error("changes came too fast, and some were missed")]
    ChangesLost,
    #[error("there is no such watcher")]
    WatcherNotFound,
    #[error("the sandbox has just been deleted")]
    Deleted,
}
