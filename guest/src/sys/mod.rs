//! The system calls that have no safe wrapper. All of the crate's `unsafe` is under this module.
#![allow(unsafe_code)]

pub mod fanotify;
pub mod spawn;

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, OwnedFd},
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

/// Credits the kernel with entropy, and makes that entropy the source of the very next random byte.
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

/// Has the clock run a little faster or slower until it has gained `micros`.
pub fn slew_clock(micros: i64) -> io::Result<()> {
    let delta = libc::timeval { tv_sec: micros / 1_000_000, tv_usec: micros % 1_000_000 };
    // SAFETY: the call reads `delta`, and with a null pointer writes nothing.
    match unsafe { libc::adjtime(&delta, std::ptr::null_mut()) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Shields this process from the out-of-memory killer, unless a container forbids that.
pub fn disable_oom_kill() {
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");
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

pub fn async_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}
