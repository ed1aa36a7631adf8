//! What happens inside a guest, from its auditd's log to events in the spool.

pub mod auditd;
mod follower;
mod shortage;
mod watchdog;

pub(crate) use follower::GuestAudit;
