//! The one place where an error gets the status and the code of its problem document.

use http::StatusCode;
use paddock_protocol::api::{Problem, ProblemCode};

use super::{
    Error, ErrorKind,
    approvals::ApprovalError,
    catalog::{HostError, PolicyError, QuotaError, SecretError, TemplateError},
    containment::ContainmentError,
    identity::{AccessError, KeyError, TeamError, UserError},
    platform::PlatformError,
    request::RequestError,
    sessions::{
        GuestError, PlacementError, PreviewError, RestoreError, SandboxError, SessionError,
        SnapshotError, VolumeError,
    },
    workflows::{RunError, SinkError, WebhookError},
};

type StatusAndCode = (StatusCode, ProblemCode);

impl Error {
    pub fn problem(&self) -> Problem {
        let (status, code) = self.kind().status_and_code();
        Problem {
            title: status.canonical_reason().unwrap_or_default().to_owned(),
            status: status.as_u16(),
            code,
            detail: self.to_string(),
        }
    }

    pub fn status(&self) -> StatusCode {
        self.kind().status_and_code().0
    }

    /// Whether the server has declined what was asked, as opposed to having failed at it.
    pub fn is_refusal(&self) -> bool {
        self.status().is_client_error()
    }

    /// Whether the caller was refused for who they are, or by a quarantine. The trail records such refusals. A browser
    /// that is not signed in has tried nothing yet.
    pub fn is_denial(&self) -> bool {
        use ProblemCode::{Forbidden, Quarantined, TooManyAttempts, Unauthenticated};
        let (_, code) = self.kind().status_and_code();
        let is_signed_out = *self.kind() == ErrorKind::Access(AccessError::SignedOut);
        self.session().is_some()
            || (matches!(code, Forbidden | Quarantined | TooManyAttempts | Unauthenticated)
                && !is_signed_out)
    }

    pub fn is_not_found(&self) -> bool {
        self.status() == StatusCode::NOT_FOUND
    }
}

impl ErrorKind {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::Request(error) => error.status_and_code(),
            Self::Platform(error) => error.status_and_code(),
            Self::Access(error) => error.status_and_code(),
            Self::User(error) => error.status_and_code(),
            Self::Team(error) => error.status_and_code(),
            Self::Key(error) => error.status_and_code(),
            Self::Host(error) => error.status_and_code(),
            Self::Quota(error) => error.status_and_code(),
            Self::Policy(error) => error.status_and_code(),
            Self::Secret(error) => error.status_and_code(),
            Self::Template(error) => error.status_and_code(),
            Self::Session(error) => error.status_and_code(),
            Self::Placement(error) => error.status_and_code(),
            Self::Snapshot(error) => error.status_and_code(),
            Self::Restore(error) => error.status_and_code(),
            Self::Volume(error) => error.status_and_code(),
            Self::Guest(error) => error.status_and_code(),
            Self::Preview(error) => error.status_and_code(),
            Self::Sandbox(error) => error.status_and_code(),
            Self::Run(error) => error.status_and_code(),
            Self::Webhook(error) => error.status_and_code(),
            Self::Containment(error) => error.status_and_code(),
            Self::Sink(error) => error.status_and_code(),
            Self::Approval(error) => error.status_and_code(),
        }
    }
}

impl RequestError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::Invalid(_) => (StatusCode::UNPROCESSABLE_ENTITY, ProblemCode::InvalidRequest),
            Self::Malformed(_) | Self::UnknownParameter { .. } => {
                (StatusCode::BAD_REQUEST, ProblemCode::InvalidRequest)
            }
            Self::TooSlow => (StatusCode::REQUEST_TIMEOUT, ProblemCode::InvalidRequest),
            Self::NoRoute => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::Removed { .. } | Self::Changed { .. } => {
                (StatusCode::PRECONDITION_FAILED, ProblemCode::Changed)
            }
            Self::AlreadyExists { .. } => {
                (StatusCode::PRECONDITION_FAILED, ProblemCode::AlreadyExists)
            }
            Self::TlsRequired => (StatusCode::BAD_REQUEST, ProblemCode::TlsRequired),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, ProblemCode::MethodNotAllowed),
            Self::TooLarge { .. } => (StatusCode::PAYLOAD_TOO_LARGE, ProblemCode::InvalidRequest),
            Self::IdempotencyKeyReused => (StatusCode::CONFLICT, ProblemCode::IdempotencyKeyReused),
        }
    }
}

