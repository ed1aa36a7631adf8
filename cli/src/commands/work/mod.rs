//! `work` and `sync`: a folder of this machine, and a session that has a copy of it.
//!
//! `paddock_sync` decides what becomes of the files. The modules here give it a connection, and
//! speak to the person.

mod commits;
mod create;
mod link;
mod pipes;
mod record;
mod report;
mod review;
mod setup;
mod start;
mod sync;
mod terminal;
mod watch;

pub use self::{start::Work, sync::SyncFolder};
