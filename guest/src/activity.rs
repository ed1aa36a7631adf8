//! Whether anything in the guest is at work. A coding agent that waits for a model uses no CPU and is
//! not idle, so what counts is that a process exists at all.

use procfs::{
    ProcResult,
    process::{ProcState, Process, Stat, StatFlags},
};

use crate::services;

/// Daemons that only wait for other processes.
const IDLE_DAEMONS: &[&str] = &["auditd", "containerd", "dockerd", "tmux: server"];
const SHELLS: &[&str] = &["ash", "bash", "dash", "fish", "sh", "zsh"];

pub fn has_user_processes() -> bool {
    let Ok(processes) = procfs::process::all_processes() else { return true };
    let agent = rustix::process::getpid().as_raw_pid();
    processes
        .flatten()
        .filter(|process| process.pid != 1 && process.pid != agent)
        .any(|process| is_user_work(&process).unwrap_or(false))
}

/// Fails for a process that has just ended.
fn is_user_work(process: &Process) -> ProcResult<bool> {
    let stat = process.stat()?;
    let is_background = matches!(stat.state(), Ok(ProcState::Zombie))
        || StatFlags::from_bits_retain(stat.flags).contains(StatFlags::PF_KTHREAD)
        || IDLE_DAEMONS.contains(&stat.comm.as_str())
        || is_system_service(process)?
        || is_shell_at_prompt(process, &stat);
    Ok(!is_background)
}

/// Under systemd, users' commands are in the agent's own service.
fn is_system_service(process: &Process) -> ProcResult<bool> {
    Ok(process.cgroups()?.into_iter().any(|group| {
        group.hierarchy == 0
            && group.pathname.starts_with("/system.slice/")
            && group.pathname.ends_with(".service")
            && !group.pathname.contains(services::UNIT)
    }))
}

/// A shell at its prompt has a terminal and no script. A command that it runs is another process.
fn is_shell_at_prompt(process: &Process, stat: &Stat) -> bool {
    SHELLS.contains(&stat.comm.as_str())
        && stat.tty_nr != 0
        && matches!(stat.state(), Ok(ProcState::Sleeping))
        && process.cmdline().is_ok_and(|arguments| arguments.len() == 1)
}
