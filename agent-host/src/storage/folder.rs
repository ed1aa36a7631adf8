//! Where a VM's files are.

use std::path::PathBuf;

use super::snapshot::Snapshot;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// A name that is unique on this host.
    pub fn id(&self) -> String {
        self.0.file_name().unwrap_or_default().display().to_string()
    }

    pub fn disk(&self) -> PathBuf {
        self.0.join("disk.ext4")
    }

    pub fn volume(&self, index: usize) -> PathBuf {
        self.0.join(format!("volume-{index}.ext4"))
    }

    pub fn volumes(&self) -> Vec<PathBuf> {
        (0..).map(|index| self.volume(index)).take_while(|volume| volume.exists()).collect()
    }

    /// The addresses that the guest has been given for names.
    pub(crate) fn names(&self) -> PathBuf {
        self.0.join("names")
    }

    /// The session's own snapshot. It exists while the session is paused, and then overrides the
    /// disk and any VM.
    pub(crate) fn saved(&self) -> Snapshot {
        Snapshot(self.0.join("saved"))
    }

    /// Holds all that belongs to one run of the VM.
    pub fn runtime_dir(&self) -> PathBuf {
        self.0.join("run")
    }

    /// The VM's memory as it was when the monitor last began to count changed pages.
    pub(crate) fn base_memory(&self) -> PathBuf {
        self.runtime_dir().join("base")
    }

    pub(crate) fn process_record(&self) -> PathBuf {
        self.runtime_dir().join("process.json")
    }

    pub(crate) fn audit_cursor(&self) -> PathBuf {
        self.runtime_dir().join("audit.json")
    }

    pub(crate) fn console(&self) -> PathBuf {
        self.runtime_dir().join("console")
    }

    pub(crate) fn allocation_record(&self) -> PathBuf {
        self.runtime_dir().join("run.json")
    }

    /// A file that exists if the monitor does not count this VM's changed pages.
    pub(crate) fn untracked_marker(&self) -> PathBuf {
        self.runtime_dir().join("untracked")
    }

    /// A file that exists while the VM's balloon may be inflated.
    pub(crate) fn balloon_marker(&self) -> PathBuf {
        self.runtime_dir().join("inflated")
    }

    pub(crate) fn frozen_marker(&self) -> PathBuf {
        self.runtime_dir().join("frozen")
    }

    /// A file that exists once the guest has confirmed its identity. No other VM is worth adopting.
    pub(crate) fn ready_marker(&self) -> PathBuf {
        self.runtime_dir().join("ready")
    }
}
