//! `paddock.toml`. The file comes with a repository, so a stranger may have written it. The file is
//! read here, and never in a guest.

mod grants;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use paddock_flags::values::{parse_duration, parse_until, whole_seconds};
use paddock_protocol::{
    Mebibytes, Name,
    api::{CreateSession, PolicyChoice, RunLimits},
    policy::{AskRule, Policy, Preset, Repo, RepoAddress, RepoRefs, Rule},
};
use paddock_text::config;
use serde::{Deserialize, de::DeserializeOwned};

pub use self::grants::Grants;
use super::{
    environment::{Choice, Environment},
    git,
    options::Uncommitted,
};
use crate::commands::input::read_text;

pub const FILE: &str = "paddock.toml";

/// A `paddock.toml`, with all that it refers to. Each file is read once, so what a person has
/// trusted is what a run gets.
#[derive(Default)]
pub struct Project {
    /// The top of the checkout, or else the present folder. No part of the path is a link.
    pub folder: PathBuf,
    pub origin: Option<String>,
    is_checkout: bool,
    /// Where the file really is, if it is a link out of the folder.
    link: Option<PathBuf>,
    pub keys: Keys,
    /// What `policy` names. For a file, also its content as it was written.
    policy: Option<(PolicyChoice, toml::Table)>,
}

/// The keys of the file. Flags win over these keys, and add to the lists.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Keys {
    repo: Option<String>,
    pub base: Option<String>,
    submodules: Vec<String>,
    pub skip_submodules: Vec<String>,
    pub agent: Option<Name>,
    pub model: Option<String>,
    pub install: Option<String>,
    pub install_files: Vec<String>,
    pub setup: Option<String>,
    pub setup_allow: Vec<Rule>,
    pub setup_presets: Vec<Preset>,
    pub setup_secrets: Vec<Name>,
    pub check: Option<String>,
    pub check_secrets: Vec<Name>,
    pub protect: Vec<String>,
    pub unprotect: Vec<String>,
    pub uncommitted: Option<Uncommitted>,
    pub issue: Option<String>,
    pub branch: Option<String>,
    pub pr: bool,
    pub artifacts: Vec<String>,
    attempts: Option<u32>,
    budget: Option<f64>,
    until: Option<String>,
    timeout: Option<String>,
    stall: Option<String>,
    check_timeout: Option<String>,
    save_every: Option<String>,
    pub team: Option<Name>,
    template: Option<Name>,
    from: Option<String>,
    dockerfile: Option<String>,
    devcontainer: Option<Place>,
    context: Option<String>,
    target: Option<String>,
    build_args: BTreeMap<String, String>,
    cpus: Option<u32>,
    memory: Option<Mebibytes>,
    disk: Option<Mebibytes>,
    policy: Option<String>,
    allow: Vec<Rule>,
    deny: Vec<Rule>,
    ask: Vec<AskRule>,
    passthrough: Vec<Rule>,
    push: Vec<RepoRefs>,
    presets: Vec<Preset>,
    secrets: Vec<Name>,
    env: BTreeMap<String, String>,
}

/// Where a dev container is. `true` stands for the top of the checkout.
#[derive(Deserialize)]
#[serde(untagged, expecting = "write a path, such as \".\"")]
enum Place {
    Top(bool),
    Path(String),
}

impl Keys {
    fn environment(&self) -> Choice {
        Choice {
            dockerfile: self.dockerfile.clone(),
            devcontainer: self.devcontainer.as_ref().and_then(|place| match place {
                Place::Top(is_wanted) => is_wanted.then(|| ".".to_owned()),
                Place::Path(path) => Some(path.clone()),
            }),
            context: self.context.clone(),
            target: self.target.clone(),
            build_args: Vec::from_iter(self.build_args.clone()),
        }
    }
}

/// Where a run's repository comes from.
pub enum Source {
    Folder(PathBuf),
    Address(String),
}

impl Source {
    /// A relative path starts at `base`.
    pub fn new(text: &str, base: &Path) -> Self {
        let path = base.join(text.trim());
        if text.trim().starts_with(['.', '/']) || path.is_dir() {
            Self::Folder(path)
        } else {
            Self::Address(text.to_owned())
        }
    }
}

