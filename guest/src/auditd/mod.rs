//! Starts auditd and forwards its log. The host does the parsing.
//!
//! The log is in memory, so a full disk does not stop auditing. The log is also the buffer: a host
//! that restarts asks again from the offset that it last saved.

mod credentials;
mod heartbeat;
pub mod rules;
pub mod shortages;

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use paddock_protocol::guest::{Frame, HEARTBEAT, Link, MAX_CHUNK, Pipe, Reply};
use rustix::fs::{FallocateFlags, inotify};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep_until},
};

use self::heartbeat::Heartbeat;
use crate::{
    mounts::{bind_at, mount_at},
    sys, toolbox,
};

const FOLDER: &str = "/var/log/audit";
const LOG: &str = "/var/log/audit/audit.log";
const STARTED: &str = "/run/paddock/auditd-started";
/// How much of the log stays readable after being sent. This exceeds all that can be in flight to the host.
const KEEP_BYTES: u64 = 8 << 20;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

pub fn is_enabled() -> bool {
    IS_ENABLED.load(Relaxed)
}

fn set_unaudited() -> std::io::Result<()> {
    fs::write("/proc/self/loginuid", rules::UNAUDITED.to_string())
}

/// Stops auditing this process, which does the agent's work but was started as a user's command.
pub fn exempt_self() -> Result<()> {
    if fs::exists(STARTED)? {
        set_unaudited()?;
    }
    Ok(())
}

/// Starts auditd and locks its rules, unless an earlier start of the agent has done so.
pub fn start() -> Result<()> {
    set_unaudited()?;
    IS_ENABLED.store(true, Relaxed);
    if let Err(error) = credentials::watch() {
        eprintln!("cannot watch credential files: {error:#}");
    }
    if fs::exists(STARTED)? {
        return Ok(());
    }
    let root = toolbox::ROOT;
    mount_at(FOLDER, "tmpfs", "tmpfs", "mode=750,size=25%")?;
    bind_at(&format!("{root}{FOLDER}"), FOLDER)?;
    fs::write(format!("{root}/run/auditd.conf"), include_str!("auditd.conf"))?;
    fs::write(format!("{root}/run/audit.rules"), rules::text())?;
    // auditd forks, and this call returns once the daemon is receiving.
    toolbox::run(&["auditd", "-c", "/run"], "")?;
    // The kernel looks up the watched paths from the caller's root.
    toolbox::run_without_chroot("/usr/sbin/auditctl", &["-R", &format!("{root}/run/audit.rules")])?;
    Ok(fs::write(STARTED, "")?)
}

/// The log's length once it has stopped growing. Records reach the log a moment after the commands
/// that they describe.
pub async fn settled_length() -> Result<u64> {
    let mut length = fs::metadata(LOG)?.len();
    for _ in 0..20 {
        tokio::time::sleep(Duration::from_millis(10)).await;
        if std::mem::replace(&mut length, fs::metadata(LOG)?.len()) == length {
            break;
        }
    }
    Ok(length)
}

/// Sends the log from `offset` on. If the log has been cut shorter than that, sending starts over,
/// and the host sees the offset jump.
pub async fn follow<S>(mut link: Link<S>, mut offset: u64) -> Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let log = match File::options().read(true).write(true).open(LOG) {
        Ok(log) => log,
        Err(error) => {
            return Ok(link.send(Frame::Reply(Reply::Refused(format!("{LOG}: {error}")))).await?);
        }
    };
    let changes = inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC)?;
    inotify::add_watch(&changes, LOG, inotify::WatchFlags::MODIFY)?;
    let changes = sys::async_readable(changes)?;
    link.send(Frame::Reply(Reply::Done)).await?;

    let mut buffer = vec![0; MAX_CHUNK];
    let mut heartbeat = Heartbeat::new()?;
    let mut next_beat = Instant::now();
    let mut was_full = false;
    loop {
        let is_full = rustix::fs::fstatvfs(&log)?.f_bavail == 0;
        if std::mem::replace(&mut was_full, is_full) != is_full || Instant::now() >= next_beat {
            link.send(Frame::Reply(heartbeat.beat(log.metadata()?.len(), is_full).await)).await?;
            next_beat = Instant::now() + HEARTBEAT;
        }
        if log.metadata()?.len() < offset {
            offset = 0;
        }
        let length = log.read_at(&mut buffer, offset)?;
        if length == 0 {
            tokio::select! {
                ready = changes.readable() => {
                    let mut ready = ready?;
                    while rustix::io::read(&changes, &mut buffer[..]).is_ok() {}
                    ready.clear_ready();
                }
                () = sleep_until(next_beat) => {}
                shortage = shortages::next_unsent() => {
                    link.send(Frame::Shortage(shortage)).await?;
                }
                _ = link.receive() => return Ok(()),
            }
            continue;
        }
        let bytes = buffer[..length].to_vec().into();
        link.send(Frame::Data { pipe: Pipe::Stdout, offset, bytes }).await?;
        offset += length as u64;
        if offset > KEEP_BYTES {
            let free = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(&log, free, 0, offset - KEEP_BYTES)?;
        }
    }
}
