//! The cgroup of each VM. The jailer cannot make it, since a jailer may have run before its VM is known.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use backon::{ConstantBuilder, Retryable};
use paddock_protocol::{Mebibytes, Resources};

use crate::storage::Folder;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
const PARENT: &str = "paddock";
/// What Firecracker and its page cache may use beyond the guest's memory.
const MEMORY_OVERHEAD: Mebibytes = Mebibytes(128);

/// Makes the cgroup, and moves the process into it. The move waits for the kernel's other CPUs.
pub async fn confine(folder: &Folder, size: Resources, pid: i32) -> Result<()> {
    let cgroup = path(folder);
    fs::create_dir_all(&cgroup)?;
    for parent in [Path::new(CGROUP_ROOT), &Path::new(CGROUP_ROOT).join(PARENT)] {
        fs::write(parent.join("cgroup.subtree_control"), "+cpu +memory +pids")?;
    }
    // A quarter of a CPU is for the thread that emulates devices.
    fs::write(cgroup.join("cpu.max"), format!("{} 100000", size.cpus * 100_000 + 25_000))?;
    fs::write(cgroup.join("memory.max"), memory_limit(size).to_string())?;
    fs::write(cgroup.join("pids.max"), (size.cpus + 16).to_string())?;
    // A guest's memory must not reach the host's swap. A kernel without swap has no such file.
    let _ = fs::write(cgroup.join("memory.swap.max"), "0");
    Ok(tokio::fs::write(cgroup.join("cgroup.procs"), pid.to_string()).await?)
}

fn memory_limit(size: Resources) -> u64 {
    // Page tables grow with the guest.
    size.memory.bytes() + size.memory.bytes() / 128 + MEMORY_OVERHEAD.bytes()
}

/// A snapshot passes through the page cache, which counts against the VM's limit. A guest that uses all
/// its memory leaves no room for that. The guest is paused meanwhile, and so gains nothing.
pub async fn make_room_for_snapshot(folder: &Folder, size: Resources) -> Result<()> {
    limit_memory(folder, 2 * memory_limit(size)).await
}

pub async fn restore_memory_limit(folder: &Folder, size: Resources) -> Result<()> {
    limit_memory(folder, memory_limit(size)).await
}

/// The write waits until the kernel has reclaimed what is over the limit.
async fn limit_memory(folder: &Folder, bytes: u64) -> Result<()> {
    Ok(tokio::fs::write(path(folder).join("memory.max"), bytes.to_string()).await?)
}

fn path(folder: &Folder) -> PathBuf {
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
