//! Fetching the history that a run's work builds on, into a checkout that lacks some of it.

use std::path::Path;

use anyhow::Result;
use paddock_client::output;
use paddock_protocol::run::saved::EMPTY_BASE;

use super::git::{git, has_commit, write_empty_base};

/// A base is seldom far back, and a whole history may be large.
const DEEPENINGS: [&str; 2] = ["--deepen=50", "--deepen=1000"];

fn succeeds(arguments: &[&str]) -> bool {
    git(Path::new("."), arguments).is_ok()
}

fn is_shallow() -> bool {
    git(Path::new("."), ["rev-parse", "--is-shallow-repository"]).is_ok_and(|it| it == "true")
}

/// `origin` comes first.
fn remotes() -> Vec<String> {
    let names = git(Path::new("."), ["remote"]).unwrap_or_default();
    let mut names = Vec::from_iter(names.lines().map(String::from));
    names.sort_by_key(|name| name != "origin");
    names
}

/// Returns whether the fetch worked. If it did not, another way may.
fn fetch(options: &[&str], remote: &str, commits: &[&str]) -> bool {
    let start = ["fetch", "--quiet", "--no-tags", "--no-recurse-submodules"];
    // Old commits often have flaws that git's strict check refuses, and these are not a guest's.
    let lenient = ["-c", "fetch.fsckObjects=false"];
    succeeds(&[&lenient[..], &start, options, &["--", remote], commits].concat())
}

/// Fetches `base` from the checkout's own remotes, if need be. A shallow checkout is deepened until the
/// base joins its history, so that the work can be merged.
pub fn obtain(base: &str) -> Result<()> {
    if base == EMPTY_BASE {
        return write_empty_base(Path::new("."), tempfile::tempdir()?.path()).map(drop);
    }
    let is_usable =
        || has_commit(base) && (!is_shallow() || succeeds(&["merge-base", "HEAD", base]));
    for remote in remotes() {
        if is_usable() {
            break;
        }
        output::note(&format!("Fetching the run's base commit from {remote}"));
        let deepen = |by: &str| is_shallow() && fetch(&[by], &remote, &[]) && is_usable();
        // Not every server hands out a commit by its id.
        let _ = DEEPENINGS.into_iter().any(deepen)
            || (fetch(&[], &remote, &[base]) && is_usable())
            || deepen("--unshallow")
            || fetch(&[], &remote, &[]);
    }
    // A partial clone fetches missing trees when asked for them, but not while it takes in a bundle.
    succeeds(&["ls-tree", "-r", "-d", base]);
    Ok(())
}

/// For work that reaches back past its base, as after an amended commit. Returns whether history was added.
pub fn complete() -> bool {
    is_shallow() && remotes().iter().any(|remote| fetch(&["--unshallow"], remote, &[]))
}