impl PlatformError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, ProblemCode::Internal),
            Self::DatabaseAway | Self::NotReady => {
                (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::DatabaseUnavailable)
            }
            Self::DiskFull => (StatusCode::INSUFFICIENT_STORAGE, ProblemCode::DiskFull),
            Self::ObjectNotFound => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::LeaseLost => (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::Superseded),
            Self::ObjectDamaged { .. } => (StatusCode::CONFLICT, ProblemCode::Damaged),
            Self::StoreUnavailable => {
                (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::StoreUnavailable)
            }
        }
    }
}

impl AccessError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::TooManyAttempts => (StatusCode::TOO_MANY_REQUESTS, ProblemCode::TooManyAttempts),
            Self::ProviderRefused { .. }
            | Self::WrongSandboxToken
            | Self::SshKeyGone
            | Self::NoToken
            | Self::SignedOut
            | Self::BadToken
            | Self::LinkUsed
            | Self::UserRemoved
            | Self::UserSuspended
            | Self::AwaitsAdoption
            | Self::SignInFailed { .. }
            | Self::SignInExpired => (StatusCode::UNAUTHORIZED, ProblemCode::Unauthenticated),
            Self::ForeignHost
            | Self::ForeignPage
            | Self::Forbidden(_)
            | Self::NeedsApiKey
            | Self::NotOwn
            | Self::BrowserCannotInvite
            | Self::RoleChanged
            | Self::AccountMismatch
            | Self::EmailUnverified
            | Self::EmailUnknown { .. } => (StatusCode::FORBIDDEN, ProblemCode::Forbidden),
            Self::NoProvider => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
        }
    }
}

impl UserError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::NotFound { .. } => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::EmailTaken | Self::NameTaken { .. } => {
                (StatusCode::CONFLICT, ProblemCode::NameTaken)
            }
            Self::StillStopping { .. } => (StatusCode::CONFLICT, ProblemCode::StillStopping),
        }
    }
}

impl TeamError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::NotVisible { .. } | Self::NotFound { .. } => {
                (StatusCode::NOT_FOUND, ProblemCode::NotFound)
            }
            Self::NoMembership => (StatusCode::FORBIDDEN, ProblemCode::Forbidden),
            Self::NameTaken { .. } => (StatusCode::CONFLICT, ProblemCode::NameTaken),
            Self::NotEmpty { .. } => (StatusCode::CONFLICT, ProblemCode::InUse),
        }
    }
}

impl KeyError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::AlreadyApproved | Self::SshKeyTaken => {
                (StatusCode::CONFLICT, ProblemCode::KeyTaken)
            }
            Self::TokenNotFound | Self::SshKeyNotFound => {
                (StatusCode::NOT_FOUND, ProblemCode::NotFound)
            }
        }
    }
}

impl HostError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::BadEnrolmentToken | Self::NotEnrolled => {
                (StatusCode::UNAUTHORIZED, ProblemCode::Unauthenticated)
            }
            Self::NameTaken { .. } => (StatusCode::CONFLICT, ProblemCode::NameTaken),
            Self::NotFound { .. } => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::LinkVersion { .. } => (StatusCode::UPGRADE_REQUIRED, ProblemCode::LinkVersion),
            Self::Away(_) | Self::TransferBroke { .. } => {
                (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::HostOffline)
            }
            Self::InUse { .. } => (StatusCode::CONFLICT, ProblemCode::InUse),
            Self::WouldLoseData { .. } => (StatusCode::CONFLICT, ProblemCode::WouldLoseData),
        }
    }
}

