//! `paddock.toml`. The file comes with a repository, so a stranger may have written it. The file is
//! read here, and never in a guest.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use paddock_protocol::{
    Mebibytes, Name,
    api::{CreateSession, PolicyChoice, RunLimits},
    policy::{Policy, Preset, Repo, RepoAddress, RepoRefs, Rule},
    template::{BASE, DEV},
};
use paddock_text::config;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    environment::{Choice, Environment},
    git,
    options::Uncommitted,
};
use crate::commands::{
    arguments::{parse_duration, parse_until, whole_seconds},
    input::read_text,
};

pub const FILE: &str = "paddock.toml";

// What a run gets by default. A file may ask for this much without being trusted.
const DEFAULT_CPUS: u32 = 2;
const DEFAULT_MEMORY: Mebibytes = Mebibytes::gib(2);
const DEFAULT_DISK: Mebibytes = Mebibytes::gib(10);
const DEFAULT_TIMEOUT: Duration = Duration::from_hours(8);
const DEFAULT_STALL: Duration = Duration::from_mins(30);
const DEFAULT_CHECK_TIMEOUT: Duration = Duration::from_hours(1);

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
    pub check: Option<String>,
    pub check_secrets: Vec<Name>,
    pub protect: Vec<String>,
    pub unprotect: Vec<String>,
    pub uncommitted: Option<Uncommitted>,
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

/// The keys that a person must trust, with their values.
#[derive(Default, Serialize)]
pub struct Grants(pub BTreeMap<String, Value>);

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

