//! Taking back the memory that a guest has freed, where the guest cannot report its free pages by itself.
//!
//! The balloon is inflated by about what the host holds for nothing, and is then deflated at once. So the guest
//! keeps all the memory that it was promised, and the host backs a page again only at its next use.

use std::{convert::Infallible, fs, time::Duration};

use anyhow::{Result, bail};
use paddock_protocol::{
    Mebibytes,
    guest::{Reply, Request},
};
use tokio::time::sleep;

use super::instance::Vm;

const INTERVAL: Duration = Duration::from_secs(10);
/// Less is not worth taking back. The balloon also leaves the guest this much free.
const MARGIN: Mebibytes = Mebibytes(128);
/// A balloon that has taken nothing back for this long has come to its end.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

impl Vm {
    pub async fn keep_reclaiming_memory(&self) -> Infallible {
        if !self.guest.vmm.needs_balloon(&self.folder) {
            return std::future::pending().await;
        }
        loop {
            self.deflate_balloon().await;
            sleep(INTERVAL).await;
            let inflated =
                self.guest.deadlines.within(30.0, "it is slow", self.inflate_balloon()).await;
            if let Err(error) = inflated {
                tracing::debug!("cannot take back the guest's free memory: {error:#}");
            }
        }
    }

    /// Does nothing unless the balloon may be inflated, also by an earlier supervisor. A failure stops nothing, since
    /// a guest must not be able to keep a snapshot from being taken. A guest that runs short deflates by itself.
    pub(super) async fn deflate_balloon(&self) {
        let marker = self.folder.balloon_marker();
        if !marker.exists() {
            return;
        }
        let deflate = async {
            self.guest.vmm.resize_balloon(&self.folder, Mebibytes(0)).await?;
            Ok(fs::remove_file(marker)?)
        };
        if let Err(error) = self.guest.deadlines.within(15.0, "no answer", deflate).await {
            tracing::warn!("cannot deflate the guest's balloon: {error:#}");
        }
    }

    async fn inflate_balloon(&self) -> Result<()> {
        let mut held = self.resident()?;
        if held < 2 * MARGIN.0 {
            return Ok(());
        }
        let Reply::FreeMemory(free) = self.guest.call(|| Request::MeasureMemory).await? else {
            bail!("the guest did not say how much is free");
        };
        let used = self.allocation.size.memory.0.saturating_sub(free.0);
        let size = held.saturating_sub(used).min(free.0.saturating_sub(MARGIN.0));
        if size < MARGIN.0 {
            return Ok(());
        }
        fs::write(self.folder.balloon_marker(), "")?;
        self.guest.vmm.resize_balloon(&self.folder, Mebibytes(size)).await?;
        loop {
            sleep(PROGRESS_INTERVAL).await;
            if std::mem::replace(&mut held, self.resident()?) <= held {
                return Ok(());
            }
        }
    }

    /// The MiB of the host's memory that the VM's process has mapped.
    fn resident(&self) -> Result<u32> {
        let pages = procfs::process::Process::new(self.guest.pid)?.statm()?.resident;
        Ok(Mebibytes::from_bytes(pages * procfs::page_size()).0)
    }
}
