//! Processes that outlive their parent.
//!
//! A pid alone may name a stranger by the time that the pid is read back, so the record also holds
//! the start time and the boot id. The process waits at a gate until its record is written: a crash
//! at any point leaves either a record or no process.

use std::{
    fs,
    io::{PipeWriter, Write},
    os::fd::OwnedFd,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, Signal, getrlimit, pidfd_open, pidfd_send_signal, setrlimit,
};
use serde::{Deserialize, Serialize};
use tokio::{io::unix::AsyncFd, net::UnixStream, time::timeout};

use super::{programs, records, sys};

#[derive(PartialEq, Serialize, Deserialize)]
struct Record {
    pid: i32,
    started: u64,
    boot_id: String,
}

impl Record {
    /// `None` if the process has ended, also when the process is not reaped yet.
    fn of(pid: i32) -> Option<Self> {
        let stat = procfs::process::Process::new(pid).ok()?.stat().ok()?;
        if stat.state == 'Z' && stat.num_threads <= 1 {
            return None;
        }
        // Stored records keep this file's line break, which `procfs` would trim.
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(Self { pid, started: stat.starttime, boot_id })
    }
}

pub struct Process {
    pid: i32,
    handle: AsyncFd<OwnedFd>,
}

/// A recorded process that has not run its program yet, and exits if this handle is dropped.
pub struct Gated {
    process: Process,
    opener: PipeWriter,
}

impl Gated {
    pub fn release(mut self) -> Result<Process> {
        self.opener.write_all(b"\n")?;
        Ok(self.process)
    }
}

impl Process {
    /// Starts `command` in a session of its own, with both of its outputs going to `output`.
    pub fn spawn(command: &Command, output: OwnedFd, record: &Path) -> Result<Self> {
        Self::spawn_gated(command, output, record)?.release()
    }

    /// The first half of [`Self::spawn`], for a thread whose caller may have been cancelled.
    pub fn spawn_gated(command: &Command, output: OwnedFd, record: &Path) -> Result<Gated> {
        let (gate, opener) = std::io::pipe()?;
        let mut gated = programs::command("setsid");
        gated.args(["sh", "-c", r#"read -r _ && exec "$@" </dev/null"#, "sh"]);
        gated.arg(command.get_program()).args(command.get_args());
        gated.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        gated.current_dir("/").stdin(gate).stdout(output.try_clone()?).stderr(Stdio::from(output));
        // Tokio reaps a child that has been dropped.
        let child = tokio::process::Command::from(gated).spawn().context("cannot run setsid")?;
        let pid = child.id().context("the process has no pid")?.try_into()?;
        records::save_until_reboot(record, &Record::of(pid).context("the process ended at once")?)?;
        Ok(Gated { process: Self::open(pid)?, opener })
    }

    /// Lets others find the calling process.
    pub fn record_self(record: &Path) -> Result<()> {
        let pid = rustix::process::getpid().as_raw_pid();
        records::save_until_reboot(record, &Record::of(pid).context("/proc is not mounted")?)
    }

    /// Finds the recorded process, if it is still running.
    pub fn adopt(record: &Path) -> Option<Self> {
        // Only a power cut tears this record, and no process survives a power cut.
        let saved: Record = records::load(record).ok()??;
        // Opening first means that the pid cannot be reused between the check and its use.
        let process = Self::open(saved.pid).ok()?;
        (Record::of(saved.pid)? == saved).then_some(process)
    }

    /// The process that listens at the other end.
    pub fn peer_of(connection: &UnixStream) -> Option<Self> {
        Self::open(connection.peer_cred().ok()?.pid()?).ok()
    }

    fn open(pid: i32) -> Result<Self> {
        let handle = pidfd_open(Pid::from_raw(pid).context("pid 0")?, PidfdFlags::NONBLOCK)?;
        Ok(Self { pid, handle: sys::readable(handle)? })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Gives all the threads of a process that was spawned here the usual priority.
    pub fn reset_priority(&self) -> Result<()> {
        Ok(rustix::process::setpriority_pgrp(Pid::from_raw(self.pid), 0)?)
    }

    pub async fn exited(&self) {
        // An error means that the runtime is shutting down, and says nothing of the process.
        if self.handle.readable().await.is_err() {
            std::future::pending().await
        }
    }

    /// Asks the process to end, and kills the process after `grace_period`.
    pub async fn stop(&self, signal: Signal, grace_period: Duration) -> Result<()> {
        let _ = pidfd_send_signal(self.handle.get_ref(), signal);
        match timeout(grace_period, self.exited()).await {
            Ok(()) => Ok(()),
            Err(_) => self.kill().await,
        }
    }

    pub async fn kill(&self) -> Result<()> {
        let _ = pidfd_send_signal(self.handle.get_ref(), Signal::KILL);
        timeout(Duration::from_secs(60), self.exited())
            .await
            .with_context(|| format!("process {} is stuck in the kernel", self.pid))
    }
}

/// Lets the calling process open as many files as its hard limit allows.
pub(crate) fn raise_open_file_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_record_finds_its_own_process_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("process");
        let output = tempfile::tempfile().unwrap();
        let process =
            Process::spawn(Command::new("sleep").arg("60"), output.into(), &path).unwrap();
        let adopted = Process::adopt(&path).unwrap();

        let stranger = folder.path().join("stranger");
        let earlier = Record { started: 1, ..Record::of(process.pid()).unwrap() };
        records::save(&stranger, &earlier).unwrap();
        assert!(Process::adopt(&stranger).is_none());

        adopted.kill().await.unwrap();
        process.exited().await;
        assert!(Process::adopt(&path).is_none());
    }
}