impl Grants {
    /// A key that is absent or empty grants nothing.
    fn add(&mut self, key: &str, value: impl Serialize) {
        let value = json!(value);
        if !value.is_null() && value != json!([]) {
            self.0.insert(key.to_owned(), value);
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
        self.keys.secrets.iter().chain(&self.keys.check_secrets)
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

    /// For a run on another repository: only the keys without which the run could do more.
    pub fn into_restrictions(self) -> Self {
        let Keys { deny, budget, timeout, .. } = self.keys;
        let timeout = timeout.filter(|text| !exceeds(text, DEFAULT_TIMEOUT));
        Self { keys: Keys { deny, budget, timeout, ..Keys::default() }, ..Self::default() }
    }

    /// Every key is named here, so that a new one does not compile until it has been classified.
    pub fn grants(&self) -> Result<Grants> {
        let Keys {
            // These keys act only inside the guest, where the repository's own code runs anyway.
            base: _,
            skip_submodules: _,
            install: _,
            install_files: _,
            setup: _,
            check: _,
            env: _,
            save_every: _,
            protect: _,
            unprotect: _,
            // These keys name files of the checkout, which are built in a guest with the run's own grants.
            dockerfile: _,
            devcontainer: _,
            context: _,
            target: _,
            build_args: _,
            // The rest are classified below.
            repo,
            agent,
            model,
            budget,
            until,
            timeout,
            stall,
            check_timeout,
            team,
            template,
            from,
            cpus,
            memory,
            disk,
            policy,
            allow,
            deny,
            passthrough,
            push,
            presets,
            secrets,
            check_secrets,
            submodules,
            uncommitted,
        } = &self.keys;
        let mut grants = Grants::default();

        // These keys grant access.
        grants.add("team", team);
        grants.add("secrets", secrets);
        grants.add("check_secrets", check_secrets);
        grants.add("submodules", submodules);
        grants.add("presets", presets);
        grants.add("allow", allow);
        grants.add("passthrough", passthrough);
        grants.add("push", push);
        grants.add("policy", policy);
        for (key, value) in self.policy.iter().flat_map(|(_, content)| content) {
            grants.add(&format!("policy.{key}"), value);
        }

        // These keys spend.
        grants.add("agent", agent);
        grants.add("model", model);
        RunLimits::check_budget(*budget).map_err(|why| anyhow!("`budget` in {FILE}: {why}"))?;
        grants.add("budget", budget);
        grants.add("until", until);
        for (key, text, default) in [
            ("timeout", timeout, DEFAULT_TIMEOUT),
            ("stall", stall, DEFAULT_STALL),
            ("check_timeout", check_timeout, DEFAULT_CHECK_TIMEOUT),
        ] {
            grants.add(key, text.as_ref().filter(|text| exceeds(text, default)));
        }
        grants.add("cpus", cpus.filter(|cpus| *cpus > DEFAULT_CPUS));
        for (key, size, default) in
            [("memory", memory, DEFAULT_MEMORY), ("disk", disk, DEFAULT_DISK)]
        {
            grants.add(key, size.filter(|size| *size > default).map(|size| size.to_string()));
        }
        // An environment that cannot be opened starts nothing, so it spends nothing.
        let environment = self.keys.environment().open_in(&self.folder).ok().flatten();
        let required = environment.map(|it| it.size()).unwrap_or_default();
        grants.add("hostRequirements.cpus", required.cpus.filter(|_| cpus.is_none()));
        for (key, size, own) in [
            ("hostRequirements.memory", required.memory_mib, memory),
            ("hostRequirements.storage", required.disk_mib, disk),
        ] {
            grants.add(key, size.filter(|_| own.is_none()).map(|size| size.to_string()));
        }

        // These keys send the guest something other than the checkout itself.
        let is_checkout = matches!(self.source()?, Some(Source::Folder(it)) if it == self.folder);
        let is_built_in = |name: &Name| [BASE, DEV].contains(&name.as_str());
        grants.add("repo", repo.as_ref().filter(|_| !is_checkout));
        grants.add("template", template.as_ref().filter(|name| !is_built_in(name)));
        grants.add("from", from);
        grants.add("uncommitted", uncommitted.filter(|choice| *choice == Uncommitted::Send));
        grants.add("linked_to", self.link.as_deref().map(Path::to_string_lossy));

        // A denial needs no trust, but removing one widens what was trusted.
        if !grants.0.is_empty() {
            grants.add("deny", deny);
        }
        Ok(grants)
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

fn exceeds(duration: &str, limit: Duration) -> bool {
    parse_duration(duration).is_ok_and(|duration| duration > limit)
}

/// A repository's identity, which is the same for every way of writing a repository's address, over
/// HTTPS or SSH.
fn identity(address: &str) -> Option<Repo> {
    RepoAddress::parse(address).map(|address| address.repo().clone())
}

pub fn parse_repo(address: &str) -> Result<Repo, &'static str> {
    identity(address).ok_or("write a repository like github.com/acme/lib")
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink, process::Command};

    use super::*;

    /// Holds the checkout `web`, and beside that the folder `private`.
    struct Laptop(tempfile::TempDir);

    impl Laptop {
        fn new() -> Self {
            let laptop = Self(tempfile::tempdir().unwrap());
            let script = "mkdir private; git init -q web; mkdir web/vendor
                git -C web remote add origin git@github.com:acme/web.git";
            let status = Command::new("sh").args(["-ec", script]).current_dir(&laptop.0).status();
            assert!(status.unwrap().success());
            laptop
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().join(name)
        }

        fn project(&self, text: &str) -> Result<Project> {
            fs::write(self.path("web/paddock.toml"), text).unwrap();
            Project::find(&self.path("web/vendor")).map(Option::unwrap)
        }

        fn grants(&self, text: &str) -> Value {
            json!(self.project(text).unwrap().grants().unwrap())
        }
    }

    #[test]
    fn keys_that_act_only_inside_the_guest_or_that_narrow_need_no_trust() {
        let text = "repo = '.'\nbase = 'b'\nsetup = 's'\ncheck = 'c'\nenv = { A = 'b' }
            template = 'dev'\ncpus = 2\nmemory = '1G'\ntimeout = '8h'\ndeny = ['a.test']\nallow = []";
        assert_eq!(Laptop::new().grants(text), json!({}));
    }

    #[test]
    fn each_key_that_grants_spends_or_sends_needs_trust() {
        let laptop = Laptop::new();
        for line in [
            "team = 'ops'",
            "secrets = ['github']",
            "check_secrets = ['npm']",
            "submodules = ['github.com/acme/lib']",
            "uncommitted = 'send'",
            "presets = ['npm']",
            "allow = ['a.test']",
            "passthrough = ['a.test']",
            "push = ['a.test/b:main']",
            "policy = 'open'",
            "agent = 'claude'",
            "model = 'm'",
            "budget = 5",
            "until = '07:00'",
            "timeout = '9h'",
            "stall = '1h'",
            "check_timeout = '2h'",
            "cpus = 32",
            "memory = '64G'",
            "disk = '1T'",
            "repo = 'github.com/acme/private'",
            "repo = 'vendor'",
            "template = 'ours'",
            "from = 'ready'",
        ] {
            let key = line.split(' ').next().unwrap();
            assert!(laptop.grants(line).get(key).is_some(), "{line}");
        }
    }

    #[test]
    fn what_is_trusted_includes_the_policy_file_and_the_denials_but_not_their_layout() {
        let laptop = Laptop::new();
        let expected =
            json!({"policy": "p.toml", "policy.mode": "observe", "deny": ["secret.a.test"]});
        for policy in ["mode = 'observe'", "\u{feff}# Open\r\nmode=\"observe\"\r\n"] {
            fs::write(laptop.path("web/p.toml"), policy).unwrap();
            assert_eq!(laptop.grants("policy = 'p.toml'\ndeny = ['Secret.a.test']"), expected);
        }
    }

    #[test]
    fn a_dev_container_needs_trust_only_for_its_size_and_gives_way_to_a_flag() {
        let laptop = Laptop::new();
        let json = r#"{"image": "a", "hostRequirements": {"cpus": 16, "memory": "1gb"}}"#;
        fs::write(laptop.path("web/.devcontainer.json"), json).unwrap();
        assert_eq!(laptop.grants("devcontainer = true"), json!({"hostRequirements.cpus": 16}));
        assert_eq!(laptop.grants("devcontainer = '.'\ncpus = 2"), json!({}));
        assert!(laptop.project("devcontainer = '.'\ntemplate = 'dev'").is_err());

        let project = laptop.project("devcontainer = true").unwrap();
        for (template, cpus) in [(None, Some(16)), (DEV.parse().ok(), None)] {
            let mut session = CreateSession { template, ..CreateSession::default() };
            let environment = project.complete(&mut session, Choice::default()).unwrap();
            assert_eq!((environment.is_some(), session.cpus), (cpus.is_some(), cpus));
        }
    }

    #[test]
    fn a_repo_folder_outside_the_checkout_is_refused_by_any_path() {
        let laptop = Laptop::new();
        let private = laptop.path("private");
        symlink(&private, laptop.path("web/link")).unwrap();
        for repo in ["..", "../private", "vendor/../../private", "link", private.to_str().unwrap()]
        {
            let project = laptop.project(&format!("repo = '{repo}'")).unwrap();
            let error = project.grants().err().unwrap().to_string();
            assert!(error.contains("outside the checkout"), "{repo}: {error}");
        }
    }

    #[test]
    fn a_file_outside_the_checkout_needs_trust_and_is_never_quoted() {
        let laptop = Laptop::new();
        symlink(laptop.path("private/other.toml"), laptop.path("web/paddock.toml")).unwrap();
        assert!(laptop.grants("env = { KEY = 'hunter2' }").get("linked_to").is_some());
        fs::write(laptop.path("private/key"), "hunter2").unwrap();
        for text in ["hunter2", "policy = '../private/key'", "policy = '/dev/zero'"] {
            let error = format!("{:#}", laptop.project(text).err().unwrap());
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_file_is_for_its_checkout_its_origin_and_its_repo_alone() {
        let laptop = Laptop::new();
        let project = laptop.project("repo = 'git.a.test:8443/mirror/web'").unwrap();
        for (repo, expected) in [
            ("./web/", true),
            ("GitHub.com/acme/web", true),
            ("https://github.com/acme/web.git", true),
            ("https://git.a.test:8443/mirror/web", true),
            ("./private", false),
            ("./web/vendor", false),
            ("github.com/acme/web2", false),
            ("github.com/acme/web/../private", false),
            ("git.a.test/mirror/web", false),
        ] {
            assert_eq!(project.is_for(&Source::new(repo, laptop.0.path())), expected, "{repo}");
        }
    }
}
