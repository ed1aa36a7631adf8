//! A Debian package of the running build.
//!
//! `paddock install` makes the package from the installed binaries, with no source and no Cargo at
//! hand. That rules out `cargo-deb`.

mod files;

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use chrono::DateTime;
use paddock_agent_host::{
    images::initramfs::installed_agent,
    platform::programs::{command, run},
};

/// `interface` describes the command line, for the manual pages.
pub async fn build(folder: &Path, interface: clap::Command) -> Result<PathBuf> {
    let tree = tempfile::tempdir()?;
    let program = std::env::current_exe()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let root = tree.path().join("root");
    let write = |name: &str, content: &[u8]| {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&root))?;
        fs::write(&path, content)?;
        let is_program = content.starts_with(b"#!") || name.starts_with("usr/bin/");
        fs::set_permissions(
            path,
            fs::Permissions::from_mode(if is_program { 0o755 } else { 0o644 }),
        )
    };
    // The version has the build's time, so that apt treats each new build as an upgrade. The first
    // release's packages lack the word, and so sort before these whenever they were built.
    let built = DateTime::from_timestamp(program.metadata()?.mtime(), 0).unwrap_or_default();
    let version = format!("{}+build{}", env!("CARGO_PKG_VERSION"), built.format("%Y%m%d%H%M%S"));

    let control = format!(
        include_str!("../control"),
        version = version,
        glibc = needed_glibc(&program).await?
    );

    files::all().try_for_each(|(name, content)| write(name, content.as_bytes()))?;
    write("DEBIAN/control", control.as_bytes())?;
    write("usr/bin/paddock", &fs::read(&program)?)?;
    write("usr/bin/paddock-guest", &fs::read(installed_agent()?)?)?;
    write("usr/share/doc/paddock/copyright", include_bytes!("../../LICENSE"))?;
    for (shell, file) in [
        ("bash", "usr/share/bash-completion/completions/paddock"),
        ("zsh", "usr/share/zsh/vendor-completions/_paddock"),
        ("fish", "usr/share/fish/vendor_completions.d/paddock.fish"),
    ] {
        let script = run(command(&program.to_string_lossy()).args(["completions", shell])).await?;
        write(file, script.as_bytes())?;
    }
    let manual = root.join("usr/share/man/man1");
    fs::create_dir_all(&manual)?;
    clap_mangen::generate_to(interface, manual)?;

    let package = std::path::absolute(folder)?.join(format!("paddock_{version}_amd64.deb"));
    let mut pack = command("dpkg-deb");
    pack.env("SOURCE_DATE_EPOCH", built.timestamp().to_string()).args([
        "--root-owner-group",
        "-Zzstd",
        "--build",
    ]);
    run(pack.arg(root).arg(&package)).await.context("cannot make the package")?;
    Ok(package)
}

/// The newest version of glibc that any of a program's symbols names.
async fn needed_glibc(program: &Path) -> Result<String> {
    let mut grep = command("grep");
    grep.env("LC_ALL", "C").args(["--text", "--only-matching", r"GLIBC_2\.[0-9]*"]).arg(program);
    let found = run(&mut grep).await?;
    let minor = found.lines().filter_map(|name| name.rsplit('.').next()?.parse::<u32>().ok()).max();
    Ok(format!("2.{}", minor.context("the program does not use glibc")?))
}
