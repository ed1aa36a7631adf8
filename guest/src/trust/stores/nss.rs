//! NSS, where Chromium looks for the CAs that a user has added.
//!
//! A user's own database is never opened. The list of modules beside that database gets one more
//! entry, which has NSS read a database of Paddock's as well.

use std::{
    fs::{self, DirBuilder, File},
    os::unix::fs::{DirBuilderExt, chown},
    path::{Path, PathBuf},
};

use anyhow::Result;
use sha1::{Digest, Sha1};

use super::sqlite::{self, Row};
use crate::{
    atomic_file,
    trust::authorities::{Authorities, Certificate},
};

const MODULE_NAME: &str = "name=Paddock\n";

// A column is named for the number of its PKCS #11 attribute.
const CLASS: &str = "a0";
const TOKEN: &str = "a1";
const PRIVATE: &str = "a2";
const LABEL: &str = "a3";
const VALUE: &str = "a11";
const CERTIFICATE_TYPE: &str = "a80";
const ISSUER: &str = "a81";
const SERIAL_NUMBER: &str = "a82";
const SUBJECT: &str = "a101";
const ID: &str = "a102";
const EMAIL: &str = "ace534352";
const SERVER_AUTH: &str = "ace536358";
const CLIENT_AUTH: &str = "ace536359";
const CODE_SIGNING: &str = "ace53635a";
const EMAIL_PROTECTION: &str = "ace53635b";
const STEP_UP_APPROVED: &str = "ace536360";
const SHA1_HASH: &str = "ace5363b4";
const MD5_HASH: &str = "ace5363b5";
#[rustfmt::skip]
const COLUMNS: &[&str] = &[
    CLASS, TOKEN, PRIVATE, LABEL, VALUE, CERTIFICATE_TYPE, ISSUER, SERIAL_NUMBER, SUBJECT, ID, EMAIL,
    SERVER_AUTH, CLIENT_AUTH, CODE_SIGNING, EMAIL_PROTECTION, STEP_UP_APPROVED, SHA1_HASH, MD5_HASH,
];

const CKO_CERTIFICATE: u32 = 1;
const CKC_X_509: u32 = 0;
const CKO_NSS_TRUST: u32 = 0xce53_4353;
const CKT_NSS_TRUSTED_DELEGATOR: u32 = 0xce53_4352;
const CKT_NSS_MUST_VERIFY_TRUST: u32 = 0xce53_4353;

pub fn write_database(folder: &Path, authorities: &Authorities) -> Result<()> {
    // About fifteen certificates fit. The proxy's CA is the last to be named, and must be among them.
    let rows: Vec<Row> = authorities.certificates.iter().rev().enumerate().flat_map(rows).collect();
    atomic_file::replace(
        folder.join("cert9.db"),
        sqlite::database("nssPublic", COLUMNS, &rows),
        0o644,
    )
}

/// The certificate, and the statement that it may vouch for servers.
fn rows((index, certificate): (usize, &Certificate)) -> [Row; 2] {
    let number = |number: u32| number.to_be_bytes().to_vec();
    let hash = Sha1::digest(&certificate.der).to_vec();
    let common = vec![
        (TOKEN, vec![1]),
        (PRIVATE, vec![0]),
        (LABEL, format!("Paddock {index}").into()),
        (ISSUER, certificate.issuer.clone()),
        (SERIAL_NUMBER, certificate.serial.clone()),
    ];
    let content = vec![
        (CLASS, number(CKO_CERTIFICATE)),
        (CERTIFICATE_TYPE, number(CKC_X_509)),
        (VALUE, certificate.der.clone()),
        (SUBJECT, certificate.subject.clone()),
        (ID, hash.clone()),
    ];
    let trust = vec![
        (CLASS, number(CKO_NSS_TRUST)),
        (SHA1_HASH, hash),
        (SERVER_AUTH, number(CKT_NSS_TRUSTED_DELEGATOR)),
        (CLIENT_AUTH, number(CKT_NSS_MUST_VERIFY_TRUST)),
        (CODE_SIGNING, number(CKT_NSS_MUST_VERIFY_TRUST)),
        (EMAIL_PROTECTION, number(CKT_NSS_MUST_VERIFY_TRUST)),
        (STEP_UP_APPROVED, vec![0]),
    ];
    [[common.clone(), content].concat(), [common, trust].concat()]
}

/// The list of modules that Chromium reads for this home folder, made empty if there is none.
pub fn ensure_modules_file(home: &Path, uid: u32, gid: u32) -> Result<PathBuf> {
    // Every Chromium reads the first folder if it exists. Newer versions would create the second.
    let folders = [".pki/nssdb", ".local/share/pki/nssdb"].map(|folder| home.join(folder));
    let folder = folders.iter().find(|folder| folder.is_dir()).unwrap_or(&folders[0]);
    if !folder.is_dir() {
        for part in [&home.join(".pki"), folder].into_iter().filter(|part| !part.exists()) {
            DirBuilder::new().mode(0o700).create(part)?;
            chown(part, Some(uid), Some(gid))?;
        }
    }
    let modules = folder.join("pkcs11.txt");
    if File::create_new(&modules).is_ok() {
        chown(&modules, Some(uid), Some(gid))?;
    }
    Ok(modules)
}

/// Undoes [`ensure_modules_file`], as far as nothing else has been put there.
pub fn remove_if_empty(modules: &Path) {
    if fs::metadata(modules).is_ok_and(|file| file.len() == 0) && fs::remove_file(modules).is_ok() {
        let _ = modules.ancestors().skip(1).take(2).try_for_each(fs::remove_dir);
    }
}

pub fn with_module(modules: &str, database: &Path) -> String {
    let parameters = format!("configdir='sql:{}' flags=readOnly,noKeyDB", database.display());
    format!(
        "library=libsoftokn3.so\n{MODULE_NAME}parameters={parameters}\n\n{}",
        without_module(modules)
    )
}

pub fn without_module(modules: &str) -> String {
    modules.split_inclusive("\n\n").filter(|module| !module.contains(MODULE_NAME)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_own_modules_are_kept() {
        let own = "library=\nname=NSS Internal PKCS #11 Module\n\nlibrary=card.so\nname=Card";
        let added = with_module(&with_module(own, "/older".as_ref()), "/ours".as_ref());
        assert!(added.contains("'sql:/ours'") && !added.contains("/older"), "{added}");
        assert_eq!(without_module(&added), own);
    }
}
