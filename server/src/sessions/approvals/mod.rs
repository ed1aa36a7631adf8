//! Requests that wait for a person. [`paddock_protocol::approval`] has the way from the guest and back.
//!
//! ```text
//!                            ┌─> approved ─> used, once
//! a host's report ─> pending ┼─> refused
//!                            ├─> expired
//!                            └─> withdrawn, with its session or its run
//! ```
//!
//! Whoever changes a row holds the lock of its session, so an approval leaves `pending` once.

pub mod answer;
pub mod held_keys;
pub mod intake;
pub mod list;
pub mod store;
