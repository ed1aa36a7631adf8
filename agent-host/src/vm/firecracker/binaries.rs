//! The programs `firecracker` and `jailer`: which this host has, and which it trusts.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    images::short_hash,
    platform::{
        files,
        programs::{command, run},
    },
    storage::{Snapshot, Store},
};

const OLDEST_SUPPORTED: (u32, u32) = (1, 15);

/// The jailer names a jail after the file that a symlink leads to, and an operator's folder can
/// change under a running host. A copy has neither problem.
pub fn import_binaries(folder: &Path, store: &Store) -> Result<PathBuf> {
    let imported = place_of_binaries(folder, store)?;
    if !imported.exists() {
        let draft = store.builds().join("binaries");
        fs::create_dir_all(&draft)?;
        for program in ["firecracker", "jailer"] {
            fs::copy(folder.join(program), draft.join(program))?;
            files::sync(&draft.join(program))?;
        }
        fs::rename(draft, &imported)?;
    }
    Ok(imported)
}

/// Every pair of programs that this host has been given stays in the store, for snapshots that come
/// back.
fn place_of_binaries(folder: &Path, store: &Store) -> Result<PathBuf> {
    let hash = short_hash(
        &[fs::read(folder.join("firecracker"))?, fs::read(folder.join("jailer"))?].concat(),
    );
    Ok(store.images().join(format!("firecracker-{hash}")))
}

/// The jailer runs as root, so programs from another host are kept only if this host has the same
/// programs.
pub(crate) fn drop_foreign_binaries(snapshot: &Snapshot, store: &Store) -> Result<()> {
    if !place_of_binaries(&snapshot.kit(), store).is_ok_and(|own| own.exists()) {
        for program in ["firecracker", "jailer"] {
            files::ignore_not_found(fs::remove_file(snapshot.kit().join(program)))?;
        }
    }
    Ok(())
}

pub async fn version(binaries: &Path) -> Result<String> {
    let firecracker = binaries.join("firecracker");
    ensure!(
        firecracker.is_file() && binaries.join("jailer").is_file(),
        "{} must hold the programs `firecracker` and `jailer`",
        binaries.display()
    );
    let printed = run(command(&firecracker.to_string_lossy()).arg("--version")).await?;
    let version = printed.split_whitespace().find_map(|word| word.strip_prefix('v'));
    Ok(version.context("Firecracker did not say its version")?.to_owned())
}

pub fn is_supported(version: &str) -> bool {
    let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_SUPPORTED
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::images;

    #[test]
    fn the_fallback_firecracker_is_refused_on_a_real_host() {
        assert!(is_supported(images::firecracker::VERSION) && is_supported("2.0.0"));
        assert!(!is_supported(images::firecracker::WHEEL_VERSION) && !is_supported("1.9.0"));
    }
}
