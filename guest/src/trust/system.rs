//! The guest's own bundle, and the variables that lead tools to that bundle.

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::Result;

use super::{
    authorities::{Authorities, SOURCE},
    stores::{BUNDLES, nss},
};
use crate::{atomic_file, toolbox};

/// The bundle that the variables name, whichever layout the image has.
pub const BUNDLE: &str = BUNDLES[0];
pub const NSS_DATABASE: &str = "/etc/paddock/nssdb";

/// Where Red Hat's, SUSE's and Arch's tools rebuild their bundles from.
const OTHER_SOURCES: &[&str] = &[
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
];

/// These variables serve tools that bring their own list of CAs. Each takes the path of a bundle.
pub const VARIABLES: &[&str] = &[
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HEX_CACERTS_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
];

pub fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    VARIABLES.iter().map(|name| (*name, BUNDLE))
}

pub fn install(pem: &str) -> Result<()> {
    let previous = atomic_file::read(SOURCE)?;
    ensure_bundle()?;
    for bundle in BUNDLES.iter().filter_map(|path| fs::canonicalize(path).ok()) {
        let old = String::from_utf8_lossy(&fs::read(&bundle)?).into_owned();
        if previous != pem || !old.contains(pem) {
            let others = old.replace(&previous, "");
            atomic_file::rewrite(&bundle, format!("{}\n{pem}", others.trim_end()).as_bytes())?;
        }
    }
    atomic_file::replace(SOURCE, pem, 0o644)?;
    for folder in OTHER_SOURCES.iter().map(Path::new).filter(|folder| folder.is_dir()) {
        atomic_file::replace(folder.join("paddock.crt"), pem, 0o644)?;
    }
    nss::write_database(NSS_DATABASE.as_ref(), &Authorities::parse(pem.to_owned()))
}

/// An image with no CAs at all gets the toolbox's, for the destinations that are passed through.
fn ensure_bundle() -> Result<()> {
    let has_content = |path: &&&str| fs::metadata(path).is_ok_and(|file| file.len() > 0);
    match BUNDLES.iter().find(has_content) {
        Some(&BUNDLE) => Ok(()),
        Some(other) => {
            Path::new(BUNDLE).parent().map(fs::create_dir_all).transpose()?;
            let _ = fs::remove_file(BUNDLE);
            Ok(symlink(other, BUNDLE)?)
        }
        None => atomic_file::replace(
            BUNDLE,
            atomic_file::read(format!("{}{BUNDLE}", toolbox::ROOT))?,
            0o644,
        ),
    }
}

/// Carries the variables through whatever clears them: sudo, `su -`, cron and systemd.
pub fn configure() -> Result<()> {
    let sudoers = format!("Defaults env_keep += \"{}\"\n", VARIABLES.join(" "));
    atomic_file::replace("/etc/sudoers.d/paddock-trust", sudoers, 0o440)?;

    let export = |(name, value)| format!("export {name}=\"${{{name}-{value}}}\"\n");
    let profile: String = variables().map(export).collect();
    atomic_file::replace("/etc/profile.d/00-paddock-trust.sh", profile, 0o644)?;

    let manager = format!("[Manager]\nDefaultEnvironment={}\n", assignments().join(" "));
    atomic_file::replace("/etc/systemd/system.conf.d/00-paddock-trust.conf", manager, 0o644)?;

    let environment = with_variables(&atomic_file::read("/etc/environment")?);
    atomic_file::replace("/etc/environment", environment, 0o644)
}

pub fn assignments() -> Vec<String> {
    variables().map(|(name, value)| format!("{name}={value}")).collect()
}

/// Adds to PAM's file each variable that the file does not set.
fn with_variables(environment: &str) -> String {
    let mut lines: Vec<String> = environment.lines().map(str::to_owned).collect();
    for (name, value) in variables() {
        let start = format!("{name}=");
        if !lines.iter().any(|line| line.trim().trim_start_matches("export ").starts_with(&start)) {
            lines.push(start + value);
        }
    }
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_that_the_image_sets_is_kept_and_none_is_added_twice() {
        let once = with_variables("A=1\n export PIP_CERT=/own.pem");
        assert!(once.starts_with("A=1\n export PIP_CERT=/own.pem\nSSL_CERT_FILE=/etc/"), "{once}");
        assert_eq!(once.matches("PIP_CERT").count(), 1);
        assert_eq!(with_variables(&once), once);
    }
}
