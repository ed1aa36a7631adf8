//! What git knows of the folder, and of the checkouts inside it: further rules for ignoring, the
//! tracked files, and which files its settings name.
//!
//! These commands read settings and the index, and never a file's content. So no filter or hook runs.

use std::{
    collections::BTreeSet,
    env,
    ffi::OsStr,
    fs,
    io::ErrorKind,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    folder::Stat,
    ignore::{self, Excludes, Source},
    path::{Bytes, RelPath},
};

/// Keys that start so have a command as their value.
const COMMAND_KEYS: [&str; 11] = [
    "core.editor",
    "core.fsmonitor",
    "core.pager",
    "core.sshcommand",
    "credential.",
    "diff.",
    "filter.",
    "gpg.",
    "hook.",
    "merge.",
    "pager.",
];

#[derive(Default)]
pub struct Checkouts {
    pub excludes: Excludes,
    /// The same, with only the tracked files that a pattern matches.
    pub guests_excludes: Excludes,
    pub ignores_case: bool,
    pub hooks: Vec<PathBuf>,
    /// Files of settings, and the programs that those name.
    pub settings: Vec<PathBuf>,
    /// Files of patterns.
    pub rule_files: Vec<PathBuf>,
    nested: BTreeSet<RelPath>,
    /// All that the above was read from.
    inputs: Vec<(PathBuf, Option<Stat>)>,
}

struct Layout {
    top: PathBuf,
    index: PathBuf,
    exclude: PathBuf,
    hooks: PathBuf,
}

impl Checkouts {
    pub fn read(root: &Path, nested: BTreeSet<RelPath>) -> Result<Self> {
        let mut checkouts = Self::default();
        checkouts.read_outermost(root)?;
        for inner in &nested {
            let folder = root.join(inner.as_path());
            match Layout::of(&folder) {
                Ok(layout) if layout.top == folder => {
                    checkouts.add(&folder, Some(inner), &layout)?
                }
                // Git refuses this one, or it is broken. Its rules still count.
                _ => checkouts.add_source(&folder.join(".git/info/exclude"), Some(inner), None)?,
            }
        }
        checkouts.guests_excludes.sources = checkouts.excludes.sources.clone();
        Ok(Self { nested, ..checkouts })
    }

    pub fn is_stale(&self, nested: &BTreeSet<RelPath>) -> bool {
        self.nested != *nested || self.inputs.iter().any(|(path, stat)| Stat::of(path) != *stat)
    }

    fn read_outermost(&mut self, root: &Path) -> Result<()> {
        self.watch(&root.join(".git/HEAD"));
        let layout = match Layout::of(root) {
            Ok(layout) => Some(layout),
            Err(error) if root.ancestors().any(|folder| folder.join(".git").exists()) => {
                bail!("git cannot say what is ignored in {}: {error:#}", root.display());
            }
            Err(_) => None,
        };
        // Such as a folder in a home whose checkout of dotfiles ignores everything.
        let is_outside = |top| top != root && git(root, &["check-ignore", "--quiet", "."]).is_ok();
        match &layout {
            Some(layout) if !is_outside(&layout.top) => self.add(root, None, layout),
            _ => {
                let settings = git(root, &["config", "--list", "-z", "--show-origin"]);
                let global = self.read_settings(root, &settings.unwrap_or_default());
                self.add_source(&global, None, None)
            }
        }
    }

    fn add(&mut self, folder: &Path, inner: Option<&RelPath>, layout: &Layout) -> Result<()> {
        self.watch(&layout.index);
        self.hooks.push(layout.hooks.clone());
        let way_from = |above: &Path| {
            RelPath::new(folder.strip_prefix(above).ok()?.as_os_str().as_bytes()).ok()
        };
        for above in folder.ancestors().skip(1).take_while(|above| above.starts_with(&layout.top)) {
            self.add_source(&above.join(ignore::FILE), inner, way_from(above))?;
        }
        let settings = git(&layout.top, &["config", "--list", "-z", "--show-origin"])?;
        let global = self.read_settings(&layout.top, &settings);
        self.add_source(&layout.exclude, inner, way_from(&layout.top))?;
        self.add_source(&global, inner, way_from(&layout.top))?;

        let list = |options: &[&str]| {
            let paths = git(folder, &[&["ls-files", "-z", "--cached"], options].concat())?;
            let paths = paths.split(|byte| *byte == 0).filter_map(|path| RelPath::new(path).ok());
            let from_root =
                |path: RelPath| inner.map(|it| it.join(path.as_bytes())).unwrap_or(path);
            anyhow::Ok(Vec::from_iter(paths.map(from_root)))
        };
        self.excludes.tracked.extend(list(&[])?);
        self.guests_excludes.tracked.extend(list(&["--ignored", "--exclude-standard"])?);
        Ok(())
    }

