//! The user's own repository.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use paddock_protocol::{run::saved::EMPTY_BASE_TEXT, text::shell_word};

pub use crate::commands::git::{command, finish, git, top_folder};

pub struct Local {
    pub commit: String,
    pub bundle: File,
    pub origin: Option<String>,
    /// What the present branch is called at the origin.
    pub branch: Option<String>,
}

pub fn is_shallow(folder: &Path) -> Result<bool> {
    Ok(git(folder, ["rev-parse", "--is-shallow-repository"])? != "false")
}

pub fn origin(folder: &Path) -> Option<String> {
    git(folder, ["remote", "get-url", "origin"]).ok()
}

/// The user's `name` or `email`, as on a commit made in `folder`.
pub fn identity(folder: &Path, part: &str) -> Option<String> {
    let variable = std::env::var(format!("GIT_AUTHOR_{}", part.to_ascii_uppercase())).ok();
    let configured = |section| git(folder, ["config", &format!("{section}.{part}")]).ok();
    variable.or_else(|| configured("author")).or_else(|| configured("user"))
}

/// Refuses a path that seems to be in the present checkout, and leads out of it. The repository's
/// author chose where its links lead.
pub fn refuse_link_out(path: &Path) -> Result<()> {
    let top = top_folder(Path::new(".")).and_then(|top| Ok(top.canonicalize()?));
    let (Ok(top), Ok(real)) = (top, path.canonicalize()) else { return Ok(()) };
    let is_in_checkout = |path: &Path| path.canonicalize().is_ok_and(|real| real.starts_with(&top));
    let is_checkouts_link =
        |part: &Path| part.is_symlink() && part.parent().is_some_and(is_in_checkout);
    // The path is rebuilt without a last slash, which would have the link followed.
    let written: PathBuf = std::path::absolute(path)?.components().collect();
    ensure!(
        real.starts_with(&top) || !written.ancestors().any(is_checkouts_link),
        "{} is a link out of the checkout. To send what it leads to, name that: {}",
        path.display(),
        real.display()
    );
    Ok(())
}

/// The paths that differ from the present commit, apart from ignored files and `exempt`.
fn uncommitted_paths(folder: &Path, exempt: &[PathBuf]) -> Result<Vec<String>> {
    let status = [
        "--no-optional-locks",
        "status",
        "--porcelain",
        "-z",
        "--no-renames",
        "--untracked-files=all",
    ];
    let top = folder.canonicalize()?;
    let status = git(folder, status)?;
    let paths = status.split('\0').filter_map(|entry| entry.get(3..));
    Ok(paths.filter(|path| !exempt.contains(&top.join(path))).map(String::from).collect())
}

/// Makes a commit of these paths as they are now, on top of `head`. The index and the branch stay as they
/// are. A ref keeps the commit, since the run's work can only be pulled on top of it.
fn commit_detached(folder: &Path, head: &str, paths: &[String], scratch: &Path) -> Result<String> {
    let with_index = |arguments: &[&str]| {
        let mut command = command(folder, arguments);
        command.env("GIT_INDEX_FILE", scratch.join("index"));
        command
    };
    let list = scratch.join("paths");
    std::fs::write(&list, paths.join("\0") + "\0")?;
    finish(&mut with_index(&["read-tree", head]))?;
    finish(
        with_index(&["update-index", "--add", "--remove", "--replace", "-z", "--stdin"])
            .stdin(File::open(list)?),
    )?;
    let tree = finish(&mut with_index(&["write-tree"]))?;
    let identity = ["-c", "user.name=Paddock run", "-c", "user.email=run@paddock.invalid"];
    let commit =
        ["commit-tree", "--no-gpg-sign", "-p", head, "-m", "Send uncommitted changes", &tree];
    let commit = git(folder, identity.into_iter().chain(commit))?;
    git(folder, ["update-ref", &format!("refs/paddock/sent/{commit}"), &commit]).map(|_| commit)
}

/// Writes the commit that stands in for the HEAD of a repository without commits.
pub fn write_empty_base(folder: &Path, scratch: &Path) -> Result<String> {
    let text = scratch.join("commit");
    std::fs::write(&text, EMPTY_BASE_TEXT)?;
    git(folder, ["mktree"])?;
    let hash = ["hash-object", "-w", "-t", "commit", "--stdin"];
    finish(command(folder, hash).stdin(File::open(text)?))
}

/// A bundle with `commit` as its HEAD, which the checkout's own HEAD need not be. The tags in that
/// commit's history go with it, for `git describe`.
fn bundle_of(folder: &Path, commit: &str, scratch: &Path) -> Result<File> {
    let objects =
        folder.join(git(folder, ["rev-parse", "--git-path", "objects"])?).canonicalize()?;
    git(scratch, ["init", "--quiet", "--bare", "--template=", "sender"])?;
    std::fs::write(scratch.join("sender/HEAD"), commit)?;
    let list =
        ["for-each-ref", "--format=%(objectname) %(refname)", "--merged", commit, "refs/tags"];
    let tags = git(folder, list)?;
    if !tags.is_empty() {
        std::fs::write(scratch.join("sender/packed-refs"), tags + "\n")?;
    }
    let create =
        ["--git-dir=sender", "bundle", "create", "--quiet", "repo.bundle", "HEAD", "--tags"];
    finish(command(scratch, create).env("GIT_OBJECT_DIRECTORY", objects))?;
    Ok(File::open(scratch.join("repo.bundle"))?)
}

