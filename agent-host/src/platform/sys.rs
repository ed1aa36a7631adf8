//! The calls that have no safe wrapper. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::{io, os::fd::OwnedFd};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::io::{Interest, unix::AsyncFd};

/// Moves the calling thread into a new network namespace.
pub fn unshare_network() -> io::Result<()> {
    // SAFETY: the call is unsafe only when it unshares the table of file descriptors, and `NEWNET`
    // does not.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?)
}

pub fn readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}