impl QuotaError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::Exceeded { .. } | Self::CapSpent { .. } => {
                (StatusCode::CONFLICT, ProblemCode::OverQuota)
            }
        }
    }
}

impl PolicyError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::NotFound { .. } | Self::VersionNotFound { .. } => {
                (StatusCode::NOT_FOUND, ProblemCode::NotFound)
            }
            Self::Followed { .. } | Self::IsCeiling { .. } | Self::PresetInUse { .. } => {
                (StatusCode::CONFLICT, ProblemCode::InUse)
            }
            Self::PresetNotLearned { .. } => (StatusCode::CONFLICT, ProblemCode::NotLearned),
            Self::NoReverseForwarding | Self::CannotWiden { .. } => {
                (StatusCode::FORBIDDEN, ProblemCode::Forbidden)
            }
            Self::NotAdded { .. }
            | Self::CannotLift { .. }
            | Self::HostOutdated { .. }
            | Self::NoEffect(_)
            | Self::Restricted { .. }
            | Self::Denied { .. } => (StatusCode::CONFLICT, ProblemCode::NoEffect),
            Self::AboveCeiling { .. } => (StatusCode::CONFLICT, ProblemCode::AboveCeiling),
        }
    }
}

impl SecretError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::VariablesUnreadable
            | Self::CannotReseal(_)
            | Self::KeyNotShared
            | Self::Unreadable => (StatusCode::CONFLICT, ProblemCode::KeyMissing),
            Self::NotFound { .. } => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::RenewalFailed { .. } => {
                (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::Undelivered)
            }
            Self::NotGrantable { .. } | Self::Personal(_) => {
                (StatusCode::FORBIDDEN, ProblemCode::Forbidden)
            }
        }
    }
}

impl TemplateError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::BuildFailed(_) | Self::BadImage(_) => {
                (StatusCode::UNPROCESSABLE_ENTITY, ProblemCode::InvalidRequest)
            }
            Self::BeingBuilt { .. } | Self::JustReplaced => {
                (StatusCode::CONFLICT, ProblemCode::Busy)
            }
            Self::NotFound { .. } | Self::Deleted | Self::BuildNotFound => {
                (StatusCode::NOT_FOUND, ProblemCode::NotFound)
            }
            Self::NotBuilt { .. } => (StatusCode::CONFLICT, ProblemCode::NotBuilt),
            Self::Reserved { .. } => (StatusCode::FORBIDDEN, ProblemCode::Forbidden),
        }
    }
}

impl SessionError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::RecordingNotFound { .. } | Self::LoginNotFound { .. } | Self::NotFound { .. } => {
                (StatusCode::NOT_FOUND, ProblemCode::NotFound)
            }
            Self::NotHeld { .. } => (StatusCode::CONFLICT, ProblemCode::NotHeld),
            Self::Lost { .. } | Self::AlreadyDeleted { .. } | Self::NotRunning(_) => {
                (StatusCode::CONFLICT, ProblemCode::NotRunning)
            }
            Self::NotStopped { .. } => (StatusCode::CONFLICT, ProblemCode::NotStopped),
            Self::Ambiguous { .. } => (StatusCode::CONFLICT, ProblemCode::AmbiguousName),
            Self::Held { .. } => (StatusCode::CONFLICT, ProblemCode::NotAdopted),
            Self::PauseFailed { .. } | Self::CannotPause => {
                (StatusCode::CONFLICT, ProblemCode::PauseFailed)
            }
            Self::PausedByHost { .. } | Self::Overtaken { .. } | Self::ArchiveOvertaken => {
                (StatusCode::CONFLICT, ProblemCode::Superseded)
            }
            Self::StartFailed { .. } | Self::PoolFailed(_) => {
                (StatusCode::CONFLICT, ProblemCode::StartFailed)
            }
            Self::NameTaken { .. } | Self::NameTakenInTeam => {
                (StatusCode::CONFLICT, ProblemCode::NameTaken)
            }
        }
    }
}

