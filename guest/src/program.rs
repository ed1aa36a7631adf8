//! Running this program again, with its own C library.

use std::{path::Path, process::Command};

use paddock_protocol::guest::LENT_AGENT;

/// Where the agent and its C library are found once the session's disk is the root.
pub const FOLDER: &str = "/run/paddock/agent";
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

fn words() -> [String; 4] {
    let is_lent =
        std::env::args_os().next().is_some_and(|own| Path::new(&own).starts_with(LENT_AGENT));
    let folder = if is_lent { LENT_AGENT } else { FOLDER };
    [
        format!("{folder}/ld.so"),
        "--library-path".to_owned(),
        folder.to_owned(),
        format!("{folder}/paddock-guest"),
    ]
}

pub fn command() -> Command {
    let [loader, arguments @ ..] = words();
    let mut command = Command::new(loader);
    command.args(arguments);
    command
}

/// The same command, for a script or a unit.
pub fn command_line() -> String {
    words().join(" ")
}
