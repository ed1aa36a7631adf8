//! The end of what a VM printed. The guest decides how much that is, so none of it goes to disk.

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

use crate::{lock, programs::last_words};

const KEPT_BYTES: usize = 8192;
/// Between reads, so that a flood costs the guest and not the host.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Console(Arc<Mutex<VecDeque<u8>>>);

impl Console {
    /// Makes the named pipe that a VM prints to, and returns the VM's end.
    ///
    /// That end is also open for reading, so the pipe never breaks while the supervisor is away.
    /// Firecracker hangs when it does: it logs the SIGPIPE to the same pipe. A full pipe only drops
    /// output.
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
            let mut buffer = vec![0; KEPT_BYTES];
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
        let tail = last_words(&text, 5).replace('\n', " | ");
        printable(&tail[tail.ceil_char_boundary(tail.len().saturating_sub(600))..])
    }
}
