//! Gives a user the folders that commands start in.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::{MetadataExt, lchown},
    path::Path,
};

use anyhow::{Context, Result};

use crate::account::Account;

pub const WORKSPACE: &str = "/workspace";
/// Whatever is under these folders belongs to the system.
const SYSTEM_TREES: &[&str] = &[
    "/bin",
    "/boot",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/proc",
    "/root",
    "/run",
    "/sbin",
    "/sys",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/sbin",
];
/// These folders belong to the system, but a project may have a folder in one of them.
const SYSTEM_FOLDERS: &[&str] = &[
    "/",
    "/home",
    "/opt",
    "/tmp",
    "/usr",
    "/usr/local",
    "/usr/local/bin",
    "/usr/local/lib",
    "/usr/local/sbin",
    "/usr/share",
    "/var",
    "/var/lib",
    "/var/log",
    "/var/tmp",
];

/// Makes the folder if it is missing, and hands over all in the folder that its present owner has.
pub fn give(folder: &Path, account: &Account) -> Result<()> {
    let hand_over = || {
        fs::create_dir_all(folder)?;
        let folder = folder.canonicalize()?;
        let top = fs::metadata(&folder)?;
        match top.uid() == account.uid.as_raw() || is_systems(&folder) {
            true => Ok(()),
            false => change_owner(&folder, &top, account),
        }
    };
    hand_over().with_context(|| format!("cannot give {} to {}", folder.display(), account.name))
}

/// Leaves the folder to an owner that the image chose. Returns whether the user can enter the folder.
pub fn give_working_folder(folder: &Path, account: &Account) -> Result<bool> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let owner = fs::metadata(folder)?.uid();
    let last_user = fs::metadata(WORKSPACE).map(|workspace| workspace.uid());
    let is_home = Account::with_uid("/".as_ref(), owner).is_some_and(|it| folder == &it.home);
    if !is_home && (owner == 0 || last_user.is_ok_and(|uid| uid == owner)) {
        give(folder, account)?;
    }
    let can_enter = |found: Metadata| {
        let is_member = account.groups.iter().any(|group| group.as_raw() == found.gid());
        let shift = if found.uid() == account.uid.as_raw() { 6 } else { 3 * u32::from(is_member) };
        account.uid.is_root() || (found.mode() >> shift) & 1 == 1
    };
    Ok(folder.canonicalize()?.ancestors().all(|above| fs::metadata(above).is_ok_and(can_enter)))
}

fn is_systems(folder: &Path) -> bool {
    SYSTEM_TREES.iter().any(|tree| folder.starts_with(tree))
        || SYSTEM_FOLDERS.iter().any(|system| folder == Path::new(system))
}

fn change_owner(path: &Path, top: &Metadata, account: &Account) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    // A new owner would cost a program its set-user-ID bit.
    let is_privileged = found.is_file() && found.mode() & 0o6000 != 0;
    if found.dev() != top.dev() || is_privileged {
        return Ok(());
    }
    if found.uid() == top.uid() {
        lchown(path, Some(account.uid.as_raw()), Some(account.gid.as_raw()))?;
    }
    if found.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| change_owner(&entry?.path(), top, account))?;
    }
    Ok(())
}
