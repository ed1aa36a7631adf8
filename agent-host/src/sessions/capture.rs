//! Snapshots of a VM that is running.

use anyhow::Result;
use paddock_protocol::{Mebibytes, guest::Request, host_link::LogMark};

use crate::{
    audit::GuestAudit,
    platform::{machine, records},
    storage::{Snapshot, SnapshotStore, copy_names, copy_volumes},
    vm::Vm,
};

/// Captures memory and disks. Leaves the VM frozen, unless the capture fails before touching the
/// VM.
///
/// `read_audit` runs beside the guest's sync, and says how far the guest's audit log has been read.
pub async fn whole(
    snapshots: &SnapshotStore,
    vm: &Vm,
    read_audit: impl Future<Output = LogMark>,
    target: &Snapshot,
) -> Result<()> {
    snapshots.0.require_room(vm.allocation.size.memory, "a snapshot")?;
    // A synced disk also boots without the memory. A guest that hangs is captured unsynced.
    let sync = vm.guest.deadlines.within(30.0, "no sync", vm.guest.call(|| Request::Sync));
    let (audit, _) = tokio::join!(read_audit, sync);
    tracing::debug!(step = "guest-synced");
    let fill = async |draft: &Snapshot| {
        vm.freeze_into(draft).await?;
        copy_volumes(&vm.folder, draft).await?;
        copy_names(&vm.folder.names(), &draft.names()).await?;
        records::save(&draft.host_kernel(), &machine::kernel())?;
        records::save(&draft.audit_cursor(), &audit)
    };
    snapshots.commit(target, fill).await
}

/// Captures the disks alone, as a sync and a power cut would leave them. The VM runs on.
pub async fn disks(snapshots: &SnapshotStore, vm: &Vm, target: &Snapshot) -> Result<()> {
    snapshots.0.require_room(Mebibytes(0), "a snapshot")?;
    let sync = vm.guest.call(|| Request::Sync);
    vm.guest.deadlines.within(300.0, "the guest did not write out its disk", sync).await?;
    snapshots.capture_offline(&vm.folder, target).await
}

/// On success the session's own snapshot is the truth, and the VM is of no more use.
pub async fn pause(snapshots: &SnapshotStore, vm: &Vm, audit: &mut GuestAudit) -> Result<()> {
    let saved = whole(snapshots, vm, audit.drain(), &vm.folder.saved()).await;
    if saved.is_err() {
        // The VM will run on, and must never be replaced by this older state.
        snapshots.remove(&vm.folder.saved()).await?;
    }
    saved
}
