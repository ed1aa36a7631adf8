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
use uuid::Uuid;

use crate::{
    platform::{
        files,
        programs::{Started, command, run},
    },
    storage::Store,
};

const BUILD_TIMEOUT: Duration = Duration::from_secs(3600);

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
