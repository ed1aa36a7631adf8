//! Events, from where they happen to the server.

pub mod auditd;
mod follower;
pub(crate) mod pace;
pub(crate) mod shipper;
pub(crate) mod spool;

pub(crate) use follower::GuestAudit;
