//! Notices when the machine runs out of memory or disk, which programs seldom say clearly.
//!
//! Each shortage goes to the host as an event. The latest are also kept in a file, which the server
//! reads when a run's job has failed.

use std::{
    collections::VecDeque,
    fs::File,
    io::{ErrorKind, Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use chrono::Utc;
use paddock_protocol::shortage::{LAST_SHORTAGES, LastShortages, Shortage, Victim};
use tokio::{sync::Notify, time::sleep};

use crate::atomic_file;

/// With less than this free, writes fail or are about to.
const FULL_BYTES: u64 = 2 << 20;
/// A disk must have had this much room again before it fills anew.
const RECOVERED_BYTES: u64 = 32 << 20;
/// A program may remove what it wrote as soon as a write fails, so a disk that is filling and has less
/// room than this is watched closely.
const NEARLY_FULL_BYTES: u64 = 1 << 30;
const PAUSE: Duration = Duration::from_secs(1);
const SHORT_PAUSE: Duration = Duration::from_millis(50);
const MAX_UNSENT: usize = 64;
/// The most lines of the kernel's log to read at a time, and the length of the longest.
const MAX_LOG_LINES: usize = 8192;
const LOG_LINE_BYTES: usize = 8192;

static WATCHER: Mutex<Option<Watcher>> = Mutex::new(None);
static HAS_UNSENT: Notify = Notify::const_new();

#[derive(Default)]
struct Watcher {
    /// `None` in a container, whose kernel is someone else's.
    kernel_log: Option<File>,
    free_bytes: u64,
    is_disk_full: bool,
    last: LastShortages,
    unsent: VecDeque<Shortage>,
}

pub fn start(has_own_kernel: bool) {
    let kernel_log = has_own_kernel.then(open_kernel_log).flatten();
    *WATCHER.lock().unwrap_or_else(PoisonError::into_inner) =
        Some(Watcher { kernel_log, ..Watcher::default() });
    tokio::spawn(async {
        loop {
            let is_filling = with_watcher(Watcher::look).unwrap_or_default();
            sleep(if is_filling { SHORT_PAUSE } else { PAUSE }).await;
        }
    });
}

/// Looks now, for a caller who is about to ask why a job has failed.
pub fn refresh() {
    with_watcher(Watcher::look);
}

/// Waits for a shortage that the host has not been told of. Safe to cancel.
pub async fn next_unsent() -> Shortage {
    loop {
        let notified = HAS_UNSENT.notified();
        match with_watcher(|watcher| watcher.unsent.pop_front()).flatten() {
            Some(shortage) => return shortage,
            None => notified.await,
        }
    }
}

fn with_watcher<T>(act: impl FnOnce(&mut Watcher) -> T) -> Option<T> {
    WATCHER.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map(act)
}

fn open_kernel_log() -> Option<File> {
    let mut log =
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok()?;
    log.seek(SeekFrom::End(0)).ok().map(|_| log)
}

impl Watcher {
    /// Returns whether the disk is about to fill.
    fn look(&mut self) -> bool {
        let before = self.last.clone();
        let was_free = self.free_bytes;
        self.look_at_memory();
        self.look_at_disk();
        if self.last != before
            && let Ok(json) = serde_json::to_vec(&self.last)
        {
            let _ = atomic_file::replace(LAST_SHORTAGES, json, 0o644);
        }
        self.free_bytes < was_free.min(NEARLY_FULL_BYTES)
    }

    fn look_at_memory(&mut self) {
        let mut line = [0; LOG_LINE_BYTES];
        for _ in 0..MAX_LOG_LINES {
            let Some(log) = &mut self.kernel_log else { return };
            let victim = match log.read(&mut line) {
                Ok(length) => parse_kill(&String::from_utf8_lossy(&line[..length])),
                // The kernel has overwritten lines that were not read yet.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => None,
                Err(_) => return,
            };
            if let Some(victim) = victim {
                self.last.killed = Some((Utc::now(), victim.clone()));
                self.report(Shortage::OutOfMemory(victim));
            }
        }
    }

    fn look_at_disk(&mut self) {
        let Ok(disk) = rustix::fs::statvfs("/") else { return };
        self.free_bytes = if disk.f_favail == 0 { 0 } else { disk.f_bavail * disk.f_frsize };
        if self.free_bytes < FULL_BYTES {
            self.last.disk_full_at = Some(Utc::now());
            if !std::mem::replace(&mut self.is_disk_full, true) {
                self.report(Shortage::DiskFull);
            }
        } else if self.free_bytes > RECOVERED_BYTES {
            self.is_disk_full = false;
        }
    }

    fn report(&mut self, shortage: Shortage) {
        if self.unsent.len() < MAX_UNSENT {
            self.unsent.push_back(shortage);
            HAS_UNSENT.notify_waiters();
        }
    }
}

/// A kill within a container's own limit starts with other words. A larger machine would not help there.
fn parse_kill(line: &str) -> Option<Victim> {
    let (_, message) = line.split_once(';')?;
    let (_, rest) = message.strip_prefix("Out of memory")?.split_once(": Killed process ")?;
    let (pid, rest) = rest.split_once(" (")?;
    let (name, rest) = rest.rsplit_once(") total-vm:")?;
    let uid = rest.split(' ').find_map(|word| word.strip_prefix("UID:"))?;
    Some(Victim { pid: pid.parse().ok()?, uid: uid.parse().ok()?, name: name.to_owned() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kill_for_the_whole_machines_memory_counts() {
        let kill = "Killed process 412 (my (app) 2) total-vm:431kB, anon-rss:412kB, file-rss:4kB, \
                    shmem-rss:0kB, UID:1000 pgtables:864kB oom_score_adj:0\n";
        let victim = Victim { pid: 412, uid: 1000, name: "my (app) 2".to_owned() };
        assert_eq!(parse_kill(&format!("3,520,9,-;Out of memory: {kill}")), Some(victim));
        assert_eq!(parse_kill(&format!("3,520,9,-;Memory cgroup out of memory: {kill}")), None);
    }
}