/// Packs the present branch. `should_send` is asked about any paths that are not committed, apart
/// from `exempt`.
pub fn pack(
    folder: &Path,
    exempt: &[PathBuf],
    should_send: impl FnOnce(&[String]) -> Result<bool>,
) -> Result<Local> {
    let name = folder.display();
    let top = top_folder(folder).with_context(|| format!("{name} is not a git repository"))?;
    ensure!(
        top.canonicalize()? == folder.canonicalize()?,
        "{name} is inside the repository {top}, and git can send only all of that. If you mean \
         to, use `--repo {quoted}`",
        top = top.display(),
        quoted = shell_word(&top.to_string_lossy()),
    );
    ensure!(
        !is_shallow(folder)?,
        "the checkout is shallow. Run `git fetch --unshallow`, or give its address"
    );
    let scratch = tempfile::tempdir()?;
    let head = git(folder, ["rev-parse", "--verify", "HEAD"])
        .or_else(|_| write_empty_base(folder, scratch.path()))?;
    let paths = uncommitted_paths(folder, exempt)?;
    let commit = if !paths.is_empty() && should_send(&paths)? {
        if let Some(nested) = paths.iter().find(|path| folder.join(path).join(".git").exists()) {
            bail!(
                "{nested} is a repository of its own, so its changes cannot be sent. Commit or ignore it, or use `--uncommitted leave`"
            );
        }
        commit_detached(folder, &head, &paths, scratch.path())?
    } else {
        head
    };
    let bundle = bundle_of(folder, &commit, scratch.path())
        .context("cannot pack the repository. If it is a partial clone, give its address")?;
    let branch = git(folder, ["rev-parse", "--abbrev-ref", "@{upstream}"])
        .ok()
        .and_then(|name| Some(name.strip_prefix("origin/")?.to_owned()));
    Ok(Local { commit, bundle, origin: origin(folder), branch })
}

/// The refs of a bundle, each with its commit.
pub fn bundle_refs(bundle: &Path) -> Result<Vec<(String, String)>> {
    let heads =
        git(Path::new("."), ["bundle".as_ref(), "list-heads".as_ref(), bundle.as_os_str()])?;
    let refs = heads.lines().filter_map(|line| line.split_once(' '));
    Ok(refs.map(|(commit, name)| (name.to_owned(), commit.to_owned())).collect())
}

pub fn is_ancestor(ancestor: &str, commit: &str) -> bool {
    git(Path::new("."), ["merge-base", "--is-ancestor", ancestor, commit]).is_ok()
}

/// Whether a branch of the origin had the commit when it was last fetched or pushed.
pub fn is_pushed(folder: &Path, commit: &str) -> bool {
    let branches =
        git(folder, ["for-each-ref", "--count=1", "--contains", commit, "refs/remotes/origin"]);
    branches.is_ok_and(|branches| !branches.is_empty())
}

pub fn has_commit(id: &str) -> bool {
    git(Path::new("."), ["cat-file", "-e", "--end-of-options", id]).is_ok()
}

pub fn is_checked_out(branch: &str) -> bool {
    let worktrees = git(Path::new("."), ["worktree", "list", "--porcelain"]).unwrap_or_default();
    worktrees.lines().any(|line| line.strip_prefix("branch refs/heads/") == Some(branch))
}

/// Whether the branch exists, and is not where the last pull left it.
pub fn has_own_commits(branch: &str) -> bool {
    let commit =
        |name: String| git(Path::new("."), ["rev-parse", "--quiet", "--verify", &name]).ok();
    commit(format!("refs/heads/{branch}"))
        .is_some_and(|id| Some(id) != commit(format!("refs/paddock/{branch}")))
}

/// Fetches refs of a bundle to branches, all or none. A branch that has only what earlier pulls
/// brought is replaced. A branch that the user has added to is not.
pub fn fetch_branches(bundle: &Path, refs: &[(String, String)]) -> Result<()> {
    let here = Path::new(".");
    let refspecs = refs.iter().flat_map(|(source, branch)| {
        let force = if has_own_commits(branch) { "" } else { "+" };
        [format!("{force}{source}:refs/heads/{branch}"), format!("+{source}:refs/paddock/{branch}")]
    });
    let mut fetch = command(here, ["fetch", "--atomic", "--no-tags", "--no-recurse-submodules"]);
    finish(fetch.arg(bundle).args(refspecs)).map(drop)
}
