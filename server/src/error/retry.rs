//! The one place that says whether, and when, a failed operation is worth another try.

use super::{
    Error, ErrorKind,
    catalog::{HostError, QuotaError, TemplateError},
    containment::ContainmentError,
    platform::PlatformError,
    sessions::{PlacementError, SessionError},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    /// The same request would be refused again.
    Never,
    /// The cause passes by itself, as a restart of the database does.
    Soon,
    WhenHostIsBack,
    /// There is no room or quota, or something else must first get out of the way.
    WhenUnblocked,
    /// The object store or the server's disk takes no writes, and an admin must mend the storage.
    WhenStoreIsMended,
    /// The server has a fault, which an admin should hear of.
    WhenFaultIsMended,
}

impl Error {
    pub fn retry(&self) -> Retry {
        match self.kind() {
            ErrorKind::Placement(
                PlacementError::NoHost { .. } | PlacementError::HostsOutdated { .. },
            )
            | ErrorKind::Host(HostError::Away(_) | HostError::TransferBroke { .. }) => {
                Retry::WhenHostIsBack
            }
            ErrorKind::Placement(
                PlacementError::NoRoom { .. } | PlacementError::BudgetElsewhere { .. },
            )
            | ErrorKind::Quota(QuotaError::Exceeded { .. })
            | ErrorKind::Session(SessionError::Held { .. })
            | ErrorKind::Containment(ContainmentError::Quarantined { .. })
            | ErrorKind::Template(TemplateError::JustReplaced) => Retry::WhenUnblocked,
            ErrorKind::Platform(PlatformError::StoreUnavailable | PlatformError::DiskFull) => {
                Retry::WhenStoreIsMended
            }
            ErrorKind::Platform(PlatformError::Internal) => Retry::WhenFaultIsMended,
            _ if self.is_refusal() => Retry::Never,
            _ => Retry::Soon,
        }
    }

    pub fn is_database_away(&self) -> bool {
        *self.kind() == ErrorKind::Platform(PlatformError::DatabaseAway)
    }
}
