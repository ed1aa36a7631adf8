//! What PAM gives a login on an ordinary machine, read from the image's own files. A static program
//! cannot load PAM's modules, and many images have none.

pub mod environment;
pub mod limits;

use std::{
    fs,
    os::unix::fs::{DirBuilderExt, chown},
    path::Path,
};

use crate::account::Account;

const MAX_FILE_BYTES: u64 = 256 * 1024;

/// The user's folder for sockets and locks, as `pam_systemd` makes it.
pub fn runtime_folder(account: &Account) -> Option<String> {
    let uid = account.uid.as_raw();
    let folder = format!("/run/user/{uid}");
    if !Path::new(&folder).is_dir() {
        fs::create_dir_all("/run/user").ok()?;
        fs::DirBuilder::new().mode(0o700).create(&folder).ok()?;
        chown(&folder, Some(uid), Some(account.gid.as_raw())).ok()?;
    }
    Some(folder)
}

/// A file that is missing, too long or no plain file reads as empty, since no login may fail for it.
fn read_settings(path: impl AsRef<Path>) -> String {
    let is_usable = |file: fs::Metadata| file.is_file() && file.len() <= MAX_FILE_BYTES;
    if !fs::metadata(&path).is_ok_and(is_usable) {
        return String::new();
    }
    let bytes = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned()
}
