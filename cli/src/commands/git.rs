//! Running git in a folder of this machine.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// No hook runs, and what a guest made is checked as a stranger's would be. A folder of a clone
/// can be laid out as a bare repository, whose configuration must not count.
const SETTINGS: [&str; 5] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=",
    "safe.bareRepository=explicit",
    "fetch.fsckObjects=true",
    "gc.auto=0",
];

pub fn command<A: AsRef<OsStr>>(folder: &Path, arguments: impl IntoIterator<Item = A>) -> Command {
    let mut command = Command::new("git");
    command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
    command.current_dir(folder).args(arguments).stdin(Stdio::null());
    command
}

pub fn finish(command: &mut Command) -> Result<String> {
    let done = command.output().context("cannot run git")?;
    ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(String::from_utf8_lossy(&done.stdout).trim_end().to_owned())
}

pub fn git<A: AsRef<OsStr>>(
    folder: &Path,
    arguments: impl IntoIterator<Item = A>,
) -> Result<String> {
    finish(&mut command(folder, arguments))
}

pub fn top_folder(within: &Path) -> Result<PathBuf> {
    git(within, ["rev-parse", "--show-toplevel"]).map(PathBuf::from)
}
