//! Adds the CAs to a container's own stores while it runs, and takes them out before a layer is made.
//!
//! A mount over a store would be simpler, but `update-ca-certificates` and package managers replace
//! these files by renaming, which fails on a mount point.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use rustix::{
    fs::CWD,
    mount::{FsPickFlags, fsconfig_reconfigure, fspick},
};
use serde::{Deserialize, Serialize};

use super::{spec::Container, trust_mount};
use crate::{
    account::Account,
    atomic_file,
    trust::{
        authorities::{Authorities, SOURCE},
        stores::{BUNDLES, Store, nss},
    },
};

const RECORD: &str = "paddock-loans.json";
const LIBRARY_FOLDERS: &[&str] = &["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib"];
/// Chromium needs both libraries, and little else does.
const CHROMIUM_LIBRARIES: &[&str] = &["libnss3.so", "libgbm.so.1"];

#[derive(Serialize, Deserialize)]
struct Injection {
    store: Store,
    /// The store's path in the container.
    path: PathBuf,
    /// The file that the injection alone has put into an overlay's upper layer.
    copy: Option<CopyUp>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct CopyUp {
    path: PathBuf,
    inode: u64,
    changed: (i64, i64),
}

impl CopyUp {
    fn of(path: &Path) -> Option<Self> {
        let file = path.symlink_metadata().ok()?;
        let changed = (file.ctime(), file.ctime_nsec());
        Some(Self { path: path.to_owned(), inode: file.ino(), changed })
    }

    fn is_untouched(&self) -> bool {
        Self::of(&self.path).as_ref() == Some(self)
    }
}

/// Adds the CAs to each store, and records where. Safe to repeat.
pub fn inject(container: &Container, authorities: &Authorities) -> Result<()> {
    // Such a root is the guest's own, whose trust must not be reverted.
    if container.read(SOURCE).is_some_and(|trusted| trusted == authorities.pem) {
        return Ok(());
    }
    container.with_lock(|| {
        let mut injections = load(container);
        let upper = upper_layer(&container.rootfs);
        let mut stores = stores_of(container);
        let earlier = |injection: &Injection| {
            Some((injection.store.clone(), container.in_rootfs(&injection.path)?))
        };
        stores.extend(injections.iter().filter_map(earlier));
        for (store, file) in stores {
            let path = file.strip_prefix(&container.rootfs)?.to_owned();
            let copy = upper.as_ref().map(|upper| upper.join(&path)).filter(|copy| !copy.exists());
            let Ok(has_changed) = preserving_folder_mtime(&file, || store.add(&file, authorities))
            else {
                continue;
            };
            // A store that a crash left with the CAs in it needs no change, and must still be recorded.
            if has_changed || !injections.iter().any(|injection| injection.path == path) {
                injections.retain(|injection| injection.path != path);
                injections.push(Injection {
                    store,
                    path,
                    copy: copy.as_deref().and_then(CopyUp::of),
                });
            }
        }
        save(container, &injections)
    })
}

pub fn revert(container: &Container) -> Result<()> {
    if !container.bundle.join(RECORD).exists() {
        return Ok(());
    }
    container.with_lock(|| {
        let written = upper_layer(&container.rootfs).map(|upper| written_stores(&upper));
        let mut copies = Vec::new();
        // These stores get the CAs again if the container resumes.
        let mut reverted = Vec::new();
        for Injection { store, path, copy } in
            load(container).into_iter().chain(written.into_iter().flatten())
        {
            let Some(file) = container.in_rootfs(&path) else { continue };
            copies.extend(copy.filter(CopyUp::is_untouched));
            let removed = preserving_folder_mtime(&file, || store.remove(&file));
            if matches!(store, Store::NssModules(_)) {
                nss::remove_if_empty(&file);
            }
            if removed.unwrap_or(false) {
                reverted.push(Injection { store, path, copy: None });
            }
        }
        drop_copies(&container.rootfs, &copies).and(save(container, &reverted))
    })
}

/// The files that the container has written and that are named like stores. A build step may
/// have made such a file from an injected store, as `cat ca-certificates.crt own.crt >all.pem` does.
fn written_stores(upper: &Path) -> Vec<Injection> {
    let mut found = Vec::new();
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(upper.join(&folder)).into_iter().flatten().flatten() {
            let Ok(kind) = entry.file_type() else { continue };
            let path = folder.join(entry.file_name());
            if kind.is_dir() {
                folders.push(path);
            } else if let Some(store) = Store::named_like(&path).filter(|_| kind.is_file()) {
                found.push(Injection { store, path, copy: None });
            }
        }
    }
    found
}

