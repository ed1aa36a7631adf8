//! The few steps that need root. An ordinary user gets them through sudo.

use std::{ffi::OsStr, io::IsTerminal, process::Command};

use anyhow::{Result, anyhow, ensure};
use paddock_agent_host::platform::programs;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Call this before showing progress, since sudo may ask for a password.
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

/// Runs one of our own commands, and fails with its words alone.
pub async fn run(mut paddock: Command) -> Result<String> {
    let started = programs::Started::new(&mut paddock)?;
    started.finish(b"", std::time::Duration::from_secs(2 * 3600)).await.map_err(|error| {
        let text = error.to_string();
        anyhow!(text.split_once("paddock: ").map_or(&text[..], |(_, own)| own).to_owned())
    })
}
