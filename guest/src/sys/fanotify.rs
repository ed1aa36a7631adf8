//! The agent's three uses of fanotify: holding `execve`, auditing `open`, and seeing new files.

use std::{
    ffi::{CStr, CString, OsStr},
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

struct Group(File);

enum Marked<'a> {
    Path(&'a Path),
    File(&'a File),
}

impl Group {
    fn new(flags: libc::c_uint) -> io::Result<Self> {
        let for_events = (libc::O_RDONLY | libc::O_CLOEXEC) as u32;
        // SAFETY: the call takes no pointer.
        match unsafe { libc::fanotify_init(flags | libc::FAN_CLOEXEC, for_events) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and nothing else owns it.
            group => Ok(Self(unsafe { File::from_raw_fd(group) })),
        }
    }

    fn mark(&self, flags: libc::c_uint, events: u64, marked: Marked<'_>) -> io::Result<()> {
        let (descriptor, path) = match marked {
            Marked::Path(path) => {
                (libc::AT_FDCWD, Some(CString::new(path.as_os_str().as_bytes())?))
            }
            Marked::File(file) => (file.as_raw_fd(), None),
        };
        let pointer = path.as_deref().map_or(std::ptr::null(), CStr::as_ptr);
        let flags = libc::FAN_MARK_ADD | flags;
        // SAFETY: the path ends in NUL and outlives the call. If it is null, the descriptor is marked.
        match unsafe { libc::fanotify_mark(self.0.as_raw_fd(), flags, events, descriptor, pointer) }
        {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// The id of a thread or process that is being held, and the file that it wants to open.
    fn next_permission_event(&self) -> io::Result<Option<(i32, File)>> {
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

    fn respond(&self, file: &File, verdict: u32) -> io::Result<()> {
        (&self.0).write_all(&[file.as_raw_fd().to_ne_bytes(), verdict.to_ne_bytes()].concat())
    }
}

/// Holds each `execve` on the filesystems that it watches, until the call is allowed.
pub struct ExecGate(Group);

impl ExecGate {
    pub fn open() -> io::Result<Self> {
        Group::new(libc::FAN_CLASS_CONTENT | libc::FAN_REPORT_TID | libc::FAN_NONBLOCK).map(Self)
    }

    pub fn watch_filesystem_of(&self, folder: &File) -> io::Result<()> {
        self.0.mark(libc::FAN_MARK_FILESYSTEM, libc::FAN_OPEN_EXEC_PERM, Marked::File(folder))
    }

    /// Stops holding `program`, until the file is changed or leaves the kernel's cache.
    pub fn ignore(&self, program: &File) -> io::Result<()> {
        let flags = libc::FAN_MARK_IGNORED_MASK | libc::FAN_MARK_EVICTABLE;
        self.0.mark(flags, libc::FAN_OPEN_EXEC_PERM, Marked::File(program))
    }

    /// A thread that is being held, and the program that the thread is about to run.
    pub fn next(&self) -> io::Result<Option<(i32, File)>> {
        self.0.next_permission_event()
    }

    pub fn allow(&self, program: &File) -> io::Result<()> {
        self.0.respond(program, libc::FAN_ALLOW)
    }
}

impl AsFd for ExecGate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

/// Holds each opening of the files that it watches, to have the kernel audit that system call.
pub struct OpenAuditor(Group);

impl OpenAuditor {
    pub fn open() -> io::Result<Self> {
        Group::new(libc::FAN_CLASS_CONTENT | libc::FAN_ENABLE_AUDIT).map(Self)
    }

    /// The watch lasts for as long as the file exists, under any name.
    pub fn watch(&self, file: &Path) -> io::Result<()> {
        self.0.mark(0, libc::FAN_OPEN_PERM, Marked::Path(file))
    }

    /// Waits for one opening, and lets it go ahead.
    pub fn audit_next(&self) -> io::Result<()> {
        let Some((_, file)) = self.0.next_permission_event()? else { return Ok(()) };
        self.0.respond(&file, libc::FAN_ALLOW | libc::FAN_AUDIT)
    }
}

/// Reports each name that appears on one filesystem, whether a file is made or moved there.
pub struct CreationWatcher {
    group: Group,
    /// Any file of that filesystem, for opening the kernel's handles.
    anchor: File,
}

impl CreationWatcher {
    pub fn on_filesystem_of(folder: &Path) -> io::Result<Self> {
        let group = Group::new(libc::FAN_CLASS_NOTIF | libc::FAN_REPORT_DFID_NAME)?;
        let events = libc::FAN_CREATE | libc::FAN_MOVED_TO;
        group.mark(libc::FAN_MARK_FILESYSTEM, events, Marked::Path(folder))?;
        Ok(Self { group, anchor: File::open(folder)? })
    }

    /// Waits for some names, and calls `found` for each name that `is_wanted`, with a path that is
    /// valid only during that call. Returns false if the kernel has dropped events.
    pub fn read(
        &self,
        is_wanted: impl Fn(&OsStr) -> bool,
        found: impl Fn(&Path),
    ) -> io::Result<bool> {
        let mut buffer = [0; 16 * 1024];
        let length = (&self.group.0).read(&mut buffer)?;
        let mut events = &buffer[..length];
        let mut is_complete = true;
        while let Some(length) = events.first_chunk().copied().map(u32::from_ne_bytes)
            && let Some((event, rest)) = events.split_at_checked(length as usize)
        {
            events = rest;
            match handle_and_name(event) {
                // The event for an overflow has no handle and no name.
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
