//! What can go wrong: an enum for each subject, and one [`Error`] that carries any of them.
//!
//! A caller that handles an error matches on its [`ErrorKind`]. To add an error, add a variant to its
//! subject's enum. The compiler then asks for the variant's status and code in `problem.rs`.

mod approvals;
mod catalog;
mod containment;
mod identity;
mod platform;
mod problem;
mod request;
mod retry;
mod sessions;
mod workflows;

use std::{fmt, io};

use paddock_protocol::SessionId;

pub use self::{
    approvals::ApprovalError,
    catalog::{HostError, PolicyError, QuotaError, SecretError, TemplateError},
    containment::ContainmentError,
    identity::{AccessError, KeyError, TeamError, UserError},
    platform::PlatformError,
    request::RequestError,
    retry::Retry,
    sessions::{
        GuestError, PlacementError, PreviewError, RestoreError, SandboxError, SessionError,
        SnapshotError, VolumeError,
    },
    workflows::{RunError, SinkError, WebhookError},
};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ErrorKind {
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Platform(#[from] PlatformError),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error(transparent)]
    User(#[from] UserError),
    #[error(transparent)]
    Team(#[from] TeamError),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Quota(#[from] QuotaError),
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error(transparent)]
    Secret(#[from] SecretError),
    #[error(transparent)]
    Template(#[from] TemplateError),
    #[error(transparent)]
    Session(#[from] SessionError),
    #[error(transparent)]
    Placement(#[from] PlacementError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Restore(#[from] RestoreError),
    #[error(transparent)]
    Volume(#[from] VolumeError),
    #[error(transparent)]
    Guest(#[from] GuestError),
    #[error(transparent)]
    Preview(#[from] PreviewError),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Run(#[from] RunError),
    #[error(transparent)]
    Webhook(#[from] WebhookError),
    #[error(transparent)]
    Containment(#[from] ContainmentError),
    #[error(transparent)]
    Sink(#[from] SinkError),
    #[error(transparent)]
    Approval(#[from] ApprovalError),
}

/// Any error of the server. The details are boxed, since nearly every function can return this type.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    /// The kind's own message, with whatever callers have added.
    message: String,
    /// The cause, for admins, where `message` leaves the cause out.
    cause: Option<String>,
    /// The session to which a caller was refused access, whatever the caller is told.
    session: Option<SessionId>,
}

impl Error {
    /// The error for a request that can never succeed as it is written.
    pub fn invalid(reason: impl Into<String>) -> Self {
        RequestError::Invalid(reason.into()).into()
    }

    /// The error for a fault of the server. The cause goes to the log, since it may show things that the
    /// caller may not see.
    pub fn internal(cause: impl fmt::Display) -> Self {
        tracing::error!("{cause:#}");
        Self::from(PlatformError::Internal).caused_by(cause)
    }

    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// The whole cause, which only admins may see.
    pub fn cause(&self) -> &str {
        self.0.cause.as_ref().unwrap_or(&self.0.message)
    }

    pub fn caused_by(mut self, cause: impl fmt::Display) -> Self {
        self.0.cause = Some(format!("{cause:#}"));
        self
    }

    /// Marks a refusal of access to a session, which that session's trail is to show.
    pub fn concerning(mut self, session: SessionId) -> Self {
        self.0.session = Some(session);
        self
    }

    pub fn session(&self) -> Option<SessionId> {
        self.0.session
    }

    /// Says what the error is about, ahead of the cause.
    pub fn about(mut self, subject: &str) -> Self {
        for text in std::iter::once(&mut self.0.message).chain(&mut self.0.cause) {
            *text = format!("{subject}: {text}");
        }
        self
    }

    /// Adds a sentence that says what has changed all the same.
    pub fn noting(mut self, note: &str) -> Self {
        self.0.message += &format!(". {note}");
        self
    }
}

impl<E> From<E> for Error
where
    ErrorKind: From<E>,
{
    fn from(error: E) -> Self {
        let kind = ErrorKind::from(error);
        Self(Box::new(Details { message: kind.to_string(), kind, cause: None, session: None }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// Turns a unique violation into an error that the caller can understand.
pub fn if_taken(taken: impl Into<Error>) -> impl FnOnce(sqlx::Error) -> Error {
    move |error| match error.as_database_error() {
        Some(database) if database.is_unique_violation() => taken.into(),
        _ => error.into(),
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        // Class 57 is Postgres shutting down or starting.
        let code = error.as_database_error().and_then(|database| database.code());
        if matches!(error, sqlx::Error::PoolTimedOut | sqlx::Error::Io(_))
            || code.is_some_and(|code| code.starts_with("57"))
        {
            tracing::warn!("{error}");
            return PlatformError::DatabaseAway.into();
        }
        Self::internal(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull => PlatformError::DiskFull.into(),
            _ => Self::internal(error),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::internal(error)
    }
}

/// Turns any error that says "not found" into `None`.
pub fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        result => result.map(Some),
    }
}
