//! The only way out of a VM.
//!
//! Egress runs as a process of its own, without privileges and confined to one folder, because it
//! reads what hostile guests send. The supervisor hands over sockets from inside each VM's network
//! namespace, so a session is identified by which socket accepted, and not by anything that the
//! guest says. The process keeps serving while the supervisor restarts. While the process is down,
//! nothing gets out.
//!
//! [`dns`] answers each name with a made-up address, and asks nobody for the real one.
//! [`tcp`] turns the address back into the name, asks the policy, and only then resolves and dials
//! the name. HTTPS is intercepted unless the policy passes it through, and [`http`] reads each
//! request.
//!
//! A module uses only the modules in the rows below its own.
//!
//! | Layer | Modules |
//! |---|---|
//! | The two processes | `handle` in the supervisor, and `service` in the egress process |
//! | What the two agree on | `control` |
//! | What the egress process may do | `confinement` |
//! | A session's tasks | [`tcp`], [`dns`], `rejections`, `deadline` |
//! | Requests | [`http`] |
//! | One connection | `connection` |
//! | One session | `session` |
//! | A session's parts | `upstream`, `certificates`, `questions`, `ledger`, `names`, `bandwidth`, `throttle` |
//! | Inputs | `rules`, `settings` |
//! | Basics | `error`, `logbook`, `memory`, `sockets` |

mod allowance;
mod bandwidth;
mod certificates;
mod ciphers;
mod confinement;
mod connection;
mod control;
mod deadline;
pub mod dns;
mod error;
mod handle;
pub mod http;
pub(crate) mod ledger;
pub(crate) mod logbook;
mod memory;
pub(crate) mod names;
mod questions;
mod rejections;
mod rules;
mod service;
mod session;
mod settings;
mod sockets;
pub mod tcp;
mod throttle;
mod upstream;

pub(crate) use self::handle::EgressHandle;
pub use self::{handle::system_resolvers, service::main};