impl PlacementError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::BudgetElsewhere { .. } => (StatusCode::CONFLICT, ProblemCode::Busy),
            Self::NoRoom { .. } | Self::TooLarge { .. } => {
                (StatusCode::CONFLICT, ProblemCode::NoCapacity)
            }
            Self::HostsOutdated { .. } | Self::NoHost { .. } => {
                (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::NoHost)
            }
        }
    }
}

impl SnapshotError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::Failed(_) => (StatusCode::CONFLICT, ProblemCode::SnapshotFailed),
            Self::NotFound { .. } | Self::Lost | Self::JustDeleted => {
                (StatusCode::NOT_FOUND, ProblemCode::NotFound)
            }
            Self::Ambiguous { .. } => (StatusCode::CONFLICT, ProblemCode::AmbiguousName),
            Self::Busy { .. } => (StatusCode::CONFLICT, ProblemCode::Busy),
            Self::NeededByRun { .. } => (StatusCode::CONFLICT, ProblemCode::InUse),
            Self::BeingUploaded => (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::Busy),
            Self::Damaged(_) => (StatusCode::CONFLICT, ProblemCode::Damaged),
            Self::LabelTaken { .. } => (StatusCode::CONFLICT, ProblemCode::NameTaken),
        }
    }
}

impl RestoreError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::Failed(_) => (StatusCode::CONFLICT, ProblemCode::RestoreFailed),
            Self::RunAtWork { .. } => (StatusCode::CONFLICT, ProblemCode::InUse),
            Self::NotOnHost { .. } | Self::BeingStopped { .. } => {
                (StatusCode::CONFLICT, ProblemCode::Busy)
            }
        }
    }
}

impl VolumeError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::NotFound { .. } => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::InUse { .. } | Self::JustTaken { .. } => {
                (StatusCode::CONFLICT, ProblemCode::InUse)
            }
            Self::NameTaken { .. } => (StatusCode::CONFLICT, ProblemCode::NameTaken),
        }
    }
}

impl GuestError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::DiskFull(_) | Self::ToolFailed(_) => {
                (StatusCode::CONFLICT, ProblemCode::FileError)
            }
            Self::CommandOverran | Self::StoppedListening | Self::Misbehaved { .. } => {
                (StatusCode::CONFLICT, ProblemCode::GuestError)
            }
            Self::NotFound(_) => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::PermissionDenied(_) => (StatusCode::CONFLICT, ProblemCode::PermissionDenied),
            Self::Refused(_) => (StatusCode::CONFLICT, ProblemCode::ExecRefused),
            Self::Outdated { .. } => (StatusCode::CONFLICT, ProblemCode::Unsupported),
            Self::Unreachable { .. } => {
                (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::SessionUnreachable)
            }
        }
    }
}

impl PreviewError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::NoPass => (StatusCode::UNAUTHORIZED, ProblemCode::Unauthenticated),
            Self::ForeignOrigin => (StatusCode::FORBIDDEN, ProblemCode::Forbidden),
            Self::NotHttp { .. } => (StatusCode::BAD_GATEWAY, ProblemCode::GuestError),
            Self::NotConfigured => (StatusCode::CONFLICT, ProblemCode::NoPreviews),
        }
    }
}

impl SandboxError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::NotFound
            | Self::ProcessNotFound
            | Self::TemplateNotFound
            | Self::WatcherNotFound
            | Self::Deleted => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::NotRunning { .. } => (StatusCode::BAD_GATEWAY, ProblemCode::NotRunning),
            Self::Unsupported => (StatusCode::NOT_IMPLEMENTED, ProblemCode::Unsupported),
            Self::NothingToDo(_) => (StatusCode::CONFLICT, ProblemCode::Already),
            Self::OutputLost { .. } | Self::ChangesLost => {
                (StatusCode::CONFLICT, ProblemCode::OverQuota)
            }
            Self::CommandTimedOut => (StatusCode::REQUEST_TIMEOUT, ProblemCode::TimedOut),
            Self::BadAnswer => (StatusCode::CONFLICT, ProblemCode::GuestError),
        }
    }
}

