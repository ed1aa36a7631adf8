//! Turns a clone of a snapshot into a machine of its own. Safe to repeat.

use std::{fs, sync::Mutex};

use anyhow::{Context, Result};
use paddock_protocol::guest::{GATEWAY, Identity};

use crate::{
    Machine,
    atomic_file::{self, read},
    clock, connections, pam, profile, sys, trust, volumes,
};

const LAST_IDENTITY: &str = "/run/paddock/identity.json";
const STOCK_HOSTS: [&str; 4] = [
    "127.0.0.1 localhost",
    "::1 localhost ip6-localhost ip6-loopback",
    "ff02::1 ip6-allnodes",
    "ff02::2 ip6-allrouters",
];

/// The identity that the files hold. The host sends an identity after each snapshot, mostly unchanged.
static WRITTEN: Mutex<Option<Identity>> = Mutex::new(None);

pub fn apply(identity: &Identity, machine: &Machine) -> Result<()> {
    if matches!(machine, Machine::Virtual) {
        // The clock stands still in a snapshot, and every clone starts from the same random state.
        clock::adjust(identity.time)?;
        sys::reseed(identity.entropy).context("cannot reseed the kernel")?;
    }
    let hostname = identity.hostname.as_str();
    rustix::system::sethostname(hostname.as_bytes()).context("cannot set the hostname")?;
    if identity.has_lost_connections {
        connections::probe_all();
    }
    // A full or damaged disk must not lock the user out of the machine that they need to repair.
    if let Ok(mut written) = WRITTEN.lock() {
        match write_files(identity, written.take()) {
            Ok(()) => *written = Some(identity.clone()),
            Err(error) => eprintln!("cannot write the machine's identity: {error:#}"),
        }
    }
    let _ = fs::write(
        LAST_IDENTITY,
        serde_json::to_vec(&Identity { entropy: [0; 32], ..identity.clone() })?,
    );
    volumes::bind_all(&identity.volumes)
}

/// Writes the last identity again, over the files that an image's layers have brought.
pub fn rewrite_files() -> Result<()> {
    write_files(&serde_json::from_slice(&fs::read(LAST_IDENTITY)?)?, None)
}

pub fn write_resolver() -> Result<()> {
    replace("/etc/resolv.conf", &format!("nameserver {GATEWAY}\n"))
}

fn write_files(new: &Identity, old: Option<Identity>) -> Result<()> {
    if old.as_ref().is_none_or(|old| old.session != new.session || old.hostname != new.hostname) {
        write_names(new)?;
    }
    if old.is_none() {
        // Debian's JDKs fail to install without this folder, which slim images and ours leave out.
        let _ = fs::create_dir("/usr/share/man/man1");
    }
    if old.as_ref().is_none_or(|old| old.trusted_cas != new.trusted_cas) {
        trust::install(&new.trusted_cas)?;
    }
    if old.is_none() {
        pam::limits::configure()?;
        profile::configure()?;
    }
    Ok(())
}

fn write_names(identity: &Identity) -> Result<()> {
    let hostname = &identity.hostname;
    replace("/etc/hostname", &format!("{hostname}\n"))?;
    replace("/etc/machine-id", &format!("{}\n", identity.session.0.simple()))?;
    write_resolver()?;

    let hosts = read("/etc/hosts")?;
    let mut lines: Vec<&str> =
        hosts.lines().filter(|line| !line.starts_with("127.0.1.1")).collect();
    if !hosts.contains("localhost") {
        lines.extend(STOCK_HOSTS);
    }
    replace("/etc/hosts", &format!("{}\n127.0.1.1 {hostname}\n", lines.join("\n")))?;

    remove_login_alias()
}

/// A disk from 0.1.0 has an account with the session's name, which keeps anyone from making that account.
fn remove_login_alias() -> Result<()> {
    const MARK: &str = ":paddock login:";
    let passwd = read("/etc/passwd")?;
    let kept: String = passwd.split_inclusive('\n').filter(|line| !line.contains(MARK)).collect();
    if kept == passwd { Ok(()) } else { replace("/etc/passwd", &kept) }
}

fn replace(path: &str, content: &str) -> Result<()> {
    atomic_file::replace(path, content, 0o644)
}
