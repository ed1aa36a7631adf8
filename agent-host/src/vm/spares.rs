//! What a VM needs before anything is known of it: a uid, a network whose tap is that uid's, and a jailed monitor.
//!
//! Making these starts several programs, which would be a third of a create. So spares are made beforehand, in idle
//! time. No spare has run a guest, and none is used twice.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::sync::Notify;
use uuid::Uuid;

use super::{monitor, vmm::Vmm};
use crate::{
    lock,
    network::Namespace,
    platform::{deadlines::Deadlines, files, process::Process, threads},
    storage::{Folder, Store},
};

/// Each VM that finds no spare has one more spare kept, up to this many.
const MAX_SPARES: usize = 16;
const RETRY_PAUSE: Duration = Duration::from_secs(60);
const LOWEST_PRIORITY: i32 = 19;

pub(super) struct Spares {
    vmm: Arc<dyn Vmm>,
    store: Store,
    deadlines: Deadlines,
    first_uid: u32,
    state: Mutex<State>,
    taken: Notify,
}

#[derive(Default)]
struct State {
    /// The uids of VMs and of spares.
    uids: HashMap<Folder, u32>,
    ready: Vec<Spare>,
    wanted: usize,
}

struct Spare {
    folder: Folder,
    uid: u32,
    network: Namespace,
}

impl Spares {
    pub fn start(
        vmm: Arc<dyn Vmm>,
        store: Store,
        deadlines: Deadlines,
        first_uid: u32,
        uids: HashMap<Folder, u32>,
    ) -> Arc<Self> {
        let state = Mutex::new(State { uids, ..State::default() });
        let spares =
            Arc::new(Self { vmm, store, deadlines, first_uid, state, taken: Notify::new() });
        tokio::spawn(threads::run(spares.clone().keep_filled()));
        spares
    }

    /// Makes the folder's runtime directory, which may have a monitor running already. The uid is the folder's until
    /// it is [cleared](Self::clear), also if this fails.
    pub async fn take(&self, folder: &Folder) -> Result<(u32, Namespace)> {
        let taken = match self.pop_ready() {
            Some(spare) => match self.hand_over(&spare, folder) {
                Ok(()) => Ok((spare.uid, spare.network)),
                Err(error) => {
                    tracing::warn!("cannot use a spare: {error:#}");
                    self.discard(&spare.folder).await;
                    self.start_afresh(folder).await
                }
            },
            None => self.start_afresh(folder).await,
        };
        self.taken.notify_one();
        taken
    }

    /// Ends the folder's monitor, if any, and frees all that [`Self::take`] has given to the folder.
    pub async fn clear(&self, folder: &Folder) -> Result<()> {
        if let Some(process) = Process::adopt(&folder.process_record()) {
            process.kill().await?;
            tracing::debug!(step = "vm-killed");
        }
        self.vmm.release(folder).await?;
        files::remove_folder(&folder.runtime_dir()).await?;
        lock(&self.state).uids.remove(folder);
        Ok(())
    }

    fn pop_ready(&self) -> Option<Spare> {
        let mut state = lock(&self.state);
        if state.ready.is_empty() {
            state.wanted = MAX_SPARES.min(state.wanted + 1);
        }
        state.ready.pop()
    }

    /// One rename hands over the monitor, so whoever clears the folder also ends that.
    fn hand_over(&self, spare: &Spare, folder: &Folder) -> Result<()> {
        fs::rename(spare.folder.runtime_dir(), folder.runtime_dir())?;
        // The next start of the supervisor removes an empty folder that stays.
        let _ = fs::remove_dir(&spare.folder.0);
        let uids = &mut lock(&self.state).uids;
        uids.remove(&spare.folder);
        uids.insert(folder.clone(), spare.uid);
        Ok(())
    }

    async fn start_afresh(&self, folder: &Folder) -> Result<(u32, Namespace)> {
        fs::create_dir(folder.runtime_dir())?;
        let uid = {
            let uids = &mut lock(&self.state).uids;
            let taken = BTreeSet::from_iter(uids.values().copied());
            let uid = (self.first_uid..).find(|uid| !taken.contains(uid)).context("no free uid")?;
            uids.insert(folder.clone(), uid);
            uid
        };
        Ok((uid, Namespace::create(&self.vmm.add_tap(uid)).await?))
    }

    async fn keep_filled(self: Arc<Self>) {
        // On Linux this sets only the calling thread, and what that thread starts.
        let _ = rustix::process::setpriority_process(None, LOWEST_PRIORITY);
        let is_full = || {
            let state = lock(&self.state);
            state.ready.len() >= state.wanted
        };
        loop {
            while is_full() {
                self.taken.notified().await;
            }
            let folder = Folder(self.store.spares().join(Uuid::now_v7().to_string()));
            match self.make(folder.clone()).await {
                Ok(spare) => lock(&self.state).ready.push(spare),
                Err(error) => {
                    tracing::warn!("cannot prepare for the next VM: {error:#}");
                    self.discard(&folder).await;
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    async fn make(&self, folder: Folder) -> Result<Spare> {
        fs::create_dir(&folder.0)?;
        let (uid, network) = self.start_afresh(&folder).await?;
        if let Some(command) = self.vmm.spare_command(&folder, uid) {
            let process = monitor::spawn(&folder, &network, command).await?.release()?;
            self.deadlines
                .within(600.0, "the monitor did not start", self.vmm.until_listening(&folder))
                .await?;
            process.reset_priority()?;
        }
        Ok(Spare { folder, uid, network })
    }

    async fn discard(&self, folder: &Folder) {
        let discard = async {
            self.clear(folder).await?;
            files::remove_folder(&folder.0).await
        };
        if let Err(error) = discard.await {
            tracing::warn!("cannot remove a spare: {error:#}");
        }
    }
}