/// The copies equal the image's files again, but each would still add its size to every layer.
fn drop_copies(rootfs: &Path, copies: &[CopyUp]) -> Result<()> {
    if copies.is_empty() {
        return Ok(());
    }
    let overlay = fspick(CWD, rootfs, FsPickFlags::FSPICK_CLOEXEC)?;
    let removed = copies
        .iter()
        .try_for_each(|copy| preserving_folder_mtime(&copy.path, || fs::remove_file(&copy.path)));
    // The overlay does not notice changes to its layers, until a remount empties its cache of names.
    fsconfig_reconfigure(overlay)?;
    Ok(removed?)
}

fn save(container: &Container, injections: &[Injection]) -> Result<()> {
    atomic_file::replace(container.bundle.join(RECORD), serde_json::to_vec(injections)?, 0o600)
}

fn load(container: &Container) -> Vec<Injection> {
    let record = fs::read(container.bundle.join(RECORD)).unwrap_or_default();
    serde_json::from_slice(&record).unwrap_or_default()
}

fn stores_of(container: &Container) -> Vec<(Store, PathBuf)> {
    let bundles = BUNDLES.iter().filter_map(|path| container.in_rootfs(path));
    let keystores = container.keystores().into_iter();
    let modules = chromium_modules(container);
    (bundles.map(|file| (Store::Bundle, file)))
        .chain(keystores.map(|file| (Store::Keystore, file)))
        .chain(modules.map(|file| (Store::NssModules(trust_mount::FOLDER.into()), file)))
        .collect()
}

fn chromium_modules(container: &Container) -> Option<PathBuf> {
    let is_installed = |library: &&str| {
        LIBRARY_FOLDERS
            .iter()
            .any(|folder| container.in_rootfs(Path::new(folder).join(library)).is_some())
    };
    if !CHROMIUM_LIBRARIES.iter().all(is_installed) {
        return None;
    }
    let process = &container.spec.process;
    let home = match process.variable("HOME") {
        Some(home) => home.to_owned(),
        None => Account::with_uid(&container.rootfs, process.uid())?.home,
    };
    let home = container.in_rootfs(home)?;
    // An absolute link in the image means something else outside the container.
    if [".pki", ".pki/nssdb", ".local"].iter().any(|part| home.join(part).is_symlink()) {
        return None;
    }
    let owner = fs::metadata(&home).ok()?;
    let modules = nss::ensure_modules_file(&home, owner.uid(), owner.gid()).ok()?;
    container.in_rootfs(modules.strip_prefix(&container.rootfs).ok()?)
}

/// The folder that takes the writes to `rootfs`, if that is an overlay.
fn upper_layer(rootfs: &Path) -> Option<PathBuf> {
    let mounts = procfs::mounts().ok()?;
    let mount = mounts.iter().rfind(|mount| Path::new(&mount.fs_file) == rootfs)?;
    let upper = mount.fs_mntops.get("upperdir")?.as_ref()?;
    // With many layers, Docker gives their paths relative to the folder that holds them all.
    Some(rootfs.ancestors().nth(2)?.join(upper)).filter(|upper| upper.is_dir())
}

/// Replacing a file changes the time of its folder, which a reproducible build would show.
fn preserving_folder_mtime<T>(file: &Path, work: impl FnOnce() -> T) -> T {
    let folder = file.parent().unwrap_or(file);
    let before = fs::metadata(folder).and_then(|folder| folder.modified());
    let outcome = work();
    let _ = before.and_then(|time| fs::File::open(folder)?.set_modified(time));
    outcome
}
