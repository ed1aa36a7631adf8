//! Whether this machine has room for an installation.

use std::path::Path;

use anyhow::{Result, ensure};
use paddock_agent_host::storage::free_space;
use paddock_protocol::Mebibytes;

/// Enough for the images, and a few sessions.
const NEEDED_SPACE: Mebibytes = Mebibytes::gib(10);
const MAX_DEFAULT_STORE: Mebibytes = Mebibytes::gib(100);

/// How much to reserve for the store of a KVM host, when the user has not said.
pub fn default_store_size(folder: &Path) -> Result<Mebibytes> {
    check(folder)?;
    Ok(Mebibytes(free_space(folder)?.0 / 2).min(MAX_DEFAULT_STORE))
}

pub fn check(folder: &Path) -> Result<String> {
    let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(folder);
    let free = free_space(existing)?;
    ensure!(
        free >= NEEDED_SPACE,
        "{} has only {free} free. Make room for {NEEDED_SPACE}",
        existing.display()
    );
    Ok(format!("{}G free in {}", free.0 / 1024, existing.display()))
}
