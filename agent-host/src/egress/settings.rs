//! What the supervisor and the egress process agree on before the process starts.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::config;

pub const SETTINGS: &str = "egress-settings.json";
pub const SOCKET: &str = "egress.sock";
/// The process's root folder, under the host's state.
pub const HOME: &str = "egress";
pub const SPOOL: &str = "spool";

/// All that the process is told at its start. When any setting changes, the process is replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub uid: u32,
    pub network: config::Egress,
    /// Where `network.proxy` is.
    pub proxy: Option<SocketAddr>,
    pub operators_cas: String,
    /// The machine's `/etc/hosts`.
    pub hosts: String,
    /// Tells one build of the program from another.
    pub program: String,
}
