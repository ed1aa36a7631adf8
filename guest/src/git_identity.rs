//! Gives git a default for whose commits it makes. The default is part of git's system configuration, which
//! counts least, so an identity that the image, the user or a repository sets still wins.

use std::{
    fs,
    sync::{Mutex, PoisonError},
};

use anyhow::Result;
use paddock_protocol::{
    Name,
    git_identity::{GitIdentities, GitIdentity},
};

use crate::atomic_file::{self, read};

const SYSTEM: &str = "/etc/gitconfig";
/// A run writes its own identity to the same file.
const OWNER: &str = "/etc/paddock/identity.gitconfig";
const VISITORS: &str = "/run/paddock/git";

static WRITING: Mutex<()> = Mutex::new(());

/// Returns the variable that a visitor's process needs. A full or damaged disk keeps no process from starting.
pub fn prepare(identities: Option<&GitIdentities>) -> Option<(String, String)> {
    let GitIdentities { owner, visitor } = identities?;
    let _turn = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
    let complain = |error: anyhow::Error| eprintln!("cannot give git an identity: {error:#}");
    if let Some(owner) = owner {
        write_owner(owner).unwrap_or_else(complain);
    }
    let (user, identity) = visitor.as_ref()?;
    Some(("GIT_CONFIG_SYSTEM".to_owned(), write_visitor(user, identity).map_err(complain).ok()?))
}

fn write_owner(identity: &GitIdentity) -> Result<()> {
    atomic_file::replace(OWNER, identity.to_config(), 0o644)?;
    let system = read(SYSTEM)?;
    if system.contains(OWNER) {
        return Ok(());
    }
    // Later lines win, so the image's own lines go last. The image's file may be a link, which stays.
    let path = fs::canonicalize(SYSTEM).unwrap_or_else(|_| SYSTEM.into());
    atomic_file::replace(path, include(OWNER) + system.trim_start_matches('\u{feff}'), 0o644)
}

fn write_visitor(user: &Name, identity: &GitIdentity) -> Result<String> {
    let path = format!("{VISITORS}/{user}.gitconfig");
    atomic_file::replace(&path, include(SYSTEM) + &identity.to_config(), 0o644).map(|()| path)
}

fn include(path: &str) -> String {
    format!("[include]\n\tpath = {path}\n")
}
