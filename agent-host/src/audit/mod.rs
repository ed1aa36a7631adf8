//! Events, from where they happen to the server.

pub mod auditd;
mod follower;
mod line;
pub(crate) mod pace;
mod patience;
pub(crate) mod shipper;
pub(crate) mod spool;

pub(crate) use follower::GuestAudit;
