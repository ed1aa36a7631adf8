//! Starting a VM. The source of a start is left whole until the guest has answered.

use std::{
    fs::{self, File},
    path::Path,
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use paddock_protocol::{
    Mebibytes,
    guest::{Identity, Request},
    host_link::{Desired, LogMark, Restore, RestoreMode},
    template,
};
use uuid::Uuid;

use super::Worker;
use crate::{
    platform::{files, machine, records},
    sessions::plan::Origin,
    storage::{Snapshot, VolumeContent, reflink},
    vm::Vm,
};

impl Worker {
    pub(super) async fn start(&mut self, origin: Origin, desired: &Desired) -> Result<()> {
        let mut intents = self.intents.clone();
        let restore = self.due_restore(desired);
        let has_memory = self.folder.saved().has_memory();
        tracing::debug!(step = "start");
        let start = async {
            if let Some(fault) = &desired.fault {
                bail!("{fault}");
            }
            match (origin, restore) {
                (Origin::Snapshot | Origin::Template, _)
                    if desired.orders.unavailable.is_some() =>
                {
                    bail!(desired.orders.unavailable.clone().unwrap_or_default())
                }
                (Origin::Template, _) if desired.orders.has_run => {
                    bail!("its disk is not on this host")
                }
                (Origin::Snapshot, Some(restore)) => self.restore(desired, restore).await,
                (Origin::Saved, _) => self.resume(desired).await,
                (Origin::Template, _) => self.create(desired).await,
                _ => self.boot(desired).await,
            }
        };
        let started = tokio::select! {
            started = start => started,
            _ = intents.wait_for(|newer| newer.goal.is_removal()) => return Ok(()),
        };
        // The saved state goes before the facts are written, so that a crash in between repeats a
        // restore instead of undoing the restore.
        let started = match started {
            Ok(vm) => self.host.snapshots.remove(&self.folder.saved()).await.map(|()| vm),
            failed => failed,
        };
        let error = started.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(restore) = restore {
            self.facts.finish(restore.operation, error.clone());
            // Taken from now on, the snapshot would not be of the state before the restore.
            if let Some(kept) = self.due_snapshot(desired) {
                self.facts.finish(kept.snapshot.0, Some("it had no disk on this host".to_owned()));
            }
        }
        let Ok(vm) = started else {
            if restore.is_some() && self.facts.has_run {
                self.record("restore_failed", error);
                return self.save_facts();
            }
            return self.fail(desired, error.unwrap_or_default());
        };
        self.facts.has_run = true;
        self.facts.failure = None;
        self.save_facts()?;
        tracing::debug!(step = "facts-saved");
        vm.mark_ready()?;
        tracing::debug!(step = "ready");
        match (origin, restore) {
            (_, Some(restore)) => {
                self.record("restored", Some(format!("from snapshot {}", restore.snapshot)))
            }
            (Origin::Template, _) => self.record("started", None),
            (Origin::Saved, _) if has_memory => self.record("resumed", None),
            _ => {
                self.record("booted", Some("from its disk; what was in memory is lost".to_owned()))
            }
        }
        self.confirmed_name = Some(desired.spec.name.clone());
        self.own_vm(vm, Instant::now());
        Ok(())
    }

    async fn create(&self, desired: &Desired) -> Result<Vm> {
        let spec = &desired.spec;
        let progress = |detail: &str| self.progress(desired, detail);
        self.host.store.require_room(Mebibytes(0), "a new session")?;
        // A snapshot has a fixed set of disks.
        if spec.is_builder || !spec.volumes.is_empty() {
            self.copy_disk(&self.host.templates.disk(&spec.image, progress).await?).await?;
            let blank = &self.host.templates.built_in(template::BLANK).await?;
            self.host
                .volumes
                .attach(&self.folder, &spec.volumes, VolumeContent::Current { blank })
                .await?;
            return self.boot(desired).await;
        }
        let snapshot = self.host.templates.snapshot(spec, progress).await?;
        self.unpack(&snapshot).await?;
        let launched = self.launch(desired, Some(&snapshot)).await;
        if launched.is_err() {
            // The snapshot may be damaged, and would then fail every session of this size.
            self.host.snapshots.remove(&snapshot).await?;
        }
        launched
    }

    async fn boot(&self, desired: &Desired) -> Result<Vm> {
        self.progress(desired, "booting from its disk");
        self.launch(desired, None).await
    }

    async fn resume(&self, desired: &Desired) -> Result<Vm> {
        self.progress(desired, "resuming");
        let saved = self.folder.saved();
        let name = &desired.spec.name;
        self.unpack_saved(desired).await?;
        self.launch_from(desired, &saved, true, |mark| mark).await.with_context(|| {
            format!(
                "its memory cannot be restored (`paddock stop {name}` drops it, and `paddock start {name}` then boots its disk)"
            )
        })
    }

    async fn restore(&self, desired: &Desired, restore: Restore) -> Result<Vm> {
        self.progress(desired, "restoring the snapshot");
        let snapshot = self.host.snapshots.named(restore.snapshot);
        ensure!(snapshot.0.exists(), "the snapshot is not on its host");
        if restore.mode == RestoreMode::Rescue {
            self.copy_disk(&self.host.templates.disk(&desired.spec.image, |_| {}).await?).await?;
            reflink(&snapshot.disk(), &self.folder.volume(0), 0o600).await?;
            return self.boot(desired).await;
        }
        if self.facts.has_run && !self.folder.saved().0.exists() {
            self.host.snapshots.capture_offline(&self.folder, &self.folder.saved()).await?;
        }
        self.unpack(&snapshot).await?;
        self.host
            .volumes
            .attach(&self.folder, &desired.spec.volumes, VolumeContent::Restored(&snapshot))
            .await?;
        // From here the guest's audit log differs from the log that the server has seen.
        let new_log = |mark| LogMark { log: Uuid::now_v7(), ..mark };
        let launched =
            self.launch_from(desired, &snapshot, restore.mode == RestoreMode::Whole, new_log).await;
        launched.context("the snapshot cannot be restored (`--disk-only` does without its memory)")
    }

    /// Gives a first disk to a session that has never run.
    async fn copy_disk(&self, image: &Path) -> Result<()> {
        self.save_facts()?;
        files::remove_folder(&self.folder.0).await?;
        fs::create_dir_all(&self.folder.0)?;
        reflink(image, &self.folder.disk(), 0o600).await.map(drop)
    }

    pub(super) async fn unpack_saved(&self, desired: &Desired) -> Result<()> {
        let saved = self.folder.saved();
        self.unpack(&saved).await?;
        self.host
            .volumes
            .attach(&self.folder, &desired.spec.volumes, VolumeContent::Paused(&saved))
            .await
    }

    /// Makes the snapshot's disk the session's.
    async fn unpack(&self, snapshot: &Snapshot) -> Result<()> {
        if !self.facts.has_run {
            // From here on a missing record means a lost record, and not a session that never ran.
            self.save_facts()?;
        }
        self.host.snapshots.unpack(snapshot, &self.folder).await?;
        tracing::debug!(step = "disk-created");
        Ok(())
    }

    async fn launch_from(
        &self,
        desired: &Desired,
        snapshot: &Snapshot,
        with_memory: bool,
        cursor: impl FnOnce(LogMark) -> LogMark,
    ) -> Result<Vm> {
        if !(with_memory && snapshot.has_memory()) {
            return self.launch(desired, None).await;
        }
        let mark = records::load(&snapshot.audit_cursor())?.context("it is incomplete")?;
        let launched = self.launch(desired, Some(snapshot)).await;
        let vm = launched.map_err(|error| with_kernel_change(error, snapshot))?;
        records::save_until_reboot(&self.folder.audit_cursor(), &cursor(mark))?;
        Ok(vm)
    }

    async fn launch(&self, desired: &Desired, snapshot: Option<&Snapshot>) -> Result<Vm> {
        let size = desired.spec.size;
        if fs::metadata(self.folder.disk()).context("its disk is missing")?.len()
            < size.disk.bytes()
        {
            File::options().write(true).open(self.folder.disk())?.set_len(size.disk.bytes())?;
        }
        let prepared = self.host.launcher.prepare(&self.folder, size).await?;
        self.host.attach(desired, &self.folder, &prepared.network).await?;
        tracing::debug!(step = "egress-attached");
        // A template's snapshot has no connections.
        let has_lost_connections =
            snapshot.is_some() && (self.facts.has_run || desired.orders.restore.is_some());
        let identify =
            || Request::Identify(Identity { has_lost_connections, ..self.identity(desired) });
        let vm = self.host.launcher.launch(prepared, snapshot, identify).await?;
        tracing::debug!(step = "guest-identified");
        vm.limit_disks(desired.spec.disk_rate).await?;
        Ok(vm)
    }

    pub(super) fn identify(&self, desired: &Desired) -> Request {
        Request::Identify(self.identity(desired))
    }

    fn identity(&self, desired: &Desired) -> Identity {
        Identity {
            session: self.session,
            hostname: desired.spec.name.clone(),
            time: SystemTime::now(),
            entropy: rand::random(),
            trusted_cas: self.host.egress.trusted_cas(),
            volumes: desired.spec.volumes.iter().map(|mount| mount.path.clone()).collect(),
            is_template: false,
            has_lost_connections: false,
        }
    }
}

/// Memory usually opens under a newer kernel, so a change is named only once a restore has failed.
fn with_kernel_change(error: anyhow::Error, snapshot: &Snapshot) -> anyhow::Error {
    let now = machine::kernel();
    match records::load::<String>(&snapshot.host_kernel()) {
        Ok(Some(then)) if then != now => {
            error.context(format!("it was saved under the host's kernel {then}, and this is {now}"))
        }
        _ => error,
    }
}
