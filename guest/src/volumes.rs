//! Volumes are the disks after the toolbox. PID 1 mounts them out of the way, and the host says
//! later where they belong.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
};

use anyhow::Result;

use crate::{
    image_config::{ImageConfig, find_account},
    mounts::{bind_at, grow, mount_at, mount_disk},
};

const FOLDER: &str = "/run/paddock/volumes";

pub fn mount_all() {
    let devices = ('c'..='z').map(|letter| format!("/dev/vd{letter}"));
    for (index, device) in devices.take_while(|device| Path::new(device).exists()).enumerate() {
        let target = format!("{FOLDER}/{index}");
        let mounted = mount_disk(&target, &device);
        if let Err(error) = mounted.and_then(|()| grow(&device, &target)) {
            eprintln!("{error:#}");
        }
    }
}

/// Binds each volume at the path that the host names. Safe to repeat.
pub fn bind_all(paths: &[String]) -> Result<()> {
    let device = |path: &str| fs::metadata(path).map(|found| found.dev()).ok();
    for (index, path) in paths.iter().enumerate() {
        let source = format!("{FOLDER}/{index}");
        if device(&source) == device(FOLDER) {
            // This volume did not mount. The session must stay reachable for the repair, and writes
            // must not land on the root disk.
            mount_at(&source, "tmpfs", "tmpfs", "ro")?;
        }
        if device(path) != device(&source) {
            bind_at(path, &source)?;
            let is_new =
                fs::read_dir(path)?.flatten().all(|entry| entry.file_name() == "lost+found");
            if is_new && let Ok(user) = find_account(ImageConfig::load().user()) {
                let _ = chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()));
            }
        }
    }
    Ok(())
}

/// Where every volume and the root filesystem are mounted.
pub fn mount_points() -> impl Iterator<Item = PathBuf> {
    let volumes = fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|entry| entry.path());
    volumes.chain(["/".into()])
}

/// Writes out the root filesystem and every volume.
pub fn sync() -> Result<()> {
    mount_points().try_for_each(|folder| Ok(rustix::fs::syncfs(File::open(folder)?)?))
}
