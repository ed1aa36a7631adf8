//! `paddock work` and `paddock sync`. The rules for files are tested in `sync/src/tests/`.

use paddock_tests::{Testbed, eventually, work::SMALL};

const CHECKOUT: &str = "git init -qb main; echo .env >.gitignore; echo 1 >a; git add .
    git commit -qm first; git tag -a v1 -m v1; echo SECRET >.env";

/// Makes a folder with `script`, and a session of the same name for it.
fn detached(bed: &Testbed, name: &str, script: &str) {
    let output = bed.in_folder(name, &format!("{script}; paddock work --detach {SMALL}")).ok();
    assert_eq!(output, name);
}

#[test]
fn the_same_command_returns_after_a_closed_laptop_an_exit_and_a_stop() {
    let bed = Testbed::shared();
    // The stand-in's pause keeps no memory, so the Firecracker tier has that case.
    bed.a_day_of_work(":");
    bed.on_terminal("third", "day", "paddock work");
    bed.wait_for_text("third.log", "was .git");
    bed.press("third", r"exit 7\r", "ended with 7");
    bed.run("paddock stop day").ok();
    bed.in_folder("day/sub", "touch b").ok();
    bed.on_terminal("fourth", "day/sub", "paddock work");
    bed.wait_for_text("fourth.log", "agent@day");
    bed.press("fourth", r"echo is $(cat a) sub/*; exit\r", "ended with 0");
    assert!(bed.read("fourth.log").contains("is 2 sub/b"));
    assert_eq!(bed.run("paddock ls --json").json().as_array().map(Vec::len), Some(1));
}

#[test]
fn history_goes_in_without_settings_and_commits_come_back_only_when_fetched() {
    let bed = Testbed::shared();
    let private =
        "git remote add origin https://me:SECRET@git.test/a; echo SECRET >.git/hooks/pre-push";
    detached(&bed, "history", &format!("{CHECKOUT}; {private}"));
    let state = "git log --format=%s | xargs; git status -sb; git describe --abbrev=0";
    assert_eq!(
        bed.in_repo("history", &format!("{state}; ! grep -r SECRET .")).ok(),
        "first\n## main\nv1"
    );

    bed.in_folder(
        "history",
        "git switch -qc next; echo 2 >a; git commit -qam second; paddock sync history",
    )
    .ok();
    assert_eq!(bed.in_repo("history", state).ok(), "second first\n## next\nv1");

    bed.in_repo("history", "echo 3 >a; git -c user.name=a -c user.email=a commit -qam theirs").ok();
    let git_files = || bed.in_folder("history", "find .git -type f -exec cksum {} + | sort").ok();
    let before = git_files();
    let said = bed.in_folder("history", "paddock sync history 2>&1").ok();
    assert_eq!((bed.read("history/a"), git_files()), ("3\n".to_owned(), before));
    let fetch = said.lines().find(|line| line.contains(" fetch ")).unwrap();
    bed.in_folder("history", "git commit -qam ours; paddock sync history").ok();
    assert_eq!(
        bed.in_repo("history", "git log -1 --format=%s; git log -1 --format=%s laptop").ok(),
        "theirs\nours"
    );
    bed.run("paddock rm history").ok();
    let fetched =
        bed.in_folder("history", &format!("{fetch}; git log -1 --format=%s paddock/history/next"));
    assert_eq!(fetched.ok(), "theirs");
}

#[test]
#[ignore = "it makes many sessions"]
fn every_kind_of_folder_arrives_as_it_is() {
    let bed = Testbed::shared();
    let more = "mkdir sub; echo 2 >sub/b; echo SECRET >sub/.env; git add .; git commit -qm second";
    bed.in_folder("source", &format!("{CHECKOUT}; {more}; git config uploadpack.allowFilter true"))
        .ok();
    let clone = |options: &str| format!("git clone -q {options} file://$TESTBED/source .");
    let submodule =
        "git init -qb main; git -c protocol.file.allow=always submodule -q add ../source lib
        git commit -qm outer";
    let lfs = "git init -qb main; git lfs install --local >&2; git lfs track '*.bin' >&2; echo real >a.bin
        git add .; git commit -qm large";
    let listing = "echo $(find * -type f | sort); [ ! -e .git ] || echo $(git status -sb; git log --all --format=%s)";
    for (folder, script, expected) in [
        ("plain", "touch a".to_owned(), "a"),
        ("unborn", "git init -qb trunk; touch a".to_owned(), "a\n## No commits yet on trunk ?? a"),
        (
            "linked",
            "git -C ../source worktree add -q $PWD -b side".to_owned(),
            "a sub/b\n## side second first",
        ),
        ("source/sub", ":".to_owned(), "b"),
        ("shallow", clone("--depth 1"), "a sub/b\n## main second"),
        ("partial", clone("--filter=blob:none"), "a sub/b\n## main second"),
        ("headless", clone("--branch v1"), "a\n## HEAD (no branch) first"),
        ("outer", submodule.to_owned(), "lib/.gitignore lib/a lib/sub/b\n## main outer"),
        ("large", lfs.to_owned(), "a.bin\n## main large"),
    ] {
        let made = bed.in_folder(folder, &format!("{script}; paddock work --detach {SMALL}"));
        assert!(!made.stderr.contains("paddock:"), "{made:?}");
        let name = made.ok();
        assert_eq!(bed.in_repo(&name, listing).ok(), expected, "{folder}");
        bed.in_repo(&name, "! grep -r -e SECRET -e 'oid sha256' --exclude-dir .git .").ok();
        bed.run(&format!("paddock rm {name}")).ok();
    }
}