impl RunError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::StepFailed(_) => (StatusCode::UNPROCESSABLE_ENTITY, ProblemCode::InvalidRequest),
            Self::Purged | Self::SettingNotFound { .. } | Self::NotFound { .. } => {
                (StatusCode::NOT_FOUND, ProblemCode::NotFound)
            }
            Self::StillEnding { .. } | Self::Unsaved { .. } => {
                (StatusCode::CONFLICT, ProblemCode::Busy)
            }
            Self::PullRequestFailed(_) | Self::ForgeUnavailable(_) => {
                (StatusCode::CONFLICT, ProblemCode::PullRequestFailed)
            }
            Self::IssueNotAccepted { .. } => (StatusCode::CONFLICT, ProblemCode::IssueNotAccepted),
            Self::NotAtWork(_) => (StatusCode::CONFLICT, ProblemCode::NotRunning),
            Self::ScheduleNotFound { .. } => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::ScheduleBusy { .. } => (StatusCode::CONFLICT, ProblemCode::Busy),
            Self::PushAboveCeiling { .. } => (StatusCode::CONFLICT, ProblemCode::AboveCeiling),
            Self::NoWork(_) => (StatusCode::CONFLICT, ProblemCode::NoWork),
            Self::NoSession { .. } | Self::JobLost => {
                (StatusCode::CONFLICT, ProblemCode::NotRunning)
            }
            Self::Changed => (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::Superseded),
            Self::NameTaken { .. } => (StatusCode::CONFLICT, ProblemCode::NameTaken),
            Self::QueueFull { .. } => (StatusCode::CONFLICT, ProblemCode::QueueFull),
            Self::NotContinuable(_) => (StatusCode::CONFLICT, ProblemCode::NotContinuable),
        }
    }
}

impl WebhookError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::Undelivered(_) => (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::Undelivered),
            Self::NotFound { .. } => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
        }
    }
}

impl ContainmentError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::Quarantined { .. } | Self::Evidence { .. } => {
                (StatusCode::CONFLICT, ProblemCode::Quarantined)
            }
            Self::NoQuarantine { .. } | Self::NotQuarantined { .. } | Self::NoBlock { .. } => {
                (StatusCode::NOT_FOUND, ProblemCode::NotFound)
            }
            Self::Outranked { .. } | Self::OwnQuarantine => {
                (StatusCode::FORBIDDEN, ProblemCode::Forbidden)
            }
            Self::HostsAway(_) => (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::HostOffline),
            Self::Unconfirmed(_) => (StatusCode::CONFLICT, ProblemCode::NotContained),
        }
    }
}

impl ApprovalError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::NotFound { .. } => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
            Self::Settled { .. } => (StatusCode::CONFLICT, ProblemCode::Already),
            Self::AboveCeiling { .. } => (StatusCode::FORBIDDEN, ProblemCode::AboveCeiling),
            Self::Denied { .. } | Self::NoStandingRule => {
                (StatusCode::CONFLICT, ProblemCode::NoEffect)
            }
            Self::SessionsToken { .. } => (StatusCode::FORBIDDEN, ProblemCode::Forbidden),
        }
    }
}

impl SinkError {
    fn status_and_code(&self) -> StatusAndCode {
        match self {
            Self::Undelivered(_) | Self::Behind { .. } => {
                (StatusCode::SERVICE_UNAVAILABLE, ProblemCode::Undelivered)
            }
            Self::NotFound { .. } => (StatusCode::NOT_FOUND, ProblemCode::NotFound),
        }
    }
}
