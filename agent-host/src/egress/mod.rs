//! The only way out of a VM.
//!
//! This runs as a process of its own, without privileges and confined to one folder, because it
//! reads what hostile guests send. The supervisor hands it sockets from inside each VM's network
//! namespace, so a session is identified by which socket accepted and not by anything it says. It
//! keeps serving while the supervisor restarts. While it is down, nothing gets out.
//!
//! A guest's lookups never leave the host: [`dns`] answers each name with a made-up address, and
//! [`tcp`] turns that back into the name, asks the policy, and only then resolves and dials it.
//! HTTPS is intercepted unless the policy passes it through, and [`http`] reads each request.

mod bandwidth;
mod certificates;
mod connection;
mod control;
mod deadline;
pub mod dns;
mod error;
mod handle;
pub mod http;
pub(crate) mod ledger;
pub(crate) mod names;
mod rejections;
mod rules;
mod service;
mod session;
mod settings;
mod sockets;
pub mod tcp;
mod upstream;

pub(crate) use self::handle::Egress;
pub use self::{handle::system_resolvers, service::main};
