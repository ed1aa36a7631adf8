//! PID 1: from the initramfs to a running agent, and back to a clean disk.
//!
//! ```text
//! mount the disks ─► configure ─┬─► supervise the agent ─► end all processes ─► sync ─► reboot
//!                               │     ▲          │ the agent fails
//!                               │     └──────────┘
//!                               └─► exec systemd, which supervises the agent in place of this code
//! ```

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::guest::{PROBE_MARKER, network_script};
use rustix::{
    fs::{CWD, FileType, Mode, chmod, makedev, mknodat},
    mount::{self, MountFlags},
    process::{self, Pid, Resource, Rlimit, Signal, WaitOptions},
    system::{RebootCommand, finit_module, reboot},
};

use crate::{
    identity,
    mounts::{bind_at, grow, mount_at, mount_disk},
    program, services, toolbox, trust, volumes,
};

/// How long processes have to end after each signal, at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// The major number of Linux's miscellaneous devices.
const MISC_MAJOR: u32 = 10;

pub fn boot() -> Result<()> {
    ensure!(process::getpid().is_init(), "`init` runs only as PID 1");
    load_boot_modules()?;
    switch_to_disk().context("cannot use the session's disk")?;
    mount_kernel_filesystems()?;
    // The kernel refuses once the filesystem has had an error, and the files must stay reachable even then.
    if let Err(error) = grow("/dev/vda", "/") {
        eprintln!("cannot grow the filesystem to fill the disk: {error:#}");
    }
    apply_debians_settings();
    add_devices();
    link_mount_table();
    toolbox::mount()?;
    toolbox::expose_programs()?;
    toolbox::expose_modules()?;
    volumes::mount_all();
    toolbox::run(&["ip", "-batch", "-"], &network_script())?;
    // The kernel's default is too low for compilers and file watchers.
    let open_files = Rlimit { current: Some(65_536), maximum: Some(1 << 20) };
    process::setrlimit(Resource::Nofile, open_files)?;
    if let Err(error) = trust::configure() {
        eprintln!("{error:#}");
    }
    // Services that start now would keep whatever resolver the image names.
    if let Err(error) = identity::write_resolver().and_then(|()| services::hand_over_to_systemd()) {
        eprintln!("{error:#}");
    }
    supervise(&["serve"])?;
    let _ = mount::mount_remount("/", MountFlags::RDONLY, "");
    exit_vm()
}

/// The part of `boot` that is left when a container's launcher has done the rest.
pub fn boot_container(socket: &str) -> Result<()> {
    ensure!(process::getpid().is_init(), "`init` runs only as PID 1");
    toolbox::expose_programs()?;
    link_mount_table();
    supervise(&["serve", socket])
}

/// Shows that a kernel reached user space on this hypervisor.
pub fn probe() -> Result<()> {
    ensure!(process::getpid().is_init(), "`probe` runs only as PID 1");
    println!("{PROBE_MARKER}");
    let _ = rustix::termios::tcdrain(std::io::stdout());
    exit_vm()
}

/// Firecracker has no power button, and exits when its guest reboots.
fn exit_vm() -> Result<()> {
    Ok(reboot(RebootCommand::Restart)?)
}

fn load_boot_modules() -> Result<()> {
    let mut modules = Vec::new();
    for entry in fs::read_dir("/modules")? {
        modules.push(entry?.path());
    }
    // Each module's name starts with its place in the dependency order.
    modules.sort();
    for module in modules {
        finit_module(File::open(&module)?, c"", 0)
            .with_context(|| format!("cannot load {}", module.display()))?;
        fs::remove_file(module)?;
    }
    Ok(())
}

fn switch_to_disk() -> Result<()> {
    mount_at("/dev", "devtmpfs", "devtmpfs", "")?;
    mount_disk("/disk", "/dev/vda")?;
    mount_at("/disk/run", "tmpfs", "tmpfs", "mode=755")?;
    bind_at(&format!("/disk{}", program::FOLDER), "/agent")?;
    process::chdir("/disk")?;
    mount::mount_move(".", "/")?;
    process::chroot(".")?;
    Ok(process::chdir("/")?)
}

fn mount_kernel_filesystems() -> Result<()> {
    for (target, kind, options) in [
        ("/dev", "devtmpfs", ""),
        ("/dev/pts", "devpts", "gid=5,mode=620,ptmxmode=666"),
        ("/dev/shm", "tmpfs", "mode=1777"),
        ("/dev/mqueue", "mqueue", ""),
        ("/run/lock", "tmpfs", "mode=1777"),
        ("/proc", "proc", ""),
        ("/sys", "sysfs", ""),
        ("/sys/fs/cgroup", "cgroup2", ""),
    ] {
        mount_at(target, kind, kind, options)?;
    }
    symlink("/proc/self/fd", "/dev/fd")?;
    for (descriptor, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{descriptor}"), Path::new("/dev").join(name))?;
    }
    Ok(())
}

/// Debian has systemd apply these at boot, and its programs count on them.
fn apply_debians_settings() {
    for (name, value) in [
        // `ping` has no privileges of its own.
        ("net/ipv4/ping_group_range", "0 2147483647"),
        // Elasticsearch, for one, refuses to start with the kernel's default.
        ("vm/max_map_count", "1048576"),
        ("kernel/pid_max", "4194304"),
        ("fs/protected_fifos", "1"),
        ("fs/protected_regular", "2"),
    ] {
        let _ = fs::write(Path::new("/proc/sys").join(name), value);
    }
}

/// Debian has udev make these. Opening one loads its module, so no module can make its own first.
fn add_devices() {
    for (name, minor, mode) in [
        ("fuse", 229, 0o666),
        ("net/tun", 200, 0o666),
        ("loop-control", 237, 0o660),
        ("mapper/control", 236, 0o600),
    ] {
        let path = Path::new("/dev").join(name);
        let _ = path.parent().map(fs::create_dir_all);
        let _ = mknodat(
            CWD,
            &path,
            FileType::CharacterDevice,
            Mode::empty(),
            makedev(MISC_MAJOR, minor),
        );
        let _ = chmod(&path, Mode::from_raw_mode(mode));
    }
}

/// Debian has systemd make this link, and Docker makes it for a container.
fn link_mount_table() {
    let _ = symlink("../proc/self/mounts", "/etc/mtab");
}

/// Keeps the agent running, and reaps orphans, until the agent asks to power off by exiting with 0.
fn supervise(arguments: &[&str]) -> Result<()> {
    loop {
        let agent = program::command()
            .args(arguments)
            .env_clear()
            .spawn()
            .context("cannot start the agent")?;
        let status = loop {
            match process::wait(WaitOptions::empty()) {
                Ok(Some((pid, status))) if pid == Pid::from_child(&agent) => break status,
                _ => {}
            }
        };
        if status.exit_status() == Some(0) {
            end_all_processes();
            return volumes::sync();
        }
        eprintln!("the agent ended ({status:?}) and is being started again");
        sleep(Duration::from_secs(1));
    }
}

fn end_all_processes() {
    for signal in [Signal::TERM, Signal::KILL] {
        // The group of PID 1 is written -1, which means every other process.
        let _ = process::kill_process_group(Pid::INIT, signal);
        let deadline = Instant::now() + SHUTDOWN_GRACE;
        while Instant::now() < deadline {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Ok(None) => sleep(Duration::from_millis(10)),
                Err(_) => return,
            }
        }
    }
}
