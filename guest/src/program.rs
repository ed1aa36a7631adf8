//! Running this program again, as a tool or as the wrapper of a container runtime.

use std::{path::Path, process::Command};

use paddock_protocol::guest::LENT_AGENT;

/// Where the agent is found once the session's disk is the root.
pub const FOLDER: &str = "/run/paddock/agent";
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A copy that retrofits an older guest must name itself, since [`FOLDER`] holds the older agent.
pub fn path() -> String {
    let is_retrofit =
        std::env::args_os().next().is_some_and(|own| Path::new(&own).starts_with(LENT_AGENT));
    format!("{}/paddock-guest", if is_retrofit { LENT_AGENT } else { FOLDER })
}

pub fn command() -> Command {
    Command::new(path())
}
