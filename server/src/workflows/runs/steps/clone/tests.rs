//! The clone's scripts against real git. `https://forge.test/` is a folder here.

use std::{fs, path::PathBuf, process::Command};

use paddock_protocol::{
    guest::{self, Process},
    policy::RepoAddress,
    run::saved::EMPTY_BASE,
};
use tempfile::TempDir;

use super::scripts::{self, Listed};

const WEB: &str = "https://forge.test/web";
/// `make NAME` enters a new repository at the forge, and `commit TEXT` commits to the present one.
const HELPERS: &str = r#"
    make() { git init -qb trunk ~/forge/$1; cd ~/forge/$1; }
    commit() { echo $1 >a; git add -A; git commit -qm $1; }"#;

struct Machine(TempDir);

impl Machine {
    fn with_forge(script: &str) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        let config = format!(
            "[user]\nname = Tester\nemail = tester@a.test\n[protocol \"file\"]\nallow = always
             [uploadpack]\nallowFilter = true\n[url \"file://{}/\"]\ninsteadOf = https://forge.test/",
            machine.path("forge")
        );
        fs::write(machine.path(".gitconfig"), config).unwrap();
        machine.shell(script);
        machine
    }

    fn path(&self, name: &str) -> String {
        PathBuf::from(self.0.path()).join(name).display().to_string()
    }

    fn run(&self, process: Process) -> Result<String, String> {
        let guest::Command::Argv(words) = process.command else { panic!("{process:?}") };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(&self.0).env("HOME", self.0.path());
        let done = command.env("GIT_ALLOW_PROTOCOL", "file").output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap().trim_end().to_owned();
        if done.status.success() { Ok(text(done.stdout)) } else { Err(text(done.stderr)) }
    }

    #[track_caller]
    fn shell(&self, text: &str) -> String {
        self.run(crate::workflows::shell::script(&format!("set -e{HELPERS}\n{text}"), &[])).unwrap()
    }

    fn clone(&self, source: &str, base: &str) -> Result<String, String> {
        self.run(scripts::clone(&self.path("repo"), source, base, "agent/x", 64))
    }

    fn list_submodules(&self, folder: &str) -> Vec<Listed> {
        Listed::parse_all(&self.run(scripts::list_submodules(&self.path(folder))).unwrap())
            .collect()
    }
}

#[test]
fn a_clone_has_its_default_branch_its_tags_and_its_modes() {
    let machine = Machine::with_forge(
        "make web; touch run; chmod +x run; ln -s run link; commit one; git tag -am One v1
         git checkout -qb next; commit two; git checkout -q trunk",
    );
    let state = "cd repo; test -x run -a -L link; git symbolic-ref --short HEAD
        git rev-parse --abbrev-ref origin/HEAD; git describe --abbrev=0; cat a";
    machine.clone(WEB, "").unwrap();
    assert_eq!(machine.shell(state), "agent/x\norigin/trunk\nv1\none");
    machine.shell("cd repo; git diff --quiet trunk; ! git config remote.origin.promisor");

    machine.shell("cd repo; echo 'touch ~/ran' >.git/hooks/post-checkout; chmod +x .git/hooks/*");
    machine.clone(WEB, "next").unwrap();
    assert_eq!(machine.shell(&format!("test ! -e ran; {state}")), "agent/x\norigin/trunk\nv1\ntwo");
    let refusal = machine.clone(WEB, "nope").unwrap_err();
    assert!(refusal.contains("no branch nope") && refusal.ends_with("next\ntrunk"), "{refusal}");

    machine.shell("rm -rf repo; git -C forge/web bundle create -q ~/sent HEAD --tags");
    machine.clone(&machine.path("sent"), "trunk").unwrap();
    assert_eq!(machine.shell(state), "agent/x\norigin/trunk\nv1\none");
}

