//! What a child does between `fork` and `exec`.

use std::{ffi::CString, io, os::unix::process::CommandExt, process::Command};

use rustix::{
    fs::{Mode, OFlags},
    process::{Gid, Signal, Uid},
    thread,
};

pub struct Login {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// Standard input becomes the controlling terminal.
    pub has_terminal: bool,
    /// Otherwise the child keeps the agent's login id, which auditd ignores.
    pub is_audited: bool,
}

/// Makes `command` start a session of its own as a user, as a login does.
pub fn as_login(command: &mut Command, login: Login) {
    let Login { uid, gid, groups, has_terminal, is_audited } = login;
    let login_id = is_audited.then(|| uid.as_raw().to_string());
    let enter = move || {
        // The agent is shielded from the out-of-memory killer, and its children must not be.
        if let Ok(file) =
            rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())
        {
            let _ = rustix::io::write(file, b"0");
        }
        if let Some(id) = &login_id {
            let file = rustix::fs::open(c"/proc/self/loginuid", OFlags::WRONLY, Mode::empty())?;
            rustix::io::write(file, id.as_bytes())?;
        }
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        // A forked child has one thread, so these calls change the whole process.
        thread::set_thread_groups(&groups)?;
        thread::set_thread_gid(gid)?;
        // Staying root is no change of privilege, and must not be audited as a change.
        if uid.is_root() { Ok(()) } else { Ok(thread::set_thread_uid(uid)?) }
    };
    // SAFETY: the closure makes only system calls, which is all that may happen after a fork.
    unsafe { command.pre_exec(enter) };
}

/// Makes `command` run with `root` as its root folder.
pub fn in_chroot(command: &mut Command, root: &str) -> io::Result<()> {
    let root = CString::new(root)?;
    let enter = move || {
        rustix::process::chroot(root.as_c_str())?;
        Ok(rustix::process::chdir(c"/")?)
    };
    // SAFETY: the closure makes only system calls, which is all that may happen after a fork.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

/// Makes `command` end when this process does, so that killing a wrapper kills what it wraps.
pub fn kill_with_parent(command: &mut Command) -> &mut Command {
    let ask = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes only a system call, which is all that may happen after a fork.
    unsafe { command.pre_exec(ask) }
}
