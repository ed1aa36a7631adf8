//! A run's `install`, and its cache.

use paddock_tests::{Testbed, quote};
use serde_json::Value;

use super::{shell, testbed};

/// Lists all that it can see of the repository, anywhere, and leaves something of each kind.
const INSTALL: &str = "mkdir node_modules lib/node_modules; cp package-lock.json node_modules/lock
    sudo find / -xdev '(' -name notes.txt -o -name '*.bundle' -o -name .git ')' >~/source
    find . -type f | sort | xargs >~/seen; echo changed >package.json; touch lib/node_modules/a
    sudo mkdir as-root; sudo sh -c 'cat /proc/sys/kernel/random/uuid >/opt/id'; echo id $(cat /opt/id)";

fn push(bed: &Testbed, change: &str) {
    let push = "git add .; git commit -qm Change; git push -q ../repos/acme/web.git main";
    bed.run(&format!("cd web; {change}; {push}")).ok();
}

/// Returns the report's `install`, and the log.
fn run(bed: &Testbed, name: &str, flags: &str, work: &str) -> (Value, String) {
    let size = "--cpus 1 --memory 512M --install-file lib/schema";
    let install = quote(INSTALL);
    bed.run(&format!("paddock run {name} {size} --install {install} {flags} {}", shell(work))).ok();
    let install = bed.report(name, "succeeded")["install"].take();
    (install, bed.run(&format!("paddock logs {name}")).ok())
}

#[test]
fn an_install_sees_only_manifests_and_serves_later_commits_but_never_an_agents() {
    let bed = testbed();
    push(
        &bed,
        "mkdir lib; echo 1 | tee package.json package-lock.json lib/{package.json,schema,a.js}",
    );
    let url = "--repo github.com/acme/web";
    let work = r#"set -ex; test ! -s ~/source; test -e lib/node_modules/a; test -d as-root
        test "$(cat ~/seen)" = './lib/package.json ./lib/schema ./node_modules/lock ./package-lock.json ./package.json'
        test "$(cat package.json)" = 1; echo 2 >package-lock.json"#;
    let flags = format!("{url} --check 'cmp package-lock.json node_modules/lock'");
    let (install, log) = run(&bed, "first", &flags, work);
    assert!(install["cache_hit"] == false && install["not_cached"].is_null(), "{install}");
    assert!(log.contains("cache miss") && log.contains("install, again"), "{log}");
    assert_eq!(bed.report("first", "succeeded")["diffstat"]["files"], 1);
    let id = log.lines().find_map(|line| line.strip_prefix("id ")).unwrap();

    push(&bed, "echo newer >notes.txt");
    let work = format!("set -e; grep {id} /opt/id; grep newer ~/set-up; grep 1 node_modules/lock");
    let (install, log) =
        run(&bed, "second", &format!("{url} --setup 'cp notes.txt ~/set-up'"), &work);
    assert!(install["cache_hit"] == true && log.contains("cache hit"), "{log}");
    assert!(bed.run("paddock report second").ok().contains("cache hit"));

    bed.run("cd web; git switch -qc mine $(paddock pull first); git commit -qm More --allow-empty")
        .ok();
    let (install, _) = run(&bed, "pulled", "--repo web", "grep 2 node_modules/lock");
    assert_eq!(install["not_cached"], "its files come from an agent's commit");
    assert_eq!(bed.sql("select count(*) from cached_installs where disk_mib < 100"), "1");
}

#[test]
fn an_install_has_the_runs_grants_but_no_model_key_and_its_denials_are_the_runs() {
    let bed = testbed();
    let install = r#"test -z "$ANTHROPIC_API_KEY"; curl -sSf www.origin.test/app/ok; curl -sSf https://cdn.a.test"#;
    bed.write("plain.toml", "secret = 'anthropic'\ncommand = ['true']");
    bed.run("paddock profile set plain plain.toml").ok();
    let flags =
        format!("--agent plain --prompt Go --allow www.origin.test --install {}", quote(install));
    bed.start_run("denied", &flags).fails_with(&["the install ended", "--allow cdn.a.test"]);
    let report = bed.report("denied", "failed");
    assert_eq!(report["denied"][0]["remedy"], "paddock allow denied cdn.a.test");
}

#[test]
#[ignore = "slow"]
fn submodules_and_lfs_files_reach_an_install_and_a_prepared_snapshot_installs_in_place() {
    let bed = testbed();
    bed.add_lfs_file();
    bed.run(
        "git init -qb main lib; cd lib; echo 1 | tee package.json a.js; git add .
         git -c user.name=Tester -c user.email=tester@a.test commit -qm Start
         git clone -q --bare . ../repos/acme/lib.git",
    )
    .ok();
    push(
        &bed,
        "git clone -q ../lib lib
         git config -f .gitmodules submodule.lib.path lib
         git config -f .gitmodules submodule.lib.url https://github.com/acme/lib; git config core.hooksPath /dev/null",
    );
    let install = "test ! -e lib/a.js; grep old art/logo.bin; mkdir lib/node_modules; cp lib/package.json lib/node_modules";
    let flags =
        format!("--submodule github.com/acme/lib --install-file art --install {}", quote(install));
    let work = shell("set -e; cat lib/a.js lib/node_modules/package.json; grep old art/logo.bin");
    bed.start_run("prepared", &format!("{flags} --keep-prepared ready {work}")).ok();
    assert!(bed.report("prepared", "succeeded")["head_commit"].is_null());
    bed.start_run("again", &format!("{flags} --from ready {work}")).ok();
    let report = bed.report("again", "succeeded");
    assert_eq!(report["install"]["not_cached"], "the run starts from a snapshot");

    let check = "--check 'test -e lib/node_modules/package.json'";
    let flags = format!("--submodule github.com/acme/lib --from ready {check}");
    bed.start_run("inherits", &format!("{flags} {}", shell("echo 1 >package.json"))).ok();
    bed.report("inherits", "succeeded");
    assert!(bed.run("paddock logs inherits").ok().contains("install, again"));
}
