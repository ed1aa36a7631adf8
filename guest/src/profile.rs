//! Keeps a session's `PATH` in login shells, whose `/etc/profile` replaces that variable.

use anyhow::Result;

use crate::{atomic_file, toolbox};

/// Holds the `PATH` that a process was given, unless that is the default.
pub const CHOSEN_PATH: &str = "PADDOCK_PATH";
/// Comes after a template's own `PATH`, and before the scripts that add to `PATH`.
const SCRIPT: &str = "/etc/profile.d/01-paddock-path.sh";

pub fn configure() -> Result<()> {
    let programs = toolbox::PROGRAMS;
    let script = format!("export PATH=\"${{{CHOSEN_PATH}:-$PATH}}:{programs}\"\n");
    atomic_file::replace(SCRIPT, script, 0o644)
}
