//! The files that a container finds under its `/dev`, and the variables that name them.
//!
//! The files serve tools that bring their own list of CAs. They also serve a build step that installs or
//! rebuilds the system's bundle, and then uses it.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};

use super::spec::{Container, Mount, Process};
use crate::{
    atomic_file,
    trust::{
        authorities::Authorities,
        stores::{BUNDLES, keystore, nss, with_section},
        system::{self, VARIABLES},
    },
};

/// The runtime makes a mount point for these files. Outside `/dev`, that folder would be left in a layer.
pub const FOLDER: &str = "/dev/.paddock";
const IN_BUNDLE: &str = "paddock-trust";

/// Adds the mount to a container that is about to be created.
pub fn add(container: &mut Container, authorities: &Authorities) -> Result<()> {
    let source = container.bundle.join(IN_BUNDLE);
    let mut process = container.spec.process.clone();
    fill(&source, container, authorities, &mut process)?;

    let devices = container.mount_at(FOLDER.as_ref()).context("the container has no /dev")?;
    if devices.source != source {
        if devices.is_bind() {
            // The runtime would fail to make the mount point if the container's /dev is read-only.
            fs::create_dir_all(
                devices.source.join(Path::new(FOLDER).strip_prefix(&devices.destination)?),
            )?;
        }
        container.spec.mounts.push(Mount {
            destination: FOLDER.into(),
            kind: "bind".to_owned(),
            source,
            options: ["rbind", "ro", "nosuid", "nodev"].map(str::to_owned).into(),
            other: Default::default(),
        });
    }
    container.spec.process = process;
    container.save()
}

/// Gives the variables to a further process of a running container, which `file` describes.
pub fn add_to_exec(container: &Container, authorities: &Authorities, file: &Path) -> Result<()> {
    let mut folder = container.bundle.join(IN_BUNDLE);
    if !folder.exists() {
        // The container is older than the wrapper, so the files go straight into its /dev.
        let init = atomic_file::read(container.bundle.join("init.pid"))?.trim().parse::<u32>()?;
        container.mount_at(FOLDER.as_ref()).context("the container has no /dev")?;
        folder = format!("/proc/{init}/root{FOLDER}").into();
    }
    let mut process = serde_json::from_slice(&fs::read(file)?)?;
    container.with_lock(|| fill(&folder, container, authorities, &mut process))?;
    atomic_file::rewrite(file, &serde_json::to_vec(&process)?)
}

fn fill(
    folder: &Path,
    container: &Container,
    authorities: &Authorities,
    process: &mut Process,
) -> Result<()> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    let write = |name: &str, content: &[u8]| {
        atomic_file::replace(folder.join(name), content, 0o644).map(|()| format!("{FOLDER}/{name}"))
    };

    let pem = merge_bundles(container, authorities, process)?;
    let bundle = write("ca-bundle.crt", pem.as_bytes())?;
    for name in VARIABLES {
        // A file that cannot be read from here may yet be written by the container.
        let is_merged = |path| BUNDLES.contains(&path) || container.read(path).is_some();
        if process.variable(name).is_none_or(is_merged) {
            process.set(name, &bundle);
        }
    }

    // Debian builds apt and wget with GnuTLS, which reads no variable.
    let wgetrc = container.read("/etc/wgetrc").unwrap_or_default();
    for (name, file, content) in [
        ("APT_CONFIG", "apt.conf", format!("Acquire::https::CAInfo \"{bundle}\";\n")),
        ("SYSTEM_WGETRC", "wgetrc", format!("ca_certificate = {bundle}\n{wgetrc}")),
    ] {
        if process.variable(name).is_none() {
            process.set(name, &write(file, content.as_bytes())?);
        }
    }

    // Java announces this variable at every start, so the variable is set only for a JDK that has yet to come.
    let options = process.variable("JAVA_TOOL_OPTIONS").unwrap_or_default().to_owned();
    if container.keystores().is_empty() && !options.contains("javax.net.ssl.trustStore=") {
        let keystore = write("cacerts", &keystore::create(&Authorities::parse(pem).certificates))?;
        let options = format!("-Djavax.net.ssl.trustStore={keystore} {options}");
        process.set("JAVA_TOOL_OPTIONS", options.trim_end());
    }
    nss::write_database(folder, authorities)
}

/// What the container trusts already, and Paddock's CAs. An image with no CAs gets the guest's.
fn merge_bundles(
    container: &Container,
    authorities: &Authorities,
    process: &Process,
) -> Result<String> {
    let system = match BUNDLES.iter().find_map(|path| container.read(path)) {
        Some(own) => own,
        None => atomic_file::read(system::BUNDLE)?,
    };
    let named = VARIABLES.iter().filter_map(|name| container.read(process.variable(name)?));
    let mut merged = String::new();
    for pem in [system].into_iter().chain(named) {
        if !merged.contains(&pem) {
            merged += &format!("{}\n", pem.trim_start_matches('\u{feff}'));
        }
    }
    // Paddock's CAs are marked as such, so that they can be taken out of a copy.
    Ok(with_section(&merged.replace(&authorities.pem, ""), &authorities.pem))
}
