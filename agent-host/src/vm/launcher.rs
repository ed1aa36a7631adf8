//! Starting a VM, adopting a running VM, and clearing up after either.

use std::{sync::Arc, time::Instant};

use anyhow::{Result, anyhow};
use paddock_protocol::{Resources, guest::Request};
use tokio::sync::watch;

use super::{
    clock::ClockSchedule,
    console::Console,
    guest::Guest,
    instance::Vm,
    monitor, retrofit,
    spares::Spares,
    vmm::{Allocation, Launch, Vmm},
};
use crate::{
    network::Namespace,
    platform::{deadlines::Deadlines, process::Process, records},
    storage::{Folder, Snapshot, Store},
};

pub(crate) struct Launcher {
    pub vmm: Arc<dyn Vmm>,
    pub deadlines: Deadlines,
    spares: Arc<Spares>,
}

/// A VM's uid and network, before the VM starts.
pub(crate) struct Prepared {
    folder: Folder,
    allocation: Allocation,
    pub network: Namespace,
}

impl Launcher {
    /// `existing` are the folders whose VMs may still be running, and holding their uids.
    pub fn new(
        vmm: Arc<dyn Vmm>,
        store: Store,
        deadlines: Deadlines,
        first_uid: u32,
        existing: &[Folder],
    ) -> Self {
        let uids = existing
            .iter()
            .filter_map(|folder| Some((folder.clone(), load_allocation(folder)?.uid)));
        let spares = Spares::start(vmm.clone(), store, deadlines, first_uid, uids.collect());
        Self { vmm, deadlines, spares }
    }

    pub async fn prepare(&self, folder: &Folder, size: Resources) -> Result<Prepared> {
        let (uid, network) = self.spares.take(folder).await?;
        let allocation = Allocation { uid, size };
        records::save_until_reboot(&folder.allocation_record(), &allocation)?;

        tracing::debug!(step = "network-created");
        Ok(Prepared { folder: folder.clone(), allocation, network })
    }

    /// Returns once the guest agent has answered `greeting`.
    pub async fn launch(
        &self,
        Prepared { folder, allocation, network }: Prepared,
        snapshot: Option<&Snapshot>,
        greeting: impl Fn() -> Request,
    ) -> Result<Vm> {
        let launch =
            Launch { folder: &folder, uid: allocation.uid, size: allocation.size, snapshot };
        let (process, console) = self.spawn(&launch, &network).await?;
        tracing::debug!(step = "vmm-spawned");
        let vm = Vm {
            folder: folder.clone(),
            network,
            guest: self.guest(&folder, &process),
            allocation,
            process,
            console,
            clock_schedule: ClockSchedule::starting(Instant::now()).into(),
            disk_rate: None.into(),
        };

        let ready = self.deadlines.within(60.0, "the guest did not get ready", async {
            self.vmm.until_listening(&folder).await?;
            self.vmm.start(&launch, vm.process.pid()).await?;
            tracing::debug!(step = "vm-started");
            vm.guest.exchange(greeting).await
        });
        let outcome = tokio::select! {
            outcome = ready => outcome,
            () = vm.exited() => Err(anyhow!("the VM ended before it was ready")),
        };
        let hello = match outcome {
            Ok((hello, _)) => hello,
            Err(error) => return Err(anyhow!("{error:#}{}", vm.console_summary().await)),
        };
        if !hello.installs_trust {
            retrofit::run(&vm.guest).await;
        }
        if snapshot.is_none() {
            // A service that is slow to start is no reason to fail.
            let settle = vm.guest.call(|| Request::Settle(self.deadlines.seconds(45.0)));
            let _ = self.deadlines.within(50.0, "no answer", settle).await;
        }
        Ok(vm)
    }

    /// A spare's process is used if it is alive, and can run this VM.
    async fn spawn(&self, launch: &Launch<'_>, network: &Namespace) -> Result<(Process, Console)> {
        let folder = launch.folder;
        if let Some(spare) = Process::adopt(&folder.process_record()) {
            if self.vmm.prepare_in_spare(launch)? {
                return Ok((spare, Console::read(&folder.console())?));
            }
            spare.kill().await?;
        }
        let gated = monitor::spawn(folder, network, self.vmm.prepare(launch)?).await?;
        // What a process prints before it ends is lost unless its console has a reader.
        let console = Console::read(&folder.console())?;
        Ok((gated.release()?, console))
    }

    pub fn adopt(&self, folder: &Folder) -> Option<Vm> {
        let process = Process::adopt(&folder.process_record())?;
        let is_adoptable = folder.ready_marker().exists() && !folder.saved().0.exists();
        let network = Namespace::of(&process).ok().filter(|_| is_adoptable)?;
        let allocation = load_allocation(folder)?;
        let guest = self.guest(folder, &process);
        let console = Console::read(&folder.console()).unwrap_or_default();
        retrofit::in_background_if_needed(guest.clone());
        Some(Vm {
            folder: folder.clone(),
            network,
            guest,
            allocation,
            process,
            console,
            clock_schedule: ClockSchedule::starting(Instant::now()).into(),
            disk_rate: None.into(),
        })
    }

    /// Ends the folder's VM, if any, and leaves only the disk.
    pub async fn clear(&self, folder: &Folder) -> Result<()> {
        self.spares.clear(folder).await
    }

    fn guest(&self, folder: &Folder, process: &Process) -> Guest {
        Guest {
            pid: process.pid(),
            vmm: self.vmm.clone(),
            folder: folder.clone(),
            deadlines: self.deadlines,
            resets: watch::Sender::new(()),
        }
    }
}

fn load_allocation(folder: &Folder) -> Option<Allocation> {
    records::load(&folder.allocation_record()).ok()?
}
