//! Snapshots, pausing and stopping. A failed attempt leaves the session running.

use std::time::Instant;

use anyhow::Result;
use paddock_protocol::host_link::{Capture, Desired, Observed};

use super::{Running, Worker};
use crate::sessions::capture;

impl Worker {
    pub(super) async fn snapshot(&mut self, desired: &Desired) -> Result<()> {
        let Some(Capture { snapshot: id, with_memory }) = self.due_snapshot(desired) else {
            return Ok(());
        };
        tracing::debug!(step = "snapshot");
        let snapshots = &self.host.snapshots;
        let target = self.host.snapshots.named(id);
        let taken = match &mut self.running {
            // The snapshot was taken just before a crash.
            _ if target.0.exists() => Ok(()),
            Some(Running { vm, .. }) if !with_memory => {
                capture::disks(snapshots, vm, &target).await
            }
            Some(Running { vm, audit, .. }) => {
                capture::whole(snapshots, vm, audit.catch_up(), &target).await
            }
            None => snapshots.capture_offline(&self.folder, &target).await,
        };
        self.thaw(desired).await;
        let error = taken.err().map(|error| format!("{error:#}"));
        match &error {
            None => self.record("snapshot_taken", Some(id.to_string())),
            Some(_) => self.record("snapshot_failed", error.clone()),
        }
        // A snapshot that is ordered with a restore keeps the state which the restore would
        // replace.
        if let Some((restore, error)) = self.due_restore(desired).zip(error.as_ref()) {
            let reason = format!("its present state cannot be kept: {error}");
            self.facts.finish(restore.operation, Some(reason));
        }
        self.facts.finish(id.0, error);
        self.save_facts()
    }

    pub(super) async fn save(&mut self, desired: &Desired) -> Result<()> {
        let restore = self.due_restore(desired);
        match restore {
            Some(_) => self.progress(desired, "saving its state, in case the restore fails"),
            None => self.report(desired, Observed::Pausing, None),
        }
        let Some(Running { vm, audit, last_busy }) = &mut self.running else { return Ok(()) };
        let Err(error) = capture::pause(&self.host.snapshots, vm, audit).await else {
            self.release_vm();
            if restore.is_none() {
                self.record("paused", self.hold_reason(desired));
            }
            return Ok(());
        };
        *last_busy = Instant::now();
        let reason = format!("its state cannot be saved: {error:#}");
        self.record("pause_failed", Some(reason.clone()));
        match (restore, self.facts.hold(&desired.orders)) {
            (Some(restore), _) => self.facts.finish(restore.operation, Some(reason)),
            // The session must not run on, so its memory is the lesser loss.
            (None, hold) if desired.fault.is_some() || hold.is_some_and(|hold| !hold.is_idle) => {
                return self.power_off(desired).await;
            }
            (None, _) => self.pause_refused = Some((desired.revision, reason)),
        }
        self.facts.hold = None;
        self.save_facts()
    }

    /// Lets a VM run again after a snapshot, also a VM that an earlier supervisor left frozen.
    pub(super) async fn thaw(&mut self, desired: &Desired) {
        let Some(Running { vm, last_busy, .. }) =
            self.running.take_if(|running| running.vm.is_frozen())
        else {
            return;
        };
        if let Err(error) = vm.thaw(|| self.identify(desired)).await {
            tracing::error!("{error:#}");
        }
        tracing::debug!(step = "thawed");
        // The snapshot has broken the connection that the audit log was being read on.
        self.own_vm(vm, last_busy);
    }

    pub(super) async fn drop_memory(&mut self, desired: &Desired) -> Result<()> {
        self.unpack_saved(desired).await?;
        self.host.snapshots.remove(&self.folder.saved()).await?;
        self.record("stopped", Some("its saved memory was dropped".to_owned()));
        Ok(())
    }

    pub(super) async fn power_off(&mut self, desired: &Desired) -> Result<()> {
        self.report(desired, Observed::Stopping, None);
        let Some(Running { vm, mut audit, .. }) = self.release_vm() else { return Ok(()) };
        audit.drain().await;
        let forced = vm.power_off().await.err().map(|error| format!("by force: {error:#}"));
        self.record("stopped", forced);
        Ok(())
    }
}
