//! The files that a laptop runs or obeys without being asked: when a shell enters the folder, when an
//! editor or an agent opens it, or when git or a package manager starts there.
//!
//! Source, tests and build scripts are not among them, since a person runs those on purpose.

use std::{
    collections::VecDeque,
    ffi::OsString,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::local::Local;
use crate::{
    path::{RelPath, canonical_name, fold},
    tree::Entry,
};

/// Each counts at any depth, for a file or for all that is in a folder. `*` stands for any text.
const NAMES: &str = "
    .envrc .envrc.local .direnv .env .env.leave .autoenv* .bashrc .bash_profile .bash_login .profile
    .zshrc .zshenv .zprofile .config .gdbinit .lldbinit .ghci .irbrc .pryrc .rprofile

    mise.toml mise.*.toml .mise* .rtx.toml .tool-versions rust-toolchain rust-toolchain.toml .rvmrc
    flake.nix shell.nix devenv.nix devenv.yaml devbox.json .flox .cargo .npmrc .yarnrc .yarnrc.yml
    .yarn .pnpmfile.* bunfig.toml sitecustomize.py usercustomize.py

    .gitattributes .gitmodules .gitconfig .lfsconfig .husky .huskyrc* husky.config.* .githooks .hooks
    .git-hooks .cargo-husky .pre-commit-config.* prek.toml lefthook.* lefthook-local.* .lefthook*
    .overcommit.yml .simple-git-hooks* simple-git-hooks.* .lintstagedrc* lint-staged.config.* hk.pkl

    .vscode *.code-workspace .devcontainer .devcontainer.json .idea *.iml *.ipr .run .fleet .zed .helix
    .vim .vimrc .exrc .nvimrc .nvim.lua .lvimrc .lazy.lua .neoconf.json .dir-locals.el .dir-locals-2.el
    *.sublime-project .ycm_extra_conf.py rust-analyzer.toml

    .claude .mcp.json .codex .gemini .cursor .windsurf .continue .roo .kiro .amazonq .opencode
    opencode.json opencode.jsonc .aider.conf.yml paddock.toml
";
/// For hooks that lie among the project's other files.
const HOOKS: &str =
    "pre-* post-* *-msg reference-transaction sendemail-validate fsmonitor-watchman";
/// The kernel follows no more links in one path.
const MAX_LINKS: usize = 40;
/// How much of an ignored folder of settings is searched for links.
const MAX_SEARCHED: usize = 2000;

/// Paths from the root, folded, with all that is inside them.
#[derive(Default)]
pub struct Places(Vec<Vec<u8>>);

pub struct Autorun {
    /// What the names, the hooks and git's settings lead to.
    places: Places,
    has_hooks_at_root: bool,
}

impl Places {
    /// Adds each link on the way to `path` too, since replacing any of those links redirects it.
    pub fn add(&mut self, root: &Path, path: &Path) {
        let inside =
            |place: &PathBuf| Some(fold(place.strip_prefix(root).ok()?.as_os_str().as_bytes()));
        self.0.extend(follow(path).iter().filter_map(inside).filter(|place| !place.is_empty()));
    }

    /// A link where a place's folder belongs would move that place.
    pub fn covers(&self, path: &RelPath) -> bool {
        let is_within = |inner: &[u8], outer: &[u8]| {
            inner.strip_prefix(outer).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
        };
        let path = fold(path.as_bytes());
        self.0.iter().any(|place| is_within(&path, place) || is_within(place, &path))
    }
}

impl Autorun {
    pub fn find(local: &Local) -> Self {
        let Local { root, checkouts, .. } = local;
        let may_be_link = |entry: &Entry| matches!(entry, Entry::Link(_) | Entry::Skipped(_));
        let named =
            local.scanner.tree.iter().filter(|(path, it)| may_be_link(it) && is_named(path));
        let named = named.map(|(path, _)| root.join(path.as_path()));
        let mut places = Places::default();
        let mut has_hooks_at_root = false;
        for start in checkouts.hooks.iter().chain(&checkouts.settings).cloned().chain(named) {
            places.add(root, &start);
            links_in(&start).iter().for_each(|link| places.add(root, link));
        }
        for hooks in &checkouts.hooks {
            has_hooks_at_root |= follow(hooks).last() == Some(root);
        }
        Self { places, has_hooks_at_root }
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        is_named(path)
            || self.places.covers(path)
            || self.has_hooks_at_root && is_listed(HOOKS, path.as_bytes())
    }
}

fn is_named(path: &RelPath) -> bool {
    path.names().any(|name| is_listed(NAMES, name))
}

fn is_listed(list: &str, name: &[u8]) -> bool {
    let name = canonical_name(name);
    list.split_ascii_whitespace().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => name == pattern,
    })
}

/// The links in a folder, the shallowest first.
fn links_in(folder: &Path) -> Vec<PathBuf> {
    let mut links = Vec::new();
    let mut folders = VecDeque::from([folder.to_owned()]);
    let mut room = MAX_SEARCHED;
    while let Some(folder) = folders.pop_front() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(room) {
            room -= 1;
            match entry.file_type() {
                Ok(kind) if kind.is_symlink() => links.push(entry.path()),
                Ok(kind) if kind.is_dir() => folders.push_back(entry.path()),
                _ => {}
            }
        }
    }
    links
}

/// Every link that an absolute path passes through, and last where the path ends. That end need not exist.
pub fn follow(path: &Path) -> Vec<PathBuf> {
    let mut pending = Vec::from_iter(path.iter().rev().map(OsString::from));
    let mut passed = Vec::new();
    let mut place = PathBuf::new();
    while let Some(part) = pending.pop() {
        if part == ".." {
            place.pop();
        } else if part != "." {
            place.push(part);
            if let Some(target) = fs::read_link(&place).ok().filter(|_| passed.len() < MAX_LINKS) {
                passed.push(place.clone());
                place.pop();
                pending.extend(target.iter().rev().map(OsString::from));
            }
        }
    }
    passed.push(place);
    passed
}
