//! Makes someone else's image fit for sessions, without running any of the image's programs.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
};

use anyhow::{Result, ensure};

use crate::{account::Account, atomic_file, auditd::rules::SENSITIVE_PATHS, identity, services};

const PROFILE: &str = "/etc/profile.d/00-paddock.sh";

pub fn adopt() -> Result<()> {
    identity::rewrite_files()?;
    if Account::find("agent").is_err() {
        add_agent_user()?;
    }
    let agent = Account::find("agent")?;
    for folder in ["/workspace", &agent.home] {
        fs::create_dir_all(folder)?;
        chown(folder, Some(agent.uid.as_raw()), Some(agent.gid.as_raw()))?;
    }
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    // The rules are written even if sudo is missing, since a step may install sudo.
    let rules = "agent ALL=(ALL:ALL) NOPASSWD: ALL\nDefaults !fqdn\n";
    atomic_file::replace("/etc/sudoers.d/agent", rules, 0o440)
}

fn add_agent_user() -> Result<()> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let known = read("/etc/passwd") + "\n" + &read("/etc/group");
    let is_free =
        |id: &u32| !known.lines().any(|line| line.split(':').nth(2) == Some(&id.to_string()));
    let id = (1000..).find(is_free).unwrap_or_default();
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    for (path, root, agent) in [
        (
            "/etc/passwd",
            "root:x:0:0::/root:/bin/sh",
            format!("agent:x:{id}:{id}::/home/agent:{shell}"),
        ),
        ("/etc/group", "root:x:0:", format!("agent:x:{id}:")),
        ("/etc/shadow", "root:*:::::::", "agent:*:::::::".to_owned()),
    ] {
        let before = match read(path) {
            old if old.is_empty() => format!("{root}\n"),
            old if old.ends_with('\n') => String::new(),
            _ => "\n".to_owned(),
        };
        writeln!(File::options().create(true).append(true).open(path)?, "{before}{agent}")?;
    }
    Ok(())
}

pub fn configure(
    systemd: Option<bool>,
    path: Option<String>,
    sensitive_paths: &[String],
) -> Result<()> {
    if !sensitive_paths.is_empty() {
        let inherited = fs::read_to_string(SENSITIVE_PATHS).unwrap_or_default();
        atomic_file::replace(
            SENSITIVE_PATHS,
            inherited + &sensitive_paths.join("\n") + "\n",
            0o644,
        )?;
    }
    match systemd {
        Some(true) => {
            ensure!(
                services::find_systemd().is_some(),
                "the image has no systemd. Install it in a step"
            );
            atomic_file::replace(services::WANTS_SYSTEMD, "", 0o644)?;
        }
        Some(false) => drop(fs::remove_file(services::WANTS_SYSTEMD)),
        None => {}
    }
    if let Some(path) = path {
        atomic_file::replace(
            PROFILE,
            format!("export PATH='{}'\n", path.replace('\'', r"'\''")),
            0o644,
        )?;
    }
    if !["/usr/bin/sudo", "/bin/sudo"].iter().any(|sudo| Path::new(sudo).exists()) {
        println!("The image has no sudo. Install it in a step, or set `user = \"root\"`.");
    }
    Ok(())
}
