//! A VM that is running.

use std::{convert::Infallible, fs, sync::Mutex, time::Instant};

use anyhow::Result;
use paddock_protocol::{DiskRate, guest::Request};

use super::{
    clock::{self, ClockSchedule},
    console::Console,
    guest::Guest,
    vmm::Allocation,
};
use crate::{
    lock,
    network::Namespace,
    platform::process::Process,
    storage::{Folder, Snapshot},
};

/// What a snapshot gets of a spinning disk that is writing several.
const SLOWEST_MIB_PER_SECOND: f64 = 20.0;

pub(crate) struct Vm {
    pub folder: Folder,
    pub network: Namespace,
    pub guest: Guest,
    pub allocation: Allocation,
    pub(super) process: Process,
    pub(super) console: Console,
    pub(super) clock_schedule: Mutex<ClockSchedule>,
    /// The limit that this supervisor has last given to the disks.
    pub(super) disk_rate: Mutex<Option<DiskRate>>,
}

impl Vm {
    pub fn mark_ready(&self) -> Result<()> {
        Ok(fs::write(self.folder.ready_marker(), "")?)
    }

    pub async fn limit_disks(&self, rate: DiskRate) -> Result<()> {
        if *lock(&self.disk_rate) == Some(rate) {
            return Ok(());
        }
        *lock(&self.disk_rate) = None;
        let limit = self.guest.vmm.limit_disks(&self.folder, rate);
        self.guest.deadlines.within(15.0, "its disks were not limited", limit).await?;
        *lock(&self.disk_rate) = Some(rate);
        Ok(())
    }

    pub async fn exited(&self) {
        self.process.exited().await;
    }

    pub async fn keep_clock_adjusted(&self) -> Infallible {
        clock::keep_adjusted(&self.guest, &self.clock_schedule).await
    }

    pub async fn freeze_into(&self, snapshot: &Snapshot) -> Result<()> {
        self.deflate_balloon().await;
        fs::write(self.folder.frozen_marker(), "")?;
        let saved = self.guest.vmm.snapshot(&self.folder, self.allocation, snapshot);
        let seconds = 300.0 + f64::from(self.allocation.size.memory.0) / SLOWEST_MIB_PER_SECOND;
        self.guest.deadlines.within(seconds, "the snapshot was not written", saved).await
    }

    pub fn is_frozen(&self) -> bool {
        self.folder.frozen_marker().exists()
    }

    /// `greeting` puts the guest's clock right, and shows that the guest's link is back.
    pub async fn thaw(&self, greeting: impl Fn() -> Request) -> Result<()> {
        let thaw = async {
            self.guest.vmm.thaw(&self.folder, self.allocation).await?;
            self.guest.call(greeting).await
        };
        self.guest
            .deadlines
            .within(60.0, "the guest did not answer after a snapshot", thaw)
            .await?;
        *lock(&self.clock_schedule) = ClockSchedule::starting(Instant::now());
        self.guest.resets.send_replace(());
        Ok(fs::remove_file(self.folder.frozen_marker())?)
    }

    /// The end of the console's output, as a sentence to add to an error.
    pub async fn console_summary(&self) -> String {
        match self.console.tail().await {
            tail if tail.is_empty() => tail,
            tail => format!(". Its console ended with: {tail}"),
        }
    }

    /// Gives the guest the chance to leave its disk clean.
    pub async fn power_off(&self) -> Result<()> {
        self.power_off_within(15.0).await
    }

    pub async fn power_off_within(&self, seconds: f64) -> Result<()> {
        self.guest
            .deadlines
            .within(seconds, "the guest did not power off", async {
                self.guest.vmm.thaw(&self.folder, self.allocation).await?;
                tokio::select! {
                    () = self.exited() => {}
                    // The reply can be lost as the guest powers off, so only the VM's exit counts.
                    _ = self.guest.call(|| Request::PowerOff) => self.exited().await,
                }
                Ok(())
            })
            .await
    }
}
