//! Whether this machine has room for an installation.

use std::path::Path;

use anyhow::{Result, ensure};
use paddock_agent_host::storage::free_space;
use paddock_protocol::Mebibytes;

/// Enough for the images, and a few sessions.
const NEEDED_SPACE: Mebibytes = Mebibytes::gib(10);

/// How much to reserve for the store of a KVM host, when the user has not said.
pub fn default_store_size(folder: &Path) -> Result<Mebibytes> {
    check(folder)?;
    Ok(Mebibytes(free_space(folder)?.0 / 2))
}

pub fn check(folder: &Path) -> Result<String> {
    require(folder, NEEDED_SPACE)
}

pub fn require(folder: &Path, needed: Mebibytes) -> Result<String> {
    let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(folder);
    let free = free_space(existing)?;
    ensure!(free >= needed, "{} has only {free} free. Make room for {needed}", existing.display());
    Ok(format!("{}G free in {}", free.0 / 1024, existing.display()))
}