#[test]
fn an_empty_repository_starts_from_an_empty_commit_and_a_lone_branch_is_the_default() {
    let machine = Machine::with_forge("make web");
    machine.clone(WEB, "").unwrap();
    let ids = machine.shell("cd repo; git fsck --strict; git rev-parse HEAD origin/HEAD");
    assert_eq!(ids, format!("{EMPTY_BASE}\n{EMPTY_BASE}"));

    machine.shell("cd forge/web; commit one; git symbolic-ref HEAD refs/heads/unborn");
    machine.clone(WEB, "").unwrap();
    assert_eq!(machine.shell("git -C repo rev-parse --abbrev-ref origin/HEAD"), "origin/trunk");
    machine.shell("git -C forge/web branch other trunk");
    assert!(machine.clone(WEB, "").unwrap_err().contains("no default branch"));
    machine.clone(WEB, "other").unwrap();
}

#[test]
fn a_large_history_comes_without_its_old_files_and_with_every_commit() {
    let history = |size: &str| {
        Machine::with_forge(&format!(
            "make web; for n in 1 2 3 4; do head -c {size} /dev/urandom >data; commit c$n; done
             git tag -am Old v1 HEAD~2"
        ))
    };
    let missing = "git -C repo rev-list --objects --all --missing=print | grep -c '^?' || true";
    let offline = "mv forge away; cd repo; git log --oneline | wc -l; git describe --abbrev=0";

    let large_files = history("300K");
    assert!(large_files.clone(WEB, "").unwrap().contains("over 256 KiB"));
    assert_eq!(large_files.shell(missing), "3");
    assert_eq!(large_files.shell(&format!("{offline}; git blame a >/dev/null")), "4\nv1");

    let many_files = history("100K");
    many_files.clone(WEB, "").unwrap();
    assert_eq!(many_files.shell(missing), "6");
    many_files.shell(
        "cd repo; git blame a; cd ~/forge/web; commit c5; commit c6; git -C ~/repo fetch -q",
    );
    assert_eq!(many_files.shell(&format!("{offline}; git show origin/trunk~:a")), "4\nv1\nc5");

    let old_forge = history("100K");
    old_forge.shell("git config --global uploadpack.allowFilter false");
    old_forge.clone(WEB, "").unwrap();
    assert_eq!(old_forge.shell(missing), "0");
}

#[test]
fn the_listed_submodules_are_checked_out_one_level_at_a_time() {
    let machine = Machine::with_forge(
        r#"make deep; commit deep
           make lib; git submodule -q add ../deep; commit lib
           make web; git submodule -q add --name my.lib ../lib 'the lib'; git submodule -q add ../deep unused; commit web
           printf '\357\273\277[Submodule "my.lib"]\r\nPath = the lib\r\nURL = git@forge.test:lib\r\nupdate = rebase\r\n' >.gitmodules
           printf '[submodule "%s"]\npath = %s\nurl = ../deep\nupdate = %s\n' gone a checkout unused unused none >>.gitmodules
           git commit -qam List"#,
    );
    machine.clone(WEB, "").unwrap();
    let check_out = |folder: &str, superproject: &str| {
        let [listed] = &machine.list_submodules(folder)[..] else { panic!("{folder}") };
        let address =
            RepoAddress::of_submodule(&listed.address, RepoAddress::parse(superproject).as_ref());
        machine.run(scripts::submodule(&machine.path(folder), listed, &address.unwrap())).unwrap();
    };
    check_out("repo", WEB);
    assert_eq!(machine.shell("cd 'repo/the lib'; cat a; ls deep"), "lib");
    check_out("repo/the lib", "https://forge.test/lib");
    assert_eq!(machine.list_submodules("repo/the lib/deep"), []);
    assert_eq!(machine.shell("cd repo; git status --porcelain; cat the*/deep/a"), "deep");
    let synced = "cd repo; git submodule -q sync; git -C 'the lib' remote get-url origin";
    assert_eq!(machine.shell(synced), "https://forge.test/lib");

    // As in a prepared snapshot, once the base has moved the submodule.
    machine.shell(
        "cd forge/lib; commit newer; cd ../web; git -C 'the lib' pull -q; git commit -qam Move",
    );
    machine.clone(WEB, "").unwrap();
    check_out("repo", WEB);
    assert_eq!(machine.shell("cat repo/the*/a"), "newer");
}
