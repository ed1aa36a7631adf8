//! The initramfs that puts the guest agent into any image.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::platform::files;

/// Kernel arguments that start the agent from [`for_guests`]. The agent's own arguments follow.
pub const START_AGENT: &str = "rdinit=/agent/paddock-guest --";

/// An archive in cpio's "newc" format, which is what the kernel unpacks.
pub struct Initramfs {
    bytes: Vec<u8>,
    entries: usize,
}

impl Initramfs {
    /// Starts an archive that holds the toolbox's boot modules.
    pub fn with_modules(toolbox: &Path) -> Result<Self> {
        let mut archive = Self { bytes: Vec::new(), entries: 0 };
        archive.folder("modules");
        for module in files::list(&toolbox.join("modules"))? {
            let name = module.file_name().unwrap_or_default().display();
            archive.file(&format!("modules/{name}"), &fs::read(&module)?);
        }
        Ok(archive)
    }

    pub fn folder(&mut self, name: &str) {
        self.entry(name, 0o040_755, b"");
    }

    pub fn file(&mut self, name: &str, content: &[u8]) {
        self.entry(name, 0o100_755, content);
    }

    fn entry(&mut self, name: &str, mode: usize, content: &[u8]) {
        self.entries += 1;
        // Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
        let header = [self.entries, mode, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0];
        let header: String = header.iter().map(|field| format!("{field:08x}")).collect();
        for part in [format!("070701{header}{name}\0").as_bytes(), content] {
            self.bytes.extend(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.entry("TRAILER!!!", 0, b"");
        self.bytes
    }
}

/// `paddock-guest` is installed beside `paddock`.
pub fn installed_agent() -> Result<PathBuf> {
    let agent = std::env::current_exe()?.with_file_name("paddock-guest");
    ensure!(agent.is_file(), "{} is missing. Install it beside `paddock`", agent.display());
    Ok(agent)
}

/// The agent is a static binary, so a guest needs nothing else to start it.
pub fn for_guests(agent: &Path, toolbox: &Path) -> Result<Vec<u8>> {
    let program = fs::read(agent).with_context(|| format!("cannot read {}", agent.display()))?;
    let mut archive = Initramfs::with_modules(toolbox)?;
    archive.folder("agent");
    archive.file("agent/paddock-guest", &program);
    Ok(archive.finish())
}
