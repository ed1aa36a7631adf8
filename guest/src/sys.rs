//! The system calls that have no safe wrapper. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, OsStr},
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    path::{Path, PathBuf},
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

/// Has glibc look up hosts in `/etc/hosts` and DNS, whatever the image's `nsswitch.conf` says. Any
/// other source is a shared library, which a static program cannot load safely.
pub fn use_builtin_resolver() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                sources: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: both strings end in NUL, and are never freed.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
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

fn fanotify_init(flags: libc::c_uint) -> io::Result<File> {
    let for_events = (libc::O_RDONLY | libc::O_CLOEXEC) as u32;
    // SAFETY: the call takes no pointer.
    match unsafe { libc::fanotify_init(flags | libc::FAN_CLOEXEC, for_events) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        group => Ok(unsafe { File::from_raw_fd(group) }),
    }
}

fn fanotify_mark(group: &File, flags: libc::c_uint, events: u64, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let flags = libc::FAN_MARK_ADD | flags;
    // SAFETY: the path ends in NUL, and outlives the call.
    match unsafe {
        libc::fanotify_mark(group.as_raw_fd(), flags, events, libc::AT_FDCWD, path.as_ptr())
    } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Holds each `execve` on the filesystems that it covers, until the call is allowed.
pub struct Fanotify(File);

impl Fanotify {
    pub fn open() -> io::Result<Self> {
        fanotify_init(libc::FAN_CLASS_CONTENT | libc::FAN_REPORT_TID | libc::FAN_NONBLOCK).map(Self)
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

/// Holds each opening of the files that it watches, to have the kernel audit that system call.
pub struct AuditedOpens(Fanotify);

impl AuditedOpens {
    pub fn open() -> io::Result<Self> {
        Ok(Self(Fanotify(fanotify_init(libc::FAN_CLASS_CONTENT | libc::FAN_ENABLE_AUDIT)?)))
    }

    /// Lasts for as long as the file exists, under any name.
    pub fn watch(&self, file: &Path) -> io::Result<()> {
        fanotify_mark(&self.0.0, 0, libc::FAN_OPEN_PERM, file)
    }

    /// Waits for one opening, and lets it go ahead.
    pub fn audit_next(&self) -> io::Result<()> {
        let Some((_, file)) = self.0.next()? else { return Ok(()) };
        let verdict = libc::FAN_ALLOW | libc::FAN_AUDIT;
        (&self.0.0).write_all(&[file.as_raw_fd().to_ne_bytes(), verdict.to_ne_bytes()].concat())
    }
}

/// Reports each name that appears on one filesystem, whether a file is made or moved there.
pub struct NewNames {
    group: File,
    /// Any file of that filesystem, for opening the kernel's handles.
    anchor: File,
}

impl NewNames {
    pub fn on_filesystem_of(folder: &Path) -> io::Result<Self> {
        let group = fanotify_init(libc::FAN_CLASS_NOTIF | libc::FAN_REPORT_DFID_NAME)?;
        let events = libc::FAN_CREATE | libc::FAN_MOVED_TO;
        fanotify_mark(&group, libc::FAN_MARK_FILESYSTEM, events, folder)?;
        Ok(Self { group, anchor: File::open(folder)? })
    }

    /// Waits for some names, and gives `found` a passing path for each that `is_wanted`. Returns
    /// false if the kernel has dropped some.
    pub fn read(
        &self,
        is_wanted: impl Fn(&OsStr) -> bool,
        found: impl Fn(&Path),
    ) -> io::Result<bool> {
        let mut buffer = [0; 16 * 1024];
        let length = (&self.group).read(&mut buffer)?;
        let mut events = &buffer[..length];
        let mut is_complete = true;
        while let Some(length) = events.first_chunk().copied().map(u32::from_ne_bytes)
            && let Some((event, rest)) = events.split_at_checked(length as usize)
        {
            events = rest;
            match handle_and_name(event) {
                // The event for an overflow has neither.
                None => is_complete = false,
                Some((handle, name)) if is_wanted(name) => {
                    if let Some(folder) = self.open_folder(handle) {
                        let path = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
                        found(&path.join(name));
                    }
                }
                Some(_) => {}
            }
        }
        Ok(is_complete)
    }

    /// `None` if the folder has been removed since.
    fn open_folder(&self, handle: &[u8]) -> Option<OwnedFd> {
        let flags = libc::O_PATH | libc::O_CLOEXEC;
        // SAFETY: `handle` is a whole `struct file_handle`, which the kernel only copies.
        let folder = unsafe {
            libc::syscall(
                libc::SYS_open_by_handle_at,
                self.anchor.as_raw_fd(),
                handle.as_ptr(),
                flags,
            )
        };
        // SAFETY: the descriptor is new, and nothing else owns it.
        (folder >= 0).then(|| unsafe { OwnedFd::from_raw_fd(folder as i32) })
    }
}

/// After its two headers an event has its folder's `struct file_handle`, and then a name.
fn handle_and_name(event: &[u8]) -> Option<(&[u8], &OsStr)> {
    /// The handle's length and type.
    const HANDLE_HEADER_BYTES: usize = 8;
    let headers =
        size_of::<libc::fanotify_event_metadata>() + size_of::<libc::fanotify_event_info_fid>();
    let rest = event.get(headers..)?;
    let length = u32::from_ne_bytes(*rest.first_chunk()?) as usize;
    let (handle, name) = rest.split_at_checked(HANDLE_HEADER_BYTES + length)?;
    Some((handle, OsStr::from_bytes(CStr::from_bytes_until_nul(name).ok()?.to_bytes())))
}
