//! The cgroup in which the jailer confines each VM.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use backon::{ConstantBuilder, Retryable};

use crate::storage::Folder;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
pub const PARENT: &str = "paddock";

pub fn path(folder: &Folder) -> PathBuf {
    Path::new(CGROUP_ROOT).join(PARENT).join(folder.id())
}

/// Retries for a while, since KVM's own threads leave a moment after the process.
pub async fn remove(folder: &Folder) -> Result<()> {
    let cgroup = path(folder);
    let backoff = ConstantBuilder::new().with_delay(Duration::from_millis(20)).with_max_times(500);
    let attempt = || async { fs::remove_dir(&cgroup) };
    let _ = attempt.retry(backoff).when(|error| error.kind() == ErrorKind::ResourceBusy).await;
    ensure!(!cgroup.exists(), "cannot remove {}", cgroup.display());
    Ok(())
}

pub fn check_controllers() -> Result<()> {
    let controllers =
        fs::read_to_string(Path::new(CGROUP_ROOT).join("cgroup.controllers")).unwrap_or_default();
    for needed in ["cpu", "memory", "pids"] {
        ensure!(
            controllers.split_whitespace().any(|controller| controller == needed),
            "{CGROUP_ROOT} has no cgroup v2 controller `{needed}`, so VMs could not be limited. \
             Boot with systemd.unified_cgroup_hierarchy=1"
        );
    }
    Ok(())
}
