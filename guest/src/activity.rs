//! Whether anything in the guest is at work. An agent that waits for a model uses no CPU and is not
//! idle, so what counts is that a process exists at all.

use std::{fs, path::Path};

const KERNEL_THREAD: u64 = 0x0020_0000;
/// Programs that only wait for others.
const FURNITURE: &[&str] = &["auditd", "containerd", "dockerd", "tmux: server"];
const SHELLS: &[&str] = &["ash", "bash", "dash", "fish", "sh", "zsh"];

pub fn has_jobs() -> bool {
    let Ok(entries) = fs::read_dir("/proc") else { return true };
    entries.flatten().any(|entry| {
        let pid = entry.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
        pid.is_some_and(|pid| pid != 1 && pid != std::process::id())
            && is_job(&entry.path()).unwrap_or(false)
    })
}

/// `None` for a process that has just ended.
fn is_job(process: &Path) -> Option<bool> {
    let stat = String::from_utf8_lossy(&fs::read(process.join("stat")).ok()?).into_owned();
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let [state, _, _, _, terminal, _, flags, ..] = rest.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    if state == "Z" || flags.parse::<u64>().ok()? & KERNEL_THREAD != 0 || FURNITURE.contains(&name)
    {
        return Some(false);
    }
    let group = fs::read_to_string(process.join("cgroup")).ok()?;
    if group.trim_end().ends_with(".service")
        && group.starts_with("0::/system.slice/")
        && !group.contains(crate::services::UNIT)
    {
        return Some(false);
    }
    // A shell at its prompt has a terminal and no script. What it runs is a process of its own.
    let arguments =
        fs::read(process.join("cmdline")).ok()?.iter().filter(|byte| **byte == 0).count();
    Some(!(SHELLS.contains(&name) && terminal != "0" && arguments == 1 && state == "S"))
}
