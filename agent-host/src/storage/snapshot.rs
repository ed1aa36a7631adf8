//! Where a snapshot's files are: a disk, and usually the memory and device state from the same
//! instant.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct Snapshot(pub PathBuf);

impl Snapshot {
    pub fn disk(&self) -> PathBuf {
        self.0.join("disk.ext4")
    }

    pub fn memory(&self) -> PathBuf {
        self.0.join("memory")
    }

    pub fn state(&self) -> PathBuf {
        self.0.join("state")
    }

    /// The very programs and toolbox that the VM was running with.
    pub fn kit(&self) -> PathBuf {
        self.0.join("kit")
    }

    pub(crate) fn volume(&self, index: usize) -> PathBuf {
        self.0.join(format!("volume-{index}.ext4"))
    }

    pub(crate) fn has_memory(&self) -> bool {
        self.memory().exists() || self.state().exists()
    }

    pub(crate) fn audit_cursor(&self) -> PathBuf {
        self.0.join("audit.json")
    }

    /// The release of the host's kernel when the memory was saved.
    pub(crate) fn host_kernel(&self) -> PathBuf {
        self.0.join("host-kernel.json")
    }

    pub(crate) fn names(&self) -> PathBuf {
        self.0.join("names")
    }
}