impl Project {
    /// The file is at the top of the checkout that `within` is in, or else in `within` itself.
    pub fn find(within: &Path) -> Result<Option<Self>> {
        let top = git::top_folder(within).ok();
        let folder = top.as_deref().unwrap_or(within).canonicalize();
        let folder = folder.with_context(|| format!("cannot open {}", within.display()))?;
        let path = folder.join(FILE);
        if path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let file = ReferredFile::read(&folder, &path)?;
        let keys: Keys = file.parse()?;
        ensure!(
            keys.template.is_none() || !keys.environment().names_base(),
            "{FILE} has `template` beside `dockerfile` or `devcontainer`. Remove one of them"
        );
        let policy = keys.policy.as_deref().map(|text| read_policy(&folder, text)).transpose();
        Ok(Some(Self {
            origin: top.as_deref().and_then(git::origin),
            is_checkout: top.is_some(),
            link: file.is_outside.then_some(file.path),
            policy: policy.with_context(|| format!("`policy` in {FILE}"))?,
            keys,
            folder,
        }))
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(FILE)
    }

    pub fn presets(&self) -> &[Preset] {
        &self.keys.presets
    }

    pub fn secrets(&self) -> impl Iterator<Item = &Name> {
        self.keys.secrets.iter().chain(&self.keys.check_secrets).chain(&self.keys.setup_secrets)
    }

    /// Whether the file says what a session's disk starts as.
    pub fn names_environment(&self) -> bool {
        self.keys.template.is_some()
            || self.keys.from.is_some()
            || self.keys.environment().names_base()
    }

    /// What `repo` names.
    pub fn source(&self) -> Result<Option<Source>> {
        let Some(repo) = &self.keys.repo else { return Ok(None) };
        let path = match Source::new(repo, &self.folder) {
            Source::Folder(path) => path,
            address @ Source::Address(_) => return Ok(Some(address)),
        };
        let real = path.canonicalize();
        let real = real.with_context(|| format!("`repo` in {FILE}: cannot open {repo}"))?;
        ensure!(
            real.starts_with(&self.folder),
            "`repo` in {FILE} leads to {}, which is outside the checkout. Remove the key. Only \
             `--repo` can send another folder",
            real.display()
        );
        Ok(Some(Source::Folder(real)))
    }

    /// Whether the file speaks for a run on this repository: its checkout, that checkout's origin,
    /// or what its `repo` names. A file with neither checkout nor `repo` is for any repository.
    pub fn is_for(&self, source: &Source) -> bool {
        let named = self.source().ok().flatten();
        let is_own = match source {
            Source::Folder(folder) => folder.canonicalize().is_ok_and(|real| {
                real == self.folder || matches!(named, Some(Source::Folder(named)) if named == real)
            }),
            Source::Address(address) => identity(address).is_some_and(|wanted| {
                let mut own = self.origin.iter().chain(&self.keys.repo);
                own.any(|own| identity(own).as_ref() == Some(&wanted))
            }),
        };
        is_own || !(self.is_checkout || self.keys.repo.is_some())
    }

    pub fn submodules(&self) -> Result<Vec<Repo>> {
        let parse = |address: &String| {
            parse_repo(address).map_err(|error| anyhow!("`submodules` in {FILE}: {error}"))
        };
        self.keys.submodules.iter().map(parse).collect()
    }

    pub fn limits(&self, flags: RunLimits) -> Result<RunLimits> {
        let keys = &self.keys;
        let seconds = |key: &str, text: &Option<String>| {
            let parsed = text.as_deref().map(parse_duration).transpose();
            parsed
                .map(|duration| duration.map(whole_seconds))
                .map_err(|error| anyhow!("`{key}` in {FILE}: {error}"))
        };
        let until = keys.until.as_deref().map(parse_until).transpose();
        Ok(flags.or(RunLimits {
            attempts: keys.attempts,
            budget_usd: keys.budget,
            until: until.map_err(|error| anyhow!("`until` in {FILE}: {error}"))?,
            timeout_seconds: seconds("timeout", &keys.timeout)?,
            stall_seconds: seconds("stall", &keys.stall)?,
            check_timeout_seconds: seconds("check_timeout", &keys.check_timeout)?,
            save_seconds: seconds("save_every", &keys.save_every)?,
        }))
    }

