//! The parts of the host that every session's worker uses.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use paddock_protocol::{SessionId, api::StoreUsage, approval::Logbook, host_link::Desired};

use super::{record_store::RecordStore, reports::Reports, templates::Templates};
use crate::{
    egress::EgressHandle,
    network::Namespace,
    spool::Spool,
    storage::{Folder, SnapshotStore, Store, Volumes},
    vm::Launcher,
};

pub struct Host {
    pub records: RecordStore,
    pub store: Store,
    /// As last measured.
    pub store_usage: Mutex<Option<StoreUsage>>,
    pub cache_dir: PathBuf,
    pub launcher: Arc<Launcher>,
    pub templates: Arc<Templates>,
    pub snapshots: SnapshotStore,
    pub volumes: Volumes,
    pub egress: Arc<EgressHandle>,
    pub spool: Arc<Spool>,
    pub reports: Reports,
}

impl Host {
    /// `None` also if the logbook cannot be read. The egress process then starts another.
    pub(super) fn logbook(&self, session: SessionId) -> Option<Logbook> {
        self.egress.logbook(session).load().ok().flatten()
    }

    /// Returns once the session's traffic is served by its spec.
    pub(super) async fn attach(
        &self,
        desired: &Desired,
        folder: &Folder,
        network: &Namespace,
    ) -> Result<()> {
        self.egress.attach(desired, network, [folder.names(), self.records.ledger(desired)]).await
    }
}
