//! Where a VM's files are.

use std::path::PathBuf;

use super::snapshot::Snapshot;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// Unique on this host.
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

    /// Exists while the session is paused, and then makes its disk and any VM worthless.
    pub(crate) fn saved(&self) -> Snapshot {
        Snapshot(self.0.join("saved"))
    }

    pub fn run(&self) -> PathBuf {
        self.0.join("run")
    }

    pub(crate) fn process_record(&self) -> PathBuf {
        self.run().join("process.json")
    }

    pub(crate) fn audit_cursor(&self) -> PathBuf {
        self.run().join("audit.json")
    }

    pub(crate) fn console(&self) -> PathBuf {
        self.run().join("console")
    }

    pub(crate) fn run_record(&self) -> PathBuf {
        self.run().join("run.json")
    }

    pub(crate) fn frozen_marker(&self) -> PathBuf {
        self.run().join("frozen")
    }

    /// Exists once the guest has confirmed who it is. Any other VM is not worth adopting.
    pub(crate) fn ready_marker(&self) -> PathBuf {
        self.run().join("ready")
    }
}
