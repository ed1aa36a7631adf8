//! The files in which programs keep the CAs that they trust. Paddock's additions to such a file can
//! be taken out again, also after the file's own tools have changed it.

pub mod keystore;
pub mod nss;
mod sqlite;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::authorities::Authorities;
use crate::atomic_file;

/// Where Debian, Alpine, Red Hat and SUSE keep the system's CAs. Most are links to one another.
pub const BUNDLES: &[&str] = &[
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/cert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

const MAX_STORE_BYTES: u64 = 8 << 20;
const BEGIN: &str = "\n# Begin Paddock's CAs\n";
const END: &str = "\n# End Paddock's CAs\n";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Store {
    Bundle,
    Keystore,
    /// NSS's list of modules, which is to name the database in the given folder.
    NssModules(PathBuf),
}

impl Store {
    pub fn named_like(path: &Path) -> Option<Self> {
        match path.extension().or(path.file_name())?.to_str()? {
            "crt" | "pem" | "cer" | "ca-bundle" => Some(Self::Bundle),
            "cacerts" | "jssecacerts" | "jks" => Some(Self::Keystore),
            _ => None,
        }
    }

    /// Returns whether the file has changed.
    pub fn add(&self, path: &Path, authorities: &Authorities) -> Result<bool> {
        edit(path, |old| match self {
            Self::Bundle => Ok(with_section(str::from_utf8(old)?, &authorities.pem).into()),
            Self::Keystore => keystore::with_certificates(old, &authorities.certificates),
            Self::NssModules(database) => {
                Ok(nss::with_module(str::from_utf8(old)?, database).into())
            }
        })
    }

    pub fn remove(&self, path: &Path) -> Result<bool> {
        edit(path, |old| match self {
            Self::Bundle => Ok(without_section(str::from_utf8(old)?).into()),
            Self::Keystore => keystore::with_certificates(old, &[]),
            Self::NssModules(_) => Ok(nss::without_module(str::from_utf8(old)?).into()),
        })
    }
}

/// Reads a path that an image or a user chose, which may be a pipe or a device.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let found = fs::metadata(path)?;
    ensure!(
        found.is_file() && found.len() <= MAX_STORE_BYTES,
        "{} is no store of CAs",
        path.display()
    );
    Ok(fs::read(path)?)
}

fn edit(path: &Path, change: impl FnOnce(&[u8]) -> Result<Vec<u8>>) -> Result<bool> {
    let old = read(path)?;
    let new = change(&old)?;
    if new != old {
        atomic_file::rewrite(path, &new)?;
    }
    Ok(new != old)
}

pub fn with_section(bundle: &str, pem: &str) -> String {
    let section = format!("{BEGIN}{pem}{END}");
    if bundle.contains(&section) { bundle.to_owned() } else { without_section(bundle) + &section }
}

fn without_section(bundle: &str) -> String {
    let parts =
        bundle.split_once(BEGIN).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    match parts {
        Some((before, after)) => before.to_owned() + &without_section(after),
        None => bundle.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_gets_back_its_own_bytes_and_keeps_what_was_appended_meanwhile() {
        let lent = with_section(&with_section("theirs", "older"), "ours");
        assert!(lent.contains("\nours\n") && !lent.contains("older"), "{lent}");
        assert_eq!(without_section(&lent), "theirs");
        assert_eq!(without_section(&(lent + "\nlater")), "theirs\nlater");
    }
}
