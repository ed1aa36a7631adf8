//! The programs `firecracker` and `jailer`: which this host has, and which it trusts.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::firecracker::{EVER_PINNED, Version};

use super::kit::MadeWith;
use crate::{
    images::{self, short_hash},
    platform::{
        files,
        programs::{command, run},
    },
    storage::{Snapshot, Store},
};

/// The jailer names a jail after the file that a symlink leads to, and an operator's folder can
/// change under a running host. A copy has neither problem.
pub fn import_binaries(folder: &Path, store: &Store) -> Result<PathBuf> {
    let imported = place_of_binaries(folder, store)?;
    if !imported.exists() {
        let draft = store.scratch();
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
/// programs. A host that is newer than the snapshot gets the release that Paddock then pinned.
pub(crate) async fn drop_foreign_binaries(
    snapshot: &Snapshot,
    store: &Store,
    cache: &Path,
) -> Result<()> {
    let is_own = || place_of_binaries(&snapshot.kit(), store).is_ok_and(|own| own.exists());
    if !is_own()
        && let Ok(MadeWith { version, .. }) = MadeWith::load(&snapshot.kit())
        && let Some(release) = EVER_PINNED.into_iter().find(|release| release.version == version)
    {
        let fetched = images::firecracker::get(release, cache).await;
        if let Err(error) = fetched.and_then(|folder| import_binaries(&folder, store)) {
            tracing::error!("{error:#}");
        }
    }
    if !is_own() {
        for program in ["firecracker", "jailer"] {
            files::ignore_not_found(fs::remove_file(snapshot.kit().join(program)))?;
        }
    }
    Ok(())
}

pub async fn version(binaries: &Path) -> Result<Version> {
    let firecracker = binaries.join("firecracker");
    ensure!(
        firecracker.is_file() && binaries.join("jailer").is_file(),
        "{} must hold the programs `firecracker` and `jailer`",
        binaries.display()
    );
    let printed = run(command(&firecracker.to_string_lossy()).arg("--version")).await?;
    let version = printed.split_whitespace().find_map(|word| word.strip_prefix('v'));
    Ok(version.context("Firecracker did not say its version")?.parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_snapshot_keeps_its_programs_only_if_they_are_a_pinned_releases() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::without_reflinks(root.path());
        let cache = root.path().join("cache");
        let write_programs = |folder: &Path, content: &str| {
            fs::create_dir_all(folder).unwrap();
            for program in ["firecracker", "jailer"] {
                fs::write(folder.join(program), content).unwrap();
            }
        };
        let older = EVER_PINNED[1];
        write_programs(&images::firecracker::folder_of(older, &cache), "official");
        for (content, is_kept) in [("official", true), ("forged", false)] {
            let snapshot = Snapshot(root.path().join(content));
            write_programs(&snapshot.kit(), content);
            MadeWith { cpu: String::new(), version: older.version }.save(&snapshot.kit()).unwrap();
            drop_foreign_binaries(&snapshot, &store, &cache).await.unwrap();
            assert_eq!(snapshot.kit().join("jailer").exists(), is_kept, "{content}");
        }
    }
}
