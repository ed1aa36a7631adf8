//! The system calls that have no safe wrapper. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
};

use rustix::{
    fs::{Mode, OFlags},
    process::{Gid, Uid},
    thread,
};
use tokio::io::{Interest, unix::AsyncFd};

fn ioctl<T>(file: &File, request: libc::Ioctl, argument: &T) -> io::Result<()> {
    // SAFETY: both callers pass the structure that their request reads, and neither request writes.
    match unsafe { libc::ioctl(file.as_raw_fd(), request, std::ptr::from_ref(argument)) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Grows the mounted ext4 filesystem that holds `folder`.
pub fn resize_ext4(folder: &File, blocks: u64) -> io::Result<()> {
    const EXT4_IOC_RESIZE_FS: libc::Ioctl = libc::_IOW::<u64>(b'f' as u32, 16);
    ioctl(folder, EXT4_IOC_RESIZE_FS, &blocks)
}

/// Credits the kernel with entropy, and makes it the source of the very next random byte.
pub fn reseed(entropy: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; 32],
    }
    const RNDADDENTROPY: libc::Ioctl = libc::_IOW::<[libc::c_int; 2]>(b'R' as u32, 3);
    const RNDRESEEDCRNG: libc::Ioctl = libc::_IO(b'R' as u32, 7);
    let device = File::open("/dev/urandom")?;
    ioctl(&device, RNDADDENTROPY, &PoolInfo { bits: 256, length: 32, bytes: entropy })?;
    ioctl(&device, RNDRESEEDCRNG, &())
}

/// Makes `command` run with `root` as its root folder.
pub fn chrooted(command: &mut Command, root: &str) -> io::Result<()> {
    let root = CString::new(root)?;
    let enter = move || {
        rustix::process::chroot(root.as_c_str())?;
        Ok(rustix::process::chdir(c"/")?)
    };
    // SAFETY: the closure makes only system calls, which is all that may happen after a fork.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

/// Makes `command` start a session of its own as this user, as a login does. With `terminal`, its
/// standard input becomes its controlling terminal. Unless `audited`, it is exempt as the agent is.
pub fn logged_in(
    command: &mut Command,
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    terminal: bool,
    audited: bool,
) {
    let login_id = (audited && crate::auditd::is_on()).then(|| uid.as_raw().to_string());
    let enter = move || {
        // The agent is shielded from the out-of-memory killer. What it starts must not be.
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
        if terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        // A forked child has one thread, so these change the whole process.
        thread::set_thread_groups(&groups)?;
        thread::set_thread_gid(gid)?;
        // Staying root is no change of privilege, and must not be recorded as one.
        if uid.is_root() { Ok(()) } else { Ok(thread::set_thread_uid(uid)?) }
    };
    // SAFETY: the closure makes only system calls, which is all that may happen after a fork.
    unsafe { command.pre_exec(enter) };
}

pub fn readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}
