//! Disks, snapshots and volumes, as files. Nothing here talks to a VM.

mod copy;
mod folder;
mod footprint;
mod image;
mod snapshot;
mod snapshot_store;
mod store;
pub(crate) mod usage;
mod volumes;

pub(crate) use self::{
    copy::link_files,
    footprint::footprint,
    snapshot_store::{SnapshotStore, copy_names, copy_volumes},
    volumes::{VolumeContent, Volumes},
};
pub use self::{
    copy::{reflink, reflink_unsynced},
    folder::Folder,
    snapshot::Snapshot,
    store::Store,
};
pub use crate::platform::files::free_space;
