//! The times and modes of what a copy writes.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT};

/// All of the owner's permissions.
pub const OWNER: u32 = 0o700;

/// `seconds` is as a tar has it. A link gets the time itself, and is not followed.
pub fn set_modified(path: &Path, seconds: u64) -> io::Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: seconds.cast_signed(), tv_nsec: 0 },
    };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Makes a read-only folder of this user's writable. Returns the mode to put back, if there is one.
pub fn unlock(folder: &Path) -> io::Result<Option<u32>> {
    let metadata = fs::metadata(folder)?;
    let mode = metadata.mode() & 0o7777;
    if mode & OWNER == OWNER || metadata.uid() != rustix::process::geteuid().as_raw() {
        return Ok(None);
    }
    set_mode(folder, mode | OWNER).map(|()| Some(mode))
}
