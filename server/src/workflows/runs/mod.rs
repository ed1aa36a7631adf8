//! Runs: a repository, an agent or a command, and an honest report.
//!
//! A run is a row that moves through a state [`machine`]. Whichever server holds the run's lease takes
//! the next step ([`driver`]). Every step can be taken again, and the work itself is a job that belongs
//! to the guest, so a server that dies costs only the seconds until another server takes over. The limits are
//! the host's to enforce, and the outcome is for [`judge`] to say.

pub mod artifacts;
mod author;
mod cancellation;
pub mod continuation;
mod deletion;
pub mod dependencies;
pub mod diff;
pub mod driver;
pub mod forge;
pub mod hold;
mod instructions;
mod judge;
mod locked;
pub mod log;
mod lookup;
mod machine;
mod outages;
mod progress;
mod protected;
pub mod purge;
pub mod queue;
pub mod receipt;
mod record;
mod remedies;
mod renewals;
mod reopen;
pub mod report;
mod request;
pub mod rerun;
mod retries;
mod run;
mod setback;
mod setup_access;
mod shortage;
pub mod start;
mod steps;
pub mod store;
mod task;
pub mod tell;
mod triage;
mod watch;

pub use self::{
    cancellation::{cancel, cancel_and_seal},
    deletion::{Expiry, delete_session, prepare_deletion, prepare_expiry},
    locked::ACTOR,
    lookup::{find, find_despite_quarantine, list},
    run::{StoredRun, wait},
    steps::save::lfs::archive as lfs_archive,
};
