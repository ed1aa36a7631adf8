//! A pause or a restore breaks the guest's connections to the outside, and a program that is only reading would never
//! find out. One keepalive probe on each connection brings the host's reset, and harms no connection that is alive.

use std::{collections::HashMap, fs, net::SocketAddr, os::fd::OwnedFd, thread, time::Duration};

use rustix::{
    net::{getpeername, sockopt},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

/// The least that the kernel takes.
const PROBE_AFTER: Duration = Duration::from_secs(1);

/// Returns at once. Each socket gets its own settings back after its probe.
pub fn probe_all() {
    let _ = thread::Builder::new().spawn(|| {
        let mut settings = HashMap::new();
        for_each_connection(|inode, socket| {
            if let (false, Ok(is_on), Ok(idle)) = (
                settings.contains_key(&inode),
                sockopt::socket_keepalive(socket),
                sockopt::tcp_keepidle(socket),
            ) {
                settings.insert(inode, (is_on, idle));
                set_keepalive(socket, (true, PROBE_AFTER));
            }
        });
        if !settings.is_empty() {
            thread::sleep(2 * PROBE_AFTER);
            for_each_connection(|inode, socket| {
                settings.remove(&inode).into_iter().for_each(|it| set_keepalive(socket, it))
            });
        }
    });
}

fn set_keepalive(socket: &OwnedFd, (is_on, idle): (bool, Duration)) {
    let _ = sockopt::set_socket_keepalive(socket, is_on);
    let _ = sockopt::set_tcp_keepidle(socket, idle);
}

/// Visits the sockets of every process, in containers too. A socket is borrowed only for a moment, since its owner
/// could not close it meanwhile.
fn for_each_connection(mut visit: impl FnMut(u64, &OwnedFd)) {
    let numbers = |folder: String| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok())
    };
    for pid in numbers("/proc".to_owned()) {
        for fd in numbers(format!("/proc/{pid}/fd")) {
            let borrow = || {
                let link = fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?;
                let inode =
                    link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?;
                let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
                let socket = pidfd_getfd(process, fd, PidfdGetfdFlags::empty()).ok()?;
                let peer = SocketAddr::try_from(getpeername(&socket).ok()??).ok()?;
                (!peer.ip().is_loopback()).then_some((inode, socket))
            };
            if let Some((inode, socket)) = borrow() {
                visit(inode, &socket);
            }
        }
    }
}
