//! Installs the trust in a guest whose running agent is too old to do so.
//!
//! Such an agent lives on in paused sessions and in snapshots. The host has the old agent write this
//! program into [`LENT_AGENT`](paddock_protocol::guest::LENT_AGENT), and run the copy as root.

use std::{
    fs::{self, File},
    io::Read,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, anyhow, ensure};
use paddock_protocol::guest::RETROFITTED;

use super::{authorities::Authorities, containers, exec_hook, system};
use crate::{auditd, program, sys};

/// The old agent counts any process outside a service as a job, so the session would never be idle.
const SERVICE_GROUP: &str = "/sys/fs/cgroup/system.slice/paddock-trust.service";
const LOCK_FILE: &str = "/run/paddock/watching-launches";

pub fn run() -> Result<()> {
    auditd::exempt_self()?;
    let authorities = Authorities::installed()?;
    super::install(&authorities.pem)?;
    containers::inject_into_running(&authorities);
    if Path::new("/run/systemd/system").exists() {
        Command::new("systemctl").arg("set-environment").args(system::assignments()).status()?;
    }
    spawn_exec_hook()?;
    Ok(fs::write(RETROFITTED, "")?)
}

fn spawn_exec_hook() -> Result<()> {
    let mut command = program::command();
    command.arg("watch-launches").env_clear().current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut output = command.spawn()?.stdout.context("no output pipe")?;
    ensure!(output.read(&mut [0])? == 1, "cannot watch for Java and Chromium");
    Ok(())
}

/// Prints a line once launches are watched, by this process or by an earlier attempt's.
pub fn run_exec_hook() -> Result<()> {
    let lock = File::create(LOCK_FILE)?;
    if lock.try_lock().is_err() {
        println!();
        return Ok(());
    }
    rustix::process::setsid()?;
    sys::disable_oom_kill();
    if Path::new("/sys/fs/cgroup/cgroup.procs").exists() {
        let _ = fs::create_dir_all(SERVICE_GROUP);
        let _ = fs::write(format!("{SERVICE_GROUP}/cgroup.procs"), "0");
    }
    let watcher = exec_hook::start()?;
    println!();
    watcher.join().map_err(|_| anyhow!("the watcher has crashed"))
}
