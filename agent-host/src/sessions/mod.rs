//! The sessions on this host.
//!
//! ```text
//! server --intent--> registry --> monitor: saves the intent --> worker: plan, step, plan, ...
//!    ^                            and restarts the worker          |
//!    +------------------------- reports <--------------------------+
//! ```
//!
//! An intent is saved before anything acts on it. Each session's worker has its own thread, so a
//! worker that waits for the disk delays no other session. A session that the server stops
//! mentioning is left alone: only an explicit delete or release removes a disk.

mod activity;
pub mod capture;
mod facts;
mod host;
mod housekeeping;
mod monitor;
mod plan;
mod record_store;
mod registry;
mod reports;
mod templates;
mod usage;
mod worker;

pub use self::{
    host::Host, record_store::RecordStore, registry::Sessions, reports::Reports,
    templates::Templates,
};
