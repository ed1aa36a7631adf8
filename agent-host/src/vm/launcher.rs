//! Starting a VM, adopting a running VM, and clearing up after either.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    sync::{Arc, Mutex},
    time::Instant,
};

use anyhow::{Context, Result, anyhow};
use paddock_protocol::{Resources, guest::Request};
use tokio::sync::watch;

use super::{
    console::Console,
    guest::Guest,
    instance::Vm,
    retrofit,
    vmm::{Allocation, Launch, Vmm},
};
use crate::{
    lock,
    network::Namespace,
    platform::{deadlines::Deadlines, files, process::Process, records},
    storage::{Folder, Snapshot},
};

pub(crate) struct Launcher {
    pub vmm: Arc<dyn Vmm>,
    pub deadlines: Deadlines,
    first_uid: u32,
    uids: Mutex<HashMap<Folder, u32>>,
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
        deadlines: Deadlines,
        first_uid: u32,
        existing: &[Folder],
    ) -> Self {
        let uids = existing
            .iter()
            .filter_map(|folder| Some((folder.clone(), load_allocation(folder)?.uid)));
        Self { vmm, deadlines, first_uid, uids: Mutex::new(uids.collect()) }
    }

    pub async fn prepare(&self, folder: &Folder, size: Resources) -> Result<Prepared> {
        fs::create_dir(folder.runtime_dir())?;
        let uid = {
            let mut uids = lock(&self.uids);
            let taken: BTreeSet<u32> = uids.values().copied().collect();
            let uid = (self.first_uid..).find(|uid| !taken.contains(uid)).context("no free uid")?;
            uids.insert(folder.clone(), uid);
            uid
        };
        let allocation = Allocation { uid, size };
        records::save_until_reboot(&folder.allocation_record(), &allocation)?;
        let network = Namespace::create(&self.vmm.add_tap(uid)).await?;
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
        let command = self.vmm.prepare(&launch)?;
        let output = Console::create(&folder.console())?;
        let console = Console::read(&folder.console())?;
        let record = folder.process_record();
        let process = network
            .enter(move || Process::spawn_gated(&command, output, &record))
            .await?
            .release()?;
        tracing::debug!(step = "vmm-spawned");
        let vm = Vm {
            folder: folder.clone(),
            network,
            guest: self.guest(&folder, &process),
            allocation,
            process,
            console,
            clock_adjusted_at: Instant::now().into(),
        };

        let ready = self.deadlines.within(60.0, "the guest did not get ready", async {
            self.vmm.start(&launch).await?;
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
            clock_adjusted_at: Instant::now().into(),
        })
    }

    /// Ends the folder's VM, if any, and leaves only the disk.
    pub async fn clear(&self, folder: &Folder) -> Result<()> {
        if let Some(process) = Process::adopt(&folder.process_record()) {
            process.kill().await?;
            tracing::debug!(step = "vm-killed");
        }
        self.vmm.release(folder).await?;
        files::remove_folder(&folder.runtime_dir()).await?;
        lock(&self.uids).remove(folder);
        Ok(())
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
