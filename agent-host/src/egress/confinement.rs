//! What is left to the egress process, should a guest take it over: one folder, no privileges, a bounded
//! heap, and the system calls of a proxy.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::c_long;
use paddock_protocol::Mebibytes;
use rustix::{
    process::{Gid, Resource, Rlimit, Uid, setrlimit},
    thread,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::settings::HOME;
use crate::platform::process::raise_open_file_limit;

#[rustfmt::skip]
const ALLOWED: &[c_long] = {
    use libc::*;
    &[
        // Sockets and pipes.
        SYS_accept4, SYS_bind, SYS_connect, SYS_getpeername, SYS_getsockname, SYS_getsockopt, SYS_pipe2, SYS_recvfrom,
        SYS_recvmsg, SYS_sendmsg, SYS_sendto, SYS_setsockopt, SYS_shutdown, SYS_socketpair, SYS_splice,
        // Files.
        SYS_close, SYS_fcntl, SYS_fdatasync, SYS_flock, SYS_fstat, SYS_fsync, SYS_ftruncate, SYS_getdents64, SYS_lseek,
        SYS_mkdirat, SYS_newfstatat, SYS_openat, SYS_pread64, SYS_pwrite64, SYS_read, SYS_readv, SYS_renameat,
        SYS_renameat2, SYS_statx, SYS_unlinkat, SYS_write, SYS_writev,
        // Waiting.
        SYS_clock_gettime, SYS_clock_nanosleep, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2,
        SYS_futex, SYS_gettimeofday, SYS_ppoll, SYS_restart_syscall, SYS_sched_yield,
        // Memory, threads and signals.
        SYS_brk, SYS_exit, SYS_exit_group, SYS_getpid, SYS_getrandom, SYS_gettid, SYS_madvise, SYS_mremap, SYS_munmap,
        SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sched_getaffinity, SYS_set_robust_list,
        SYS_sigaltstack, SYS_tgkill,
        #[cfg(target_arch = "x86_64")] SYS_epoll_wait,
        #[cfg(target_arch = "x86_64")] SYS_mkdir,
        #[cfg(target_arch = "x86_64")] SYS_open,
        #[cfg(target_arch = "x86_64")] SYS_poll,
        #[cfg(target_arch = "x86_64")] SYS_rename,
        #[cfg(target_arch = "x86_64")] SYS_unlink,
    ]
};

/// The process must have only one thread, so that these calls change all of it.
pub fn enter(uid: u32, memory: Mebibytes) -> Result<()> {
    raise_open_file_limit()?;
    let bytes = Some(memory.bytes());
    setrlimit(Resource::Data, Rlimit { current: bytes, maximum: bytes })?;
    rustix::process::chroot(HOME)?;
    rustix::process::chdir("/")?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(uid))?;
    thread::set_thread_uid(Uid::from_raw(uid))?;
    // This also sets `no_new_privs`.
    Ok(seccompiler::apply_filter(&filter()?)?)
}

fn filter() -> Result<BpfProgram> {
    use SeccompCmpOp::{Eq, MaskedEq};
    let rule = |argument, comparison, value: u64| {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value);
        SeccompRule::new(vec![condition?])
    };
    let thread_flag = libc::CLONE_THREAD as u64;
    let not_executable = rule(2, MaskedEq(libc::PROT_EXEC as u64), 0)?;
    let mut rules = BTreeMap::from([
        (libc::SYS_clone, vec![rule(0, MaskedEq(thread_flag), thread_flag)?]),
        (libc::SYS_ioctl, vec![rule(1, Eq, libc::FIONBIO)?]),
        (libc::SYS_mmap, vec![not_executable.clone()]),
        (libc::SYS_mprotect, vec![not_executable]),
        (libc::SYS_prctl, vec![rule(0, Eq, libc::PR_SET_NAME as u64)?]),
        (
            libc::SYS_socket,
            vec![rule(0, Eq, libc::AF_INET as u64)?, rule(0, Eq, libc::AF_INET6 as u64)?],
        ),
    ]);
    rules.extend(ALLOWED.iter().map(|call| (*call, Vec::new())));
    // With this error a newer C library does without a newer call, as it would on an older kernel.
    let refusal = SeccompAction::Errno(libc::ENOSYS as u32);
    let cpu = std::env::consts::ARCH.try_into()?;
    Ok(SeccompFilter::new(rules, refusal, SeccompAction::Allow, cpu)?.try_into()?)
}

#[cfg(test)]
mod tests {
    use std::{net::UdpSocket, os::unix::net::UnixDatagram, process::Command};

    use super::*;

    #[test]
    fn the_filter_leaves_threads_and_the_internet_but_no_programs_or_other_sockets() {
        // A filter binds only the thread that applies it, and that thread's children.
        let confined = std::thread::spawn(|| {
            seccompiler::apply_filter(&filter().unwrap()).unwrap();
            std::thread::spawn(|| UdpSocket::bind("127.0.0.1:0")).join().unwrap().unwrap();
            let signal = rustix::process::test_kill_process(rustix::process::getpid());
            [
                Command::new("true").status().err(),
                UnixDatagram::unbound().err(),
                signal.err().map(Into::into),
            ]
        });
        for refusal in confined.join().unwrap() {
            assert_eq!(refusal.unwrap().raw_os_error(), Some(libc::ENOSYS));
        }
    }
}