    /// Adds the file's keys to a session's flags, and returns the environment that the session is to start from.
    pub fn complete(
        &self,
        session: &mut CreateSession,
        flags: Choice,
    ) -> Result<Option<Environment>> {
        let has_template_flag = session.template.is_some() || session.from.is_some();
        self.add_keys(session);
        let environment = if flags.names_base() {
            ensure!(
                !has_template_flag,
                "give only one of `--template`, `--from`, `--dockerfile` and `--devcontainer`"
            );
            session.template = None;
            session.from = None;
            flags.open()?
        } else if session.template.is_some() || session.from.is_some() {
            flags.open()?
        } else {
            let keys = self.keys.environment();
            let context = flags.context.map(std::path::absolute).transpose()?;
            let choice = Choice {
                context: context.map(|path| path.display().to_string()).or(keys.context),
                target: flags.target.or(keys.target),
                build_args: [keys.build_args, flags.build_args].concat(),
                ..keys
            };
            choice.open_in(&self.folder).with_context(|| format!("the environment of {FILE}"))?
        };
        environment.iter().for_each(|environment| environment.complete(session));
        Ok(environment)
    }

    fn add_keys(&self, session: &mut CreateSession) {
        let keys = &self.keys;
        if session.template.is_none() && session.from.is_none() {
            session.template = keys.template.clone().filter(|_| keys.from.is_none());
            session.from = keys.from.clone();
        }
        if session.policy.is_none() {
            session.policy = self.policy.as_ref().map(|(choice, _)| choice.clone());
        }
        session.team = session.team.take().or(keys.team.clone());
        session.cpus = session.cpus.or(keys.cpus);
        session.memory_mib = session.memory_mib.or(keys.memory);
        session.disk_mib = session.disk_mib.or(keys.disk);
        session.allow.extend(keys.allow.clone());
        session.deny.extend(keys.deny.clone());
        session.ask.extend(keys.ask.clone());
        session.passthrough.extend(keys.passthrough.clone());
        session.push.extend(keys.push.clone());
        session.presets.extend(keys.presets.clone());
        session.secrets.extend(keys.secrets.clone());
        session.env =
            keys.env.clone().into_iter().chain(std::mem::take(&mut session.env)).collect();
    }
}

/// A file whose path the repository chose. A link can make that path lead to any file of this
/// machine.
struct ReferredFile {
    path: PathBuf,
    is_outside: bool,
    text: String,
}

impl ReferredFile {
    fn read(checkout: &Path, path: &Path) -> Result<Self> {
        let path =
            path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(path.is_file(), "cannot read {}: it is not a regular file", path.display());
        Ok(Self { is_outside: !path.starts_with(checkout), text: read_text(&path)?, path })
    }

    fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let path = self.path.display();
        match config::parse(self.text.as_bytes()) {
            // The parser quotes the file, and errors end up in CI logs.
            Err(_) if self.is_outside => bail!(
                "{path} is outside the checkout, and is not valid. Copy it in to see the fault"
            ),
            parsed => parsed.with_context(|| format!("cannot read {path}")),
        }
    }
}

/// As for `--policy`, text that is a valid name names a policy.
fn read_policy(checkout: &Path, text: &str) -> Result<(PolicyChoice, toml::Table)> {
    if let Ok(name) = text.parse() {
        return Ok((PolicyChoice::Named(name), toml::Table::new()));
    }
    let file = ReferredFile::read(checkout, &checkout.join(text.trim()))?;
    let policy: Policy = file.parse()?;
    policy.check().map_err(|fault| anyhow!("cannot use {}: {fault}", file.path.display()))?;
    Ok((PolicyChoice::Inline(policy), file.parse()?))
}

/// A repository's identity, which is the same for every way of writing a repository's address, over
/// HTTPS or SSH.
fn identity(address: &str) -> Option<Repo> {
    RepoAddress::parse(address).map(|address| address.repo().clone())
}

pub fn parse_repo(address: &str) -> Result<Repo, &'static str> {
    identity(address).ok_or("write a repository like github.com/acme/lib")
}
