//! The read-only disk that every VM shares. Its programs use its own libraries, so they work
//! whatever the session's image holds.

use std::{
    fs,
    io::Write,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use rustix::mount::MountFlags;

use crate::{
    mounts::{bind_at, mount_at},
    sys,
};

pub const ROOT: &str = "/run/paddock/toolbox";
/// Last on every `PATH`, for images that lack a shell, `scp`, an SFTP server, git or Git LFS.
pub const PROGRAMS: &str = "/run/paddock/bin";

pub fn mount() -> Result<()> {
    fs::create_dir_all(ROOT)?;
    rustix::mount::mount("/dev/vdb", ROOT, "ext4", MountFlags::RDONLY, None)
        .context("cannot mount the toolbox")?;
    for folder in ["/dev", "/proc", "/sys"] {
        bind_at(&format!("{ROOT}{folder}"), folder)?;
    }
    mount_at(&format!("{ROOT}/run"), "tmpfs", "tmpfs", "mode=755")
}

/// The words that run a program of the toolbox without changing the root.
fn loader() -> [String; 3] {
    let libraries = format!("{ROOT}/usr/lib/x86_64-linux-gnu");
    [format!("{libraries}/ld-linux-x86-64.so.2"), "--library-path".to_owned(), libraries]
}

pub fn expose_programs() -> Result<()> {
    fs::create_dir_all(PROGRAMS)?;
    symlink(format!("{ROOT}/usr/bin/busybox"), format!("{PROGRAMS}/sh"))?;
    symlink(format!("{ROOT}/opt/runtimes/bin/git"), format!("{PROGRAMS}/git"))?;
    // The toolbox's Node looks here for some of its own modules.
    symlink(format!("{ROOT}/opt/runtimes/share/nodejs"), "/run/paddock/node")?;
    let load = loader().join(" ");
    write_script(&format!("{PROGRAMS}/scp"), &format!("{load} {ROOT}/usr/bin/scp"))?;
    write_script(&format!("{PROGRAMS}/git-lfs"), &format!("{load} {ROOT}/usr/bin/git-lfs"))?;
    write_script(
        &format!("{PROGRAMS}/sftp-server"),
        &format!("{load} {ROOT}/usr/lib/openssh/sftp-server"),
    )
}

/// Has the kernel load its modules from the toolbox when it needs them, as it does for Docker.
pub fn expose_modules() -> Result<()> {
    const HELPER: &str = "/run/paddock/modprobe";
    write_script(HELPER, &format!("{ROOT}/usr/bin/busybox chroot {ROOT} /usr/sbin/modprobe"))?;
    fs::write("/proc/sys/kernel/modprobe", HELPER)?;
    if Path::new("/sbin/modprobe").exists() {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        // Only the image's own modprobe needs this mount, so a full disk is no reason to stop.
        let _ = bind_at(
            &format!("/lib/modules/{release}"),
            &format!("{ROOT}/usr/lib/modules/{release}"),
        );
    }
    Ok(())
}

/// A script that passes its arguments to `command`, and needs no shell in the image.
pub fn script(command: &str) -> String {
    format!("#!{PROGRAMS}/sh\nexec {command} \"$@\"\n")
}

fn write_script(path: &str, command: &str) -> Result<()> {
    fs::write(path, script(command))?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}

/// Runs a program to its end, with the toolbox as its root. The program's errors go to the console.
pub fn run(argv: &[&str], input: &str) -> Result<()> {
    let mut command = Command::new(argv[0]);
    command.args(&argv[1..]).env_clear().env("PATH", "/usr/sbin:/usr/bin");
    sys::spawn::in_chroot(command.stdin(Stdio::piped()).stdout(Stdio::null()), ROOT)?;
    let mut child = command.spawn().with_context(|| format!("cannot start {}", argv[0]))?;
    child.stdin.take().context("no input pipe")?.write_all(input.as_bytes())?;
    let status = child.wait()?;
    ensure!(status.success(), "{} failed: {status}", argv[0]);
    Ok(())
}

pub fn run_without_chroot(program: &str, arguments: &[&str]) -> Result<()> {
    let [loader, options @ ..] = loader();
    let mut command = Command::new(loader);
    command.args(options).arg(format!("{ROOT}{program}")).args(arguments).env_clear();
    let status = command.stdout(Stdio::null()).status()?;
    ensure!(status.success(), "{program} failed: {status}");
    Ok(())
}