#[test]
fn the_trusted_file_applies_and_a_failed_set_up_is_tried_again() {
    let bed = Testbed::shared();
    let file = "allow = ['a.test']\nenv.WHO = 'file'\ninstall = 'echo $WHO >>installed'\nsetup = 'false; touch set'";
    bed.in_folder("project", &format!("cat >paddock.toml <<'END'\n{file}\nEND")).ok();
    let work =
        || bed.in_folder("project", &format!("paddock work --name api --detach --json {SMALL}"));
    work().fails_with(&["paddock trust"]);
    bed.in_folder("project", "paddock trust").ok();
    work().fails_with(&["`setup` failed", "status 1"]);
    bed.in_folder("project", "sed -i 's/false; //' paddock.toml").ok();
    assert!(work().json()["policy"].to_string().contains("a.test"));
    assert_eq!(bed.in_repo("api", "cat set installed").ok(), "file");
    bed.in_folder("project", "paddock work claude --name api").fails_with(&["made without claude"]);
    bed.in_folder("project", "paddock work claude").fails_with(&["paddock secret set anthropic"]);
    bed.run("paddock work").fails_with(&["Run this in a project's folder"]);
}

#[test]
fn held_changes_wait_for_the_printed_command_or_for_an_answer() {
    let bed = Testbed::shared();
    detached(&bed, "held", CHECKOUT);
    bed.in_repo("held", "echo 'run one' >.envrc").ok();
    let said = bed.in_folder("held", "paddock sync held --review 2>&1; test ! -e .envrc").ok();
    assert!(said.contains("+run one"), "{said}");
    let accept = said.split('`').find(|part| part.contains("--accept")).unwrap();
    bed.in_folder("held", accept).ok();
    assert_eq!(bed.read("held/.envrc"), "run one\n");

    bed.in_repo("held", "echo 'run two' >.envrc; : >.gitignore").ok();
    bed.in_folder("held", accept).fails_with(&["nothing is held as"]);
    bed.on_terminal("asked", "held", "paddock sync held");
    bed.wait_for_text("asked.log", "[y/N]");
    bed.press("asked", r"y\rn\r", "ended with 0");
    assert_eq!(bed.in_folder("held", "cat .envrc .gitignore").ok(), "run two\n.env");
    bed.in_repo("held", "! grep -r SECRET .").ok();

    bed.in_folder("other", "touch b; paddock sync held").fails_with(&["another folder", "--link"]);
    assert_eq!(bed.in_folder("other", "paddock sync held --link >&2; echo *").ok(), "a b");
    bed.create_session("bare", "");
    bed.in_folder("other", "paddock sync bare").ok();
    assert_eq!(bed.in_repo("bare", "echo *").ok(), "a b");
}

#[test]
fn a_watch_outlasts_the_server_a_restore_and_a_stop_with_few_events() {
    let bed = Testbed::standin();
    detached(&bed, "watched", "echo 0 >a");
    bed.run("paddock snapshot create watched early").ok();
    bed.background("watch", "env -C watched paddock sync watched --watch");
    let carries = |text: &str| {
        bed.write("watched/up", text);
        eventually(|| bed.in_repo("watched", "cat up").stdout, |seen| seen == text);
        bed.in_repo("watched", &format!("echo {text} >down")).ok();
        bed.wait_for_text("watched/down", text);
    };
    carries("one");
    let connections = bed.count_actions("watched", "file.sync");
    carries("two");
    assert_eq!(bed.count_actions("watched", "file.sync"), connections);

    bed.signal("server", "KILL");
    bed.up();
    bed.wait_for_host();
    carries("three");
    bed.run("paddock restore watched early").ok();
    bed.wait_for_text("watch.log", "gone back to an earlier state");
    assert_eq!(bed.in_repo("watched", "cat down").ok(), "three");
    bed.run("paddock stop watched; paddock start watched").ok();
    carries("four");
    bed.run("paddock rm watched").ok();
    bed.wait_for_text("watch.log", "watched was deleted");
}
