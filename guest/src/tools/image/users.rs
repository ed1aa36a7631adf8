//! Adds accounts to an image, and mends those that were never meant to log in.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;

use super::ownership;
use crate::{
    account::Account,
    atomic_file,
    image_config::{DEFAULT_USER, find_account, find_group},
};

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";
const SHADOW: &str = "/etc/shadow";

pub fn add_agent() -> Result<()> {
    let known = atomic_file::read(PASSWD)? + "\n" + &atomic_file::read(GROUP)?;
    let id = (1000..).find(|id| !has_id(&known, *id)).unwrap_or_default();
    append(GROUP, &format!("{DEFAULT_USER}:x:{id}:"))?;
    append(PASSWD, &format!("{DEFAULT_USER}:x:{id}:{id}::/home/{DEFAULT_USER}:{}", shell()))
}

/// A container can run as a number that has no account, but sudo, SSH and git want a name. As in Docker,
/// such a user is in root's group, unless another group is given.
pub fn add_if_numeric(user_and_group: &str, home: Option<&str>) -> Result<()> {
    let (user, group) = user_and_group.split_once(':').unwrap_or((user_and_group, "0"));
    let is_new = |path, id: &u32| !has_id(&atomic_file::read(path).unwrap_or_default(), *id);
    if let Some(gid) = group.parse().ok().filter(|gid| *gid != 0 && is_new(GROUP, gid)) {
        append(GROUP, &format!("group{gid}:x:{gid}:"))?;
    }
    match user.parse().ok().filter(|uid| is_new(PASSWD, uid)) {
        Some(0) => append(PASSWD, ""),
        Some(uid) => {
            let gid = find_group(group).unwrap_or_default();
            let home = home.filter(|home| home.starts_with('/') && !home.contains([':', '\n']));
            let home = home.map_or_else(|| format!("/home/user{uid}"), str::to_owned);
            append(PASSWD, &format!("user{uid}:x:{uid}:{gid}::{home}:{}", shell()))
        }
        None => Ok(()),
    }
}

/// Sees to it that the user has a shell, a home of their own, and the entry that sudo's PAM asks for.
pub fn prepare(user_and_group: &str) -> Result<Account> {
    let account = find_account(user_and_group)?;
    let name = &account.name;
    let home = Path::new(&account.home);
    let is_usable = match fs::metadata(home) {
        _ if account.uid.is_root() || home.parent() == Some("/home".as_ref()) => true,
        Ok(found) if found.is_dir() => {
            let is_shared = found.gid() == account.gid.as_raw() && found.mode() & 0o020 != 0;
            found.uid() == account.uid.as_raw() || is_shared
        }
        Ok(_) => false,
        Err(_) => home.is_absolute() && !home.starts_with("/nonexistent"),
    };
    let home = if is_usable { account.home.clone() } else { format!("/home/{name}") };
    let mend = |line: &str| match Vec::from_iter(line.split(':'))[..] {
        [user, password, uid, gid, comment, _, own] if user == name => {
            let refuses_logins = own.ends_with("/false") || own.ends_with("/nologin");
            let shell = if refuses_logins { shell() } else { own };
            [user, password, uid, gid, comment, &home, shell].join(":") + "\n"
        }
        _ => format!("{line}\n"),
    };
    let passwd: String = atomic_file::read(PASSWD)?.lines().map(mend).collect();
    atomic_file::replace(PASSWD, passwd, 0o644)?;
    if !atomic_file::read(SHADOW)?.lines().any(|line| line.split(':').next() == Some(name)) {
        append(SHADOW, &format!("{name}:*:::::::"))?;
    }
    ownership::give(home.as_ref(), &account)?;
    find_account(user_and_group)
}

fn shell() -> &'static str {
    if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }
}

fn has_id(entries: &str, id: u32) -> bool {
    entries.lines().any(|line| line.split(':').nth(2) == Some(&id.to_string()))
}

/// A file that is new starts with root's entry.
fn append(path: &str, entry: &str) -> Result<()> {
    let (root, mode) = match path {
        PASSWD => ("root:x:0:0::/root:/bin/sh", 0o644),
        GROUP => ("root:x:0:", 0o644),
        _ => ("root:*:::::::", 0o600),
    };
    if atomic_file::read(path)?.is_empty() {
        atomic_file::replace(path, root, mode)?;
    }
    let old = atomic_file::read(path)?;
    let lines = old.lines().chain(entry.lines());
    atomic_file::rewrite(
        path.as_ref(),
        String::from_iter(lines.map(|line| format!("{line}\n"))).as_bytes(),
    )
}
