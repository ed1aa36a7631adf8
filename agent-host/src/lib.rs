//! All that happens on a host.
//!
//! Two processes run here. The [`supervisor`] is root: it follows the server's intents, and owns
//! VMs and storage. The [`egress`] process has no privileges, and is the only thing that reads a
//! guest's network traffic. VMs depend on neither to keep running.
//!
//! ```text
//! state_dir/
//!   identity.json      this host's id and secret
//!   authority.json     the CA with which it intercepts TLS
//!   sessions/ID/       what the server wants of a session, and what has happened to it
//!   spool/             events that the server has not stored yet
//!   egress/            the egress process's root folder, with a spool of its own
//!   store/             a filesystem with reflinks: images, snapshots, volumes and disks
//! ```

pub mod audit;
pub mod config;
mod deadlines;
pub mod egress;
pub mod images;
mod link;
mod network;
pub mod process;
pub mod programs;
mod records;
mod sessions;
pub mod snapshots;
pub mod store;
pub mod supervisor;
mod sys;
mod templates;
mod transfer;
pub mod vm;
mod volumes;

/// Locks state that no panic can leave half-changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The same cases on every run, so that a red build is never bad luck.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
