//! Saving a host's sessions before the host stops.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use paddock_protocol::event::{Action, Detail};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use crate::{
    audit::GuestAudit,
    sessions::capture,
    spool::Spool,
    storage::{Folder, SnapshotStore},
    vm::{Launcher, Vm},
};

/// More snapshots at once would only share the disk, and each would take as long as all.
const PAUSES_AT_ONCE: usize = 4;
/// systemd cuts a shutdown short after 30 minutes. The rest of that time is for powering off.
const PAUSING_TIME: Duration = Duration::from_mins(20);
/// The guests that are left write out their caches all at once.
const POWER_OFF_SECONDS: f64 = 240.0;

/// Pauses as many sessions as time and the store's room allow, and powers the rest off.
pub async fn save_all(
    launcher: &Launcher,
    snapshots: &SnapshotStore,
    spool: &Arc<Spool>,
    folders: &[Folder],
) -> Result<()> {
    let mut vms: Vec<Vm> = folders.iter().filter_map(|folder| launcher.adopt(folder)).collect();
    // With the smallest first, the most sessions keep their memory.
    vms.sort_by_key(|vm| vm.allocation.size.memory);
    let turns = Turns::for_time(PAUSING_TIME);
    let save = async |vm: &Vm| {
        let Ok(session) = vm.folder.id().parse() else { return };
        let mut audit = GuestAudit::follow(session, vm, spool.clone());
        let Err(error) = turns.take(capture::pause(snapshots, vm, &mut audit)).await else {
            // The next snapshot can use this VM's memory as its page cache. A failure comes again below.
            let _ = launcher.clear(&vm.folder).await;
            return;
        };
        let reason = format!("its host stopped, and could not pause it: {error:#}");
        tracing::warn!(%session, "{reason}");
        // A snapshot that came about at the last moment would override what the guest writes now.
        let _ = snapshots.remove(&vm.folder.saved()).await;
        audit.drain().await;
        let _ = vm.power_off_within(POWER_OFF_SECONDS).await;
        spool.record(session, Detail::Lifecycle(Action::new("host", "stopped", Some(reason))));
    };
    join_all(vms.iter().map(save)).await;
    join_all(folders.iter().map(|folder| launcher.clear(folder))).await.into_iter().collect()
}

struct Turns {
    permits: Semaphore,
    deadline: Instant,
}

impl Turns {
    fn for_time(time: Duration) -> Self {
        Self { permits: Semaphore::new(PAUSES_AT_ONCE), deadline: Instant::now() + time }
    }

    /// Turns come in the order of the calls.
    async fn take(&self, pause: impl Future<Output = Result<()>>) -> Result<()> {
        let in_turn = async {
            let _turn = self.permits.acquire().await?;
            anyhow::ensure!(Instant::now() < self.deadline, "there was no time left");
            pause.await
        };
        timeout_at(self.deadline, in_turn).await.map_err(|_| anyhow!("there was no time left"))?
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn a_full_host_pauses_a_few_sessions_at_a_time_until_its_time_is_up() {
        let running = Cell::new(0);
        let most = Cell::new(0);
        let pause = async || {
            most.set(most.get().max(running.replace(running.get() + 1) + 1));
            tokio::task::yield_now().await;
            running.set(running.get() - 1);
            Ok(())
        };
        for (time, paused, at_once) in [(PAUSING_TIME, 20, PAUSES_AT_ONCE), (Duration::ZERO, 0, 0)]
        {
            let turns = Turns::for_time(time);
            let outcomes = join_all((0..20).map(|_| turns.take(pause()))).await;
            assert_eq!((outcomes.iter().flatten().count(), most.take()), (paused, at_once));
        }
    }
}
