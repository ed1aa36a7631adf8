//! The system calls that have no safe wrapper. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
};

use rustix::{
    fs::{Mode, OFlags},
    process::{Gid, Signal, Uid},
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

/// Makes `command` end when this process does, so that killing a wrapper kills what it wraps.
pub fn dies_with_parent(command: &mut Command) -> &mut Command {
    let ask = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes only a system call, which is all that may happen after a fork.
    unsafe { command.pre_exec(ask) }
}

/// Holds each `execve` on the filesystems that it covers, until the call is allowed.
pub struct Fanotify(File);

impl Fanotify {
    pub fn open() -> io::Result<Self> {
        let flags =
            libc::FAN_CLASS_CONTENT | libc::FAN_REPORT_TID | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK;
        // SAFETY: the call takes no pointer.
        match unsafe { libc::fanotify_init(flags, (libc::O_RDONLY | libc::O_CLOEXEC) as u32) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and nothing else owns it.
            group => Ok(Self(unsafe { File::from_raw_fd(group) })),
        }
    }

    /// Covers the whole filesystem that holds `folder`.
    pub fn cover(&self, folder: &File) -> io::Result<()> {
        self.mark(libc::FAN_MARK_FILESYSTEM, folder)
    }

    /// Stops holding `program`, until the file is changed or leaves the kernel's cache.
    pub fn skip(&self, program: &File) -> io::Result<()> {
        self.mark(libc::FAN_MARK_IGNORED_MASK | libc::FAN_MARK_EVICTABLE, program)
    }

    fn mark(&self, flags: libc::c_uint, file: &File) -> io::Result<()> {
        let flags = libc::FAN_MARK_ADD | flags;
        let group = self.0.as_raw_fd();
        let events = libc::FAN_OPEN_EXEC_PERM;
        // SAFETY: the path may be null, and the descriptor is then what is marked.
        match unsafe {
            libc::fanotify_mark(group, flags, events, file.as_raw_fd(), std::ptr::null())
        } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// A thread that is being held, and the program that the thread is about to run.
    pub fn next(&self) -> io::Result<Option<(i32, File)>> {
        let mut bytes = [0; size_of::<libc::fanotify_event_metadata>()];
        match (&self.0).read_exact(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            read => read?,
        }
        // SAFETY: the sizes are equal, and every field of the structure is an integer.
        let event: libc::fanotify_event_metadata = unsafe { std::mem::transmute(bytes) };
        // SAFETY: the kernel has opened the descriptor for this event alone.
        Ok((event.fd >= 0).then(|| (event.pid, unsafe { File::from_raw_fd(event.fd) })))
    }

    pub fn allow(&self, program: &File) -> io::Result<()> {
        (&self.0)
            .write_all(&[program.as_raw_fd().to_ne_bytes(), libc::FAN_ALLOW.to_ne_bytes()].concat())
    }
}

impl AsFd for Fanotify {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
