//! The user's own repository.

use std::{
    ffi::OsStr,
    fs::File,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use paddock_client::output;

pub struct Local {
    pub bundle: File,
    pub origin: Option<String>,
    /// What the present branch is called at the origin.
    pub branch: Option<String>,
}

/// No hook runs, and what a guest made is checked as a stranger's would be. A folder of a clone
/// can be laid out as a bare repository, whose configuration must not count.
const SETTINGS: [&str; 5] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=",
    "safe.bareRepository=explicit",
    "fetch.fsckObjects=true",
    "gc.auto=0",
];

fn git<A: AsRef<OsStr>>(folder: &Path, arguments: impl IntoIterator<Item = A>) -> Result<String> {
    let done = Command::new("git")
        .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]))
        .current_dir(folder)
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .context("cannot run git")?;
    ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(String::from_utf8_lossy(&done.stdout).trim_end().to_owned())
}

pub fn top_folder(within: &Path) -> Result<PathBuf> {
    git(within, ["rev-parse", "--show-toplevel"]).map(PathBuf::from)
}

pub fn origin(folder: &Path) -> Option<String> {
    git(folder, ["remote", "get-url", "origin"]).ok()
}

/// Refuses a path that seems to be in the present checkout, and leads out of it. The repository's
/// author chose where its links lead.
pub fn refuse_link_out(path: &Path) -> Result<()> {
    let top = top_folder(Path::new(".")).and_then(|top| Ok(top.canonicalize()?));
    let (Ok(top), Ok(real)) = (top, path.canonicalize()) else { return Ok(()) };
    let is_in_checkout = |path: &Path| path.canonicalize().is_ok_and(|it| it.starts_with(&top));
    let is_checkouts_link =
        |part: &Path| part.is_symlink() && part.parent().is_some_and(is_in_checkout);
    // Without a last slash, which would have the link followed.
    let written: PathBuf = std::path::absolute(path)?.components().collect();
    ensure!(
        real.starts_with(&top) || !written.ancestors().any(is_checkouts_link),
        "{} is a link out of the checkout. To send what it leads to, name that: {}",
        path.display(),
        real.display()
    );
    Ok(())
}

/// All that is committed on the present branch.
pub fn pack(folder: &Path) -> Result<Local> {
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
        git(folder, ["rev-parse", "--is-shallow-repository"])? == "false",
        "the checkout is shallow. Run `git fetch --unshallow`, or give its address"
    );
    if !git(folder, ["status", "--porcelain", "--untracked-files=no"])?.is_empty() {
        output::note("paddock: changes that are not committed are not sent");
    }
    let scratch = tempfile::tempdir()?;
    let path = scratch.path().join("repo.bundle");
    git(
        folder,
        [
            "bundle".as_ref(),
            "create".as_ref(),
            "--quiet".as_ref(),
            path.as_os_str(),
            "HEAD".as_ref(),
        ],
    )
    .context("cannot pack the repository. Has it a commit?")?;
    let branch = git(folder, ["rev-parse", "--abbrev-ref", "@{upstream}"])
        .ok()
        .and_then(|name| Some(name.strip_prefix("origin/")?.to_owned()));
    Ok(Local { bundle: File::open(path)?, origin: origin(folder), branch })
}

/// A branch that has only what earlier pulls brought is replaced. One that the user has added to is not.
pub fn fetch_work(bundle: &Path, branch: &str) -> Result<()> {
    let (here, name, pulled) =
        (Path::new("."), format!("refs/heads/{branch}"), format!("refs/paddock/{branch}"));
    let commit = |name: &str| git(here, ["rev-parse", "--quiet", "--verify", name]).ok();
    let force = if commit(&name) == commit(&pulled) { "+" } else { "" };
    let mut arguments =
        Vec::from(["fetch", "--atomic", "--no-tags", "--no-recurse-submodules"].map(OsStr::new));
    let targets =
        [format!("{force}refs/paddock/work:{name}"), format!("+refs/paddock/work:{pulled}")];
    arguments.extend([bundle.as_os_str()].into_iter().chain(targets.iter().map(OsStr::new)));
    git(here, arguments).map(drop).with_context(|| {
        format!("cannot update {branch}. This checkout must have the run's base commit (`git fetch`), and not be on that branch or have commits of its own there")
    })
}

fn shell_word(text: &str) -> String {
    match text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