    /// Reads the output of `git config --list`, and returns the person's own file of patterns.
    fn read_settings(&mut self, top: &Path, listing: &[u8]) -> PathBuf {
        let home = env::home_dir().unwrap_or_default();
        let resolve = |base: &Path, path: &[u8]| match path.strip_prefix(b"~/") {
            Some(rest) => home.join(OsStr::from_bytes(rest)),
            None => base.join(OsStr::from_bytes(path)),
        };
        let config_home = env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty());
        let mut global = config_home.map_or(home.join(".config"), PathBuf::from).join("git/ignore");
        let mut fields = listing.split(|byte| *byte == 0);
        while let Some((origin, setting)) = fields.next().zip(fields.next()) {
            let Some(file) = origin.strip_prefix(b"file:").map(|it| resolve(top, it)) else {
                continue;
            };
            let mut parts = setting.splitn(2, |byte| *byte == b'\n');
            let key = String::from_utf8_lossy(parts.next().unwrap_or_default());
            let value = parts.next().unwrap_or(b"true");
            match &*key {
                "core.excludesfile" => global = resolve(top, value),
                "core.attributesfile" => self.settings.push(resolve(top, value)),
                "core.ignorecase" => self.ignores_case |= value.eq_ignore_ascii_case(b"true"),
                key if key.starts_with("include") => {
                    self.settings.push(resolve(file.parent().unwrap_or(top), value));
                }
                key if COMMAND_KEYS.iter().any(|start| key.starts_with(start)) => {
                    let words = value.split(|byte| b" \t'\"!=;".contains(byte));
                    self.settings
                        .extend(words.map(|it| resolve(top, it)).filter(|it| it.is_file()));
                }
                _ => {}
            }
            if !self.settings.contains(&file) {
                self.watch(&file);
                self.settings.push(file);
            }
        }
        global
    }

    fn add_source(
        &mut self,
        file: &Path,
        inner: Option<&RelPath>,
        prefix: Option<RelPath>,
    ) -> Result<()> {
        self.watch(file);
        self.rule_files.push(file.to_owned());
        let is_absent = |kind| {
            matches!(kind, ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::IsADirectory)
        };
        let text = match fs::read(file) {
            Err(error) if is_absent(error.kind()) => Vec::new(),
            text => text.with_context(|| format!("cannot read what {} ignores", file.display()))?,
        };
        self.excludes.sources.push(Source { checkout: inner.cloned(), prefix, text: Bytes(text) });
        Ok(())
    }

    fn watch(&mut self, path: &Path) {
        self.inputs.push((path.to_owned(), Stat::of(path)));
    }
}

impl Layout {
    fn of(folder: &Path) -> Result<Self> {
        let paths = ["index", "info/exclude", "hooks"].map(|path| ["--git-path", path]).concat();
        let answer = git(folder, &[&["rev-parse", "--show-toplevel"], &paths[..]].concat())?;
        let lines = answer.strip_suffix(b"\n").unwrap_or(&answer).split(|byte| *byte == b'\n');
        let paths = Vec::from_iter(lines.map(|line| folder.join(OsStr::from_bytes(line))));
        let [top, index, exclude, hooks] =
            paths.try_into().ok().context("its path has a line break")?;
        Ok(Self { top: top.canonicalize()?, index, exclude, hooks })
    }
}

fn git(folder: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut git = Command::new("git");
    git.args(["-c", "core.fsmonitor=", "-c", "safe.bareRepository=explicit"]).args(arguments);
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        git.env_remove(variable);
    }
    let done = git.current_dir(folder).stdin(Stdio::null()).output().context("cannot run git")?;
    ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(done.stdout)
}
