//! The end of what a VM printed. The guest decides how much it prints, so no output goes to disk.

use std::{
    collections::VecDeque,
    os::fd::OwnedFd,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use paddock_protocol::text::printable;
use rustix::fs::{CWD, Mode, OFlags};
use tokio::{io::AsyncReadExt, net::unix::pipe, time::sleep};

use crate::{lock, platform::programs::last_lines};

/// Enough for a whole oops. After a fault in a fault handler, the call trace alone can take 16 KiB.
const KEPT_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 8 << 10;
/// The pause between reads, so that a flood costs the guest and not the host.
const PAUSE: Duration = Duration::from_millis(20);
const OOPS_MARKERS: [&str; 5] =
    ["] BUG: ", "] kernel BUG ", "] Oops: ", "] RIP: ", "] Kernel panic"];

#[derive(Default)]
pub struct Console(Arc<Mutex<VecDeque<u8>>>);

impl Console {
    /// Makes the named pipe that a VM prints to, and returns the VM's end.
    ///
    /// The VM's end is also open for reading, so the pipe never breaks while the supervisor is
    /// away. A broken pipe hangs Firecracker, which logs the SIGPIPE to the same pipe. A full pipe
    /// only drops output.
    pub fn create(path: &Path) -> Result<OwnedFd> {
        rustix::fs::mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?;
        Ok(rustix::fs::open(
            path,
            OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    /// Reads the pipe until its VM has ended.
    pub fn read(path: &Path) -> Result<Self> {
        let mut output = pipe::OpenOptions::new().open_receiver(path)?;
        let console = Self::default();
        let kept = console.0.clone();
        tokio::spawn(async move {
            let mut buffer = vec![0; READ_BYTES];
            while let Ok(length @ 1..) = output.read(&mut buffer).await {
                {
                    let mut kept = lock(&kept);
                    let excess = (kept.len() + length).saturating_sub(KEPT_BYTES);
                    kept.drain(..excess);
                    kept.extend(&buffer[..length]);
                }
                sleep(PAUSE).await;
            }
        });
        Ok(console)
    }

    pub async fn tail(&self) -> String {
        sleep(3 * PAUSE).await;
        let text = String::from_utf8_lossy(lock(&self.0).make_contiguous()).into_owned();
        let tail = oops_summary(&text).unwrap_or_else(|| last_lines(&text, 5)).replace('\n', " | ");
        printable(&tail[tail.ceil_char_boundary(tail.len().saturating_sub(600))..])
    }
}

/// A kernel oops ends with a dump of registers. The cause and the place come long before the dump.
fn oops_summary(console: &str) -> Option<String> {
    let is_telling = |line: &&str| OOPS_MARKERS.iter().any(|marker| line.contains(marker));
    let lines: Vec<&str> = console.lines().filter(is_telling).map(str::trim).take(4).collect();
    console.contains("] Oops: ").then(|| lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Write};

    use super::*;

    #[test]
    fn an_oops_is_told_by_its_cause_and_not_by_its_registers() {
        let console = "[    7.48] BUG: kernel NULL pointer dereference, address: 0000000000000008\r
[    7.48] #PF: supervisor read access in kernel mode\r
[    7.48] Oops: Oops: 0000 [#1] PREEMPT SMP NOPTI\r
[    7.48] RIP: 0010:rb_erase+0x18/0x3a0\r
[    7.48] R13: 0000000000000000 R14: ffffc90000013970 R15: ffff888004203080\r
[    7.49] Kernel panic - not syncing: Fatal exception in interrupt\r
";
        let summary = oops_summary(console).unwrap();
        assert!(summary.contains("NULL pointer") && summary.contains("rb_erase"), "{summary}");
        assert!(summary.ends_with("in interrupt") && !summary.contains("R13"), "{summary}");
        let init_failed = "no disk\n[    2.10] Kernel panic - not syncing: Attempted to kill init!";
        assert_eq!(oops_summary(init_failed), None);
    }

    #[tokio::test]
    async fn a_long_call_trace_does_not_push_out_the_cause() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("console");
        let mut vm = File::from(Console::create(&path).unwrap());
        let console = Console::read(&path).unwrap();
        let trace = "[   28.01] R13: 0000000000000000 R14: 0000000000000000\r\n".repeat(500);
        let oops = format!("[   28.00] Oops: double fault: 0000 [#1]\r\n{trace}");
        vm.write_all(oops.as_bytes()).unwrap();
        while rustix::io::ioctl_fionread(&vm).unwrap() > 0 {
            sleep(PAUSE).await;
        }
        assert_eq!(console.tail().await, "[   28.00] Oops: double fault: 0000 [#1]");
    }
}
