//! The calls that have no safe wrapper. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::{io, os::fd::OwnedFd};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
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

const PAGE_BYTES: usize = 4096;

/// Gives a VM its one page of memory. The page is never freed.
pub fn give_page(vm: &VmFd, address: u64, content: [u8; PAGE_BYTES]) -> io::Result<()> {
    #[repr(C, align(4096))]
    struct Page([u8; PAGE_BYTES]);
    let region = kvm_userspace_memory_region {
        guest_phys_addr: address,
        memory_size: PAGE_BYTES as u64,
        userspace_addr: Box::into_raw(Box::new(Page(content))) as u64,
        ..Default::default()
    };
    // SAFETY: the page outlives the VM, and nothing else refers to the page.
    Ok(unsafe { vm.set_user_memory_region(region) }?)
}
