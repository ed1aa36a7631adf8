//! All that happens on a host.
//!
//! Two processes run here. The [`supervisor`] is root: it follows the server's intents, and owns
//! VMs and storage. The [`egress`] process has no privileges, and is the only thing that reads a
//! guest's network traffic. VMs depend on neither to keep running.
//!
//! A module uses only the modules in the rows below its own.
//!
//! | Layer | Module | Holds |
//! |---|---|---|
//! | Entrances | [`supervisor`] | The root process's start and stop |
//! | | `link` | The connections to the servers |
//! | Sessions | `sessions` | Intents, reports, and the worker that converges each session |
//! | Around a VM | [`audit`] | The guest's audit log, read into events |
//! | | [`egress`] | The proxy and the resolver, and the supervisor's handle on their process |
//! | VMs | [`vm`] | Starting, adopting and clearing a VM; Firecracker |
//! | Resources | [`network`] | Namespaces and nftables |
//! | | [`images`] | The kernel, the built-in templates and Firecracker's programs |
//! | | [`storage`] | Disks, snapshots and volumes |
//! | | `spool` | Events on their way to a server |
//! | Platform | [`config`], [`platform`] | `host.toml`; files, processes and time |
//!
//! ```text
//! state_dir/
//!   identity.json      this host's id and secret
//!   authority.json     the CA with which it intercepts TLS
//!   runs.json          how often the supervisor has started, with a copy in runs-copy.json
//!   sessions/ID/       what the server wants of a session, and what has happened to it
//!   spool/             events that the server has not stored yet
//!   egress/            the egress process's root folder, with a spool of its own
//!   store/             a filesystem with reflinks: images, snapshots, volumes and disks
//! ```

pub mod audit;
pub mod config;
pub mod egress;
pub mod images;
mod link;
pub mod network;
pub mod platform;
mod sessions;
mod spool;
pub mod storage;
pub mod supervisor;
pub mod vm;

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
