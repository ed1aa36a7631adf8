//! What a VM is made from: a kernel with its toolbox, the built-in templates, and Firecracker.
//!
//! Each image is built or fetched once into a cache folder that is named for its recipe, and
//! appears there whole or not at all. The host then copies the image into the store under an id
//! that is unique to that build, since a snapshot works only with the very bytes that the snapshot
//! was made from.

pub mod firecracker;
pub mod initramfs;

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use uuid::Uuid;

use crate::{
    platform::{
        files,
        programs::{Started, command, run},
    },
    storage::Store,
};

const BUILD_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long another release's image stays after its last use, in case that release comes back.
const UNUSED_LIFETIME: Duration = Duration::from_hours(14 * 24);
/// The keys that sign Debian 13. Older systems, such as Ubuntu 22.04, do not have them.
const DEBIAN_KEYS: &str = include_str!("debian-keys.asc");

#[derive(Clone, Copy, PartialEq)]
pub struct Recipe {
    name: &'static str,
    script: &'static str,
}

pub const TOOLBOX: Recipe = Recipe {
    name: "toolbox",
    script: concat!(include_str!("runtimes.sh"), include_str!("toolbox.sh")),
};
pub const BASE: Recipe = Recipe { name: "base", script: include_str!("base.sh") };

pub const DEV: Recipe = Recipe { name: "dev", script: include_str!("dev.sh") };

impl Recipe {
    fn whole_script(self) -> String {
        format!("{}\n{}", include_str!("debian.sh"), self.script)
    }

    /// Where the built image is.
    pub fn folder(self, cache: &Path) -> PathBuf {
        cache.join(format!("{}-{}", self.name, short_hash(self.whole_script().as_bytes())))
    }

    pub async fn build(self, cache: &Path) -> Result<PathBuf> {
        self.build_in(self.folder(cache)).await
    }

    /// Builds the image again from today's packages. The old build stays until the new build is
    /// whole.
    pub async fn refresh(self, cache: &Path) -> Result<PathBuf> {
        let folder = self.folder(cache);
        let next = self.folder(cache).with_extension("next");
        files::remove_folder(&next).await?;
        self.build_in(next.clone()).await?;
        fs::create_dir_all(&folder)?;
        renameat_with(CWD, &next, CWD, &folder, RenameFlags::EXCHANGE)?;
        files::remove_folder(&next).await?;
        Ok(folder)
    }

    /// Copies the image into the store, where jails can link to its files, in place of any older
    /// build. Whatever still needs an older build has its own link or reflink.
    pub(crate) async fn import(self, cache: &Path, store: &Store) -> Result<PathBuf> {
        let cached = self.build(cache).await?;
        let imported = store.images().join(format!("{}-{}", self.name, build_id(&cached)?));
        if !imported.exists() {
            let draft = store.builds().join(format!("import-{}", self.name));
            files::remove_folder(&draft).await?;
            let mut copy = command("cp");
            copy.args(["-R", "--preserve=mode", "--sparse=auto"]).arg(&cached).arg(&draft);
            Started::new(&mut copy)?.finish(b"", BUILD_TIMEOUT).await?;
            rustix::fs::syncfs(File::open(&draft)?)?;
            fs::rename(draft, &imported)?;
            remove_older(&imported, self.name).await?;
        }
        Ok(imported)
    }

    async fn build_in(self, folder: PathBuf) -> Result<PathBuf> {
        let name = self.name;
        fill_once(folder, async |draft| {
            tracing::info!("building the {name} image");
            let mut shell = command("sh");
            shell.arg("-c").arg(format!("umask 022\n{}", self.whole_script())).current_dir(draft);
            let keys = NamedTempFile::with_suffix(".asc")?;
            fs::write(&keys, DEBIAN_KEYS)?;
            // apt reads the keys as a user of its own.
            fs::set_permissions(&keys, Permissions::from_mode(0o644))?;
            shell.env("DEBIAN_KEYS", keys.path());
            Started::new(&mut shell)?.finish(b"", BUILD_TIMEOUT).await.map(drop)
        })
        .await
        .with_context(|| format!("cannot build the {name} image"))
    }
}

/// Has `fill` make the contents of `folder`, unless the folder exists. Callers in other processes
/// wait.
async fn fill_once(
    folder: PathBuf,
    fill: impl AsyncFnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    if folder.exists() {
        return Ok(folder);
    }
    ensure!(rustix::process::geteuid().is_root(), "only root can fill {}", folder.display());
    let cache = folder.parent().context("the cache is in no folder")?;
    fs::create_dir_all(cache)?;
    let lock = File::open(cache)?;
    let _lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
    if !folder.exists() {
        let draft = cache.join("draft");
        // An interrupted build may have left the machine's /dev and /proc mounted in the draft.
        run(command("rm").args(["-rf", "--one-file-system"]).arg(&draft)).await?;
        fs::create_dir(&draft)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
        fill(&draft).await?;
        fs::write(draft.join("id"), Uuid::now_v7().simple().to_string())?;
        run(command("chmod").args(["-R", "a+rX"]).arg(&draft)).await?;
        rustix::fs::syncfs(File::open(&draft)?)?;
        fs::rename(draft, &folder)?;
    }
    Ok(folder)
}

/// Removes the images of other releases that no host has used for a while. Sessions and snapshots have
/// their own copies.
pub async fn remove_unused(cache: &Path) -> Result<()> {
    for recipe in [TOOLBOX, BASE, DEV] {
        let current = recipe.folder(cache);
        // The emulated host's cache is read-only.
        let _ = files::touch(&current);
        for other in files::list(cache)? {
            let is_other =
                other != current && files::name_starts_with(&other, &format!("{}-", recipe.name));
            if is_other && files::age(&other)? > UNUSED_LIFETIME {
                // Without its id, a folder that is half removed is known to be damaged.
                files::ignore_not_found(fs::remove_file(other.join("id")))?;
                files::remove_folder(&other).await?;
            }
        }
    }
    Ok(())
}

pub fn build_id(cached: &Path) -> Result<String> {
    fs::read_to_string(cached.join("id"))
        .with_context(|| format!("{} is damaged. Remove it", cached.display()))
}

pub(crate) async fn remove_older(current: &Path, name: &str) -> Result<()> {
    for other in files::list(current.parent().unwrap_or(current))? {
        if other != current && files::name_starts_with(&other, &format!("{name}-")) {
            files::remove_folder(&other).await?;
        }
    }
    Ok(())
}

pub fn short_hash(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..8])
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[tokio::test]
    async fn only_other_releases_images_expire() {
        let cache = tempfile::tempdir().unwrap();
        let cache = cache.path();
        let kept =
            [BASE.folder(cache), cache.join("firecracker-1.16.2"), cache.join("toolbox-recent")];
        for folder in kept.iter().chain([&cache.join("toolbox-old")]) {
            fs::create_dir(folder).unwrap();
            File::open(folder)
                .unwrap()
                .set_modified(SystemTime::now() - UNUSED_LIFETIME * 2)
                .unwrap();
        }
        files::touch(&kept[2]).unwrap();
        remove_unused(cache).await.unwrap();
        assert_eq!(files::list(cache).unwrap(), kept);
    }
}
