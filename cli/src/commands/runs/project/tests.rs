use std::{fs, os::unix::fs::symlink, process::Command};

use paddock_protocol::template::DEV;
use serde_json::{Value, json};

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
    let expected = json!({"policy": "p.toml", "policy.mode": "observe", "deny": ["secret.a.test"]});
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
    for repo in ["..", "../private", "vendor/../../private", "link", private.to_str().unwrap()] {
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
