//! Root's access to folders that a jailed process can write to. A subverted VMM or egress process
//! could leave a symlink or a pipe there, to aim root at another file or to make root wait.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::FileTypeExt},
    path::Path,
};

use anyhow::{Result, ensure};
use rustix::fs::{Mode, OFlags};
use tokio::net::UnixStream;

/// Opens a file for reading, without following a symlink or waiting for a pipe's writer.
pub fn open_in_jail(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// Connects without following a symlink. `path` may be longer than the 108 bytes of a socket
/// address.
pub async fn connect_in_jail(path: &Path) -> Result<UnixStream> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let socket = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    ensure!(socket.metadata()?.file_type().is_socket(), "{} is not a socket", path.display());
    Ok(UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await?)
}
