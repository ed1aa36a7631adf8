//! The few steps that need root. An ordinary user runs them through sudo.

use std::{
    ffi::OsStr,
    io::IsTerminal,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use paddock_agent_host::platform::programs;
use tokio::time::timeout;

use crate::daemon::fatal_message;

/// Long enough to build an image from a slow mirror.
const RUN_TIMEOUT: Duration = Duration::from_secs(2 * 3600);

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A command that runs as root. Make it before showing progress, since sudo may ask for a password.
pub fn command(program: impl AsRef<OsStr>, purpose: &str) -> Result<Command> {
    if is_root() {
        return Ok(Command::new(program));
    }
    let mut ask = programs::command("sudo");
    if !std::io::stdin().is_terminal() {
        ask.arg("--non-interactive");
    }
    let granted = ask.arg("true").status().is_ok_and(|status| status.success());
    ensure!(granted, "root is needed to {purpose}, and sudo did not grant it. Run this as root");
    let mut sudo = programs::command("sudo");
    sudo.arg("--non-interactive").arg(program);
    Ok(sudo)
}

/// `paddock host …` as root.
pub fn host_command(arguments: &[&str], purpose: &str) -> Result<Command> {
    let mut paddock = command(std::env::current_exe()?, purpose)?;
    paddock.arg("host").args(arguments);
    Ok(paddock)
}

/// Runs a `paddock` command, and returns its output. A failure reads as if this process had failed.
pub async fn run(paddock: Command) -> Result<String> {
    let mut paddock = tokio::process::Command::from(paddock);
    let output = timeout(RUN_TIMEOUT, paddock.stdin(Stdio::null()).kill_on_drop(true).output())
        .await
        .with_context(|| format!("paddock did not finish within {} s", RUN_TIMEOUT.as_secs()))?
        .context("cannot start paddock")?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    match fatal_message(&stderr) {
        Some(message) => bail!("{}", message.trim()),
        None => bail!("paddock failed ({}): {}", output.status, programs::last_lines(&stderr, 10)),
    }
}
