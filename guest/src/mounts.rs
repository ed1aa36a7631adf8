//! Mounting and growing filesystems.

use std::{
    ffi::CString,
    fs::{self, File},
    io::{Seek, SeekFrom},
};

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags};

use crate::sys;

/// Mounts a session's disk or a volume. Zeroing inode tables would only turn holes on the host into data.
/// With `discard`, the host gets back the room of deleted files, if its Firecracker can pass that on.
pub fn mount_disk(target: &str, device: &str) -> Result<()> {
    mount_at(target, device, "ext4", "noinit_itable,discard")
}

pub fn mount_at(target: &str, source: &str, kind: &str, options: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    mount::mount(source, target, kind, MountFlags::empty(), CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {source} on {target}"))
}

pub fn bind_at(target: &str, source: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    mount::mount_bind(source, target).with_context(|| format!("cannot bind {source} on {target}"))
}

/// Grows a filesystem to fill its device. The host only lengthens the disk's file, since the host
/// never parses a filesystem that a guest could have written.
pub fn grow(device: &str, mount_point: &str) -> Result<()> {
    let bytes = File::open(device)?.seek(SeekFrom::End(0))?;
    let block_size = rustix::fs::statvfs(mount_point)?.f_bsize;
    Ok(sys::resize_ext4(&File::open(mount_point)?, bytes / block_size)?)
}
