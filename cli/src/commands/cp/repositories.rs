//! Recognising git's own files. Git runs what its hooks and configuration name, so a guest that
//! could write there could run programs on this machine.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// Matches in any letter case, since many filesystems ignore case.
pub fn is_named_git(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(".git"))
}

/// Whether `path` is an existing `.git` of any type, or a git directory under another name, such as
/// the one that a `.git` file or link leads to.
pub fn is_metadata(path: &Path) -> bool {
    let has = |name| exists(&path.join(name));
    let is_git_directory = || has("HEAD") && (has("commondir") || has("objects") && has("refs"));
    exists(path) && (is_named_git(path) || is_git_directory())
}

pub fn is_checkout(folder: &Path) -> bool {
    exists(&folder.join(".git"))
}

pub fn is_in_checkout(folder: &Path) -> bool {
    resolved(folder).ancestors().any(is_checkout)
}

/// Refuses a target that is, or is inside, a repository's metadata.
pub fn check_target(target: &Path) -> Result<()> {
    let nearest = target.ancestors().find(|path| exists(path)).unwrap_or(Path::new("."));
    let real = resolved(nearest);
    match std::iter::once(nearest).chain(real.ancestors()).find(|path| is_metadata(path)) {
        Some(found) => bail!(
            "{} belongs to git, which would run what the session put there. Copy to a new folder",
            found.display()
        ),
        None => Ok(()),
    }
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}
