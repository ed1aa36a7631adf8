//! Whether this machine can really run Firecracker. That `/dev/kvm` opens proves nothing: some
//! nested hypervisors offer a KVM on which no ordinary kernel boots.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use paddock_protocol::guest::PROBE_MARKER;
use serde_json::json;

pub use super::cgroups::check_controllers;
#[cfg(target_arch = "x86_64")]
pub use super::kvm::run_tiny_guest;
use super::requests::KERNEL_ARGUMENTS;
use crate::{
    images::initramfs,
    platform::{
        machine,
        programs::{Started, command, last_lines},
    },
};

/// The checks that need neither root nor images.
pub fn check_machine() -> Result<()> {
    check_cpu().and_then(|()| check_device()).and_then(|()| check_controllers())
}

pub fn check_cpu() -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "Paddock's hosts are x86-64 only");
    let flags = machine::cpu_facts(&["flags"])?.concat();
    ensure!(
        flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm"),
        "the CPU offers neither VT-x nor AMD-V. Use a bare-metal machine, or turn on nested \
         virtualisation"
    );
    Ok(())
}

pub fn check_device() -> Result<()> {
    ensure!(
        Path::new("/dev/kvm").exists(),
        "there is no /dev/kvm. Run `modprobe kvm_intel` or `modprobe kvm_amd`. If that fails, turn on \
         virtualisation in the firmware"
    );
    Ok(())
}

/// Boots our own kernel as far as user space. The probe runs no user's code, and so needs no jail.
pub async fn boot(binaries: &Path, toolbox: &Path, limit: Duration) -> Result<()> {
    check_machine()?;
    let folder = tempfile::tempdir()?;
    let archive = folder.path().join("initramfs");
    let config = folder.path().join("vm.json");
    fs::write(&archive, initramfs::for_guests(&initramfs::installed_agent()?, toolbox)?)?;
    let vm = json!({
        "boot-source": {
            "kernel_image_path": toolbox.join("vmlinux"),
            "initrd_path": archive,
            "boot_args": format!("{KERNEL_ARGUMENTS} {} probe", initramfs::START_AGENT),
        },
        "drives": [],
        "machine-config": { "vcpu_count": 1, "mem_size_mib": 256 },
    });
    fs::write(&config, vm.to_string())?;
    let mut firecracker = command(&binaries.join("firecracker").to_string_lossy());
    firecracker.args(["--no-api", "--config-file"]).arg(&config);
    let console = Started::new(&mut firecracker)?.finish(b"", limit).await;
    let console = console.context("a probe VM did not boot")?;
    ensure!(console.contains(PROBE_MARKER), "a probe VM did not boot: {}", last_lines(&console, 5));
    Ok(())
}
