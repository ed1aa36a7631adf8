//! What a child does between `fork` and `exec`.

use std::{ffi::CString, io, os::unix::process::CommandExt, process::Command};

use rustix::{
    fs::{Mode, OFlags},
    process::{Gid, Resource, Rlimit, Signal, Uid},
    stdio, thread,
};

pub struct Login {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// Standard input becomes the controlling terminal.
    pub has_terminal: bool,
    pub login_id: LoginId,
    pub limits: Vec<(Resource, Rlimit)>,
}

/// Whether a child takes its user's id as its login id, which also starts an audit session.
#[derive(Clone, Copy, PartialEq)]
pub enum LoginId {
    /// The child keeps the agent's login id, which auditd ignores.
    Inherited,
    /// The child does not start without its own, since it would not be audited.
    Required,
    /// Someone else's kernel may refuse.
    IfPermitted,
}

impl LoginId {
    pub fn own(is_audited: bool) -> Self {
        if is_audited { Self::Required } else { Self::IfPermitted }
    }
}

/// Makes `command` start a session of its own as a user, as a login does.
pub fn as_login(command: &mut Command, login: Login) {
    let Login { uid, gid, groups, has_terminal, login_id, limits } = login;
    let id = uid.as_raw().to_string();
    let enter = move || {
        // The agent is shielded from the out-of-memory killer, and its children must not be.
        if let Ok(file) =
            rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())
        {
            let _ = rustix::io::write(file, b"0");
        }
        if !uid.is_root() {
            // Opening `/dev/stderr` checks who owns the pipe. This change is made before auditing starts.
            for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
                rustix::fs::fchown(stream, Some(uid), None)?;
            }
        }
        if login_id != LoginId::Inherited {
            let written = rustix::fs::open(c"/proc/self/loginuid", OFlags::WRONLY, Mode::empty())
                .and_then(|file| rustix::io::write(file, id.as_bytes()));
            if login_id == LoginId::Required {
                written?;
            }
        }
        for (resource, limit) in &limits {
            // A limit that the kernel refuses must not lock the user out.
            let _ = rustix::process::setrlimit(*resource, *limit);
        }
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(stdio::stdin())?;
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
