//! Repositories as they are, at a real Gitea. The clone's scripts have their own tests.

use paddock_tests::{Gitea, Outcome, Testbed, quote};
use serde_json::json;

use super::{AWAIT_GO, shell, warning_codes};

const FORGE: &str = "gitea.origin.test";

fn start(bed: &Testbed, name: &str, repo: &str, flags: &str) -> Outcome {
    bed.run(&format!("paddock run {name} --repo {repo} --cpus 1 --memory 512M {flags}"))
}

fn create_public(gitea: &Gitea, name: &str, script: &str) {
    gitea.create_repo(name, script);
    gitea.api("PATCH", &format!("/repos/acme/{name}"), json!({"private": false}));
}

/// The flags that a refusal gives after these words.
#[track_caller]
fn flags_after(refusal: &Outcome, words: &str) -> String {
    let flags =
        refusal.stderr.split(&format!("{words} `")).nth(1).and_then(|it| it.split('`').next());
    flags.unwrap_or_else(|| panic!("{refusal:#?}")).to_owned()
}

/// The paths of a session's requests that carried a secret.
fn paths_with_token(bed: &Testbed, session: &str) -> Vec<String> {
    let mut events = bed.events(session);
    events.retain(|event| event["kind"] == "http" && event["secrets"][0].is_string());
    events.iter().map(|event| event["path"].as_str().expect("a path").to_owned()).collect()
}

/// `web` has the private `lib`, listed for SSH, which has the public `deep` under its former name.
fn create_superproject(gitea: &Gitea) -> String {
    create_public(gitea, "old", "echo deep >name");
    gitea.create_repo("lib", "echo one >version; git submodule -q add ../old deep");
    let web = gitea.create_repo(
        "web",
        &format!("git submodule -q add ../lib; git config -f .gitmodules submodule.lib.url git@{FORGE}:acme/lib.git"),
    );
    gitea.api("PATCH", "/repos/acme/old", json!({"name": "deep"}));
    web
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn submodules_are_in_the_run_and_its_check_and_the_token_goes_only_to_those_named() {
    let bed = Testbed::standin();
    let gitea = bed.start_gitea();
    let web = create_superproject(&gitea);
    let refusal = start(&bed, "refused", &web, "-- true");
    let flags = flags_after(&refusal, "start it with");
    assert_eq!(flags, format!("--submodule {FORGE}/acme/lib"));

    // The new commit is in no snapshot, so the check must fetch it.
    let work = format!(
        "grep deep lib/deep/name || exit; echo on; {AWAIT_GO}; git submodule update --remote"
    );
    let check = format!(
        "grep two ~/built; grep deep lib/deep/name; test -z \"$GITEA_TOKEN\"; ! git ls-remote https://{FORGE}/acme/lib"
    );
    let flags = format!(
        "{flags} --allow www.origin.test --setup 'cp lib/version ~/built' --check {} {}",
        quote(&check),
        shell(&work)
    );
    start(&bed, "moved", &web, &flags).ok();
    bed.run("cd lib; echo two >version; git commit -qam Two; git push -q; touch ../www/go").ok();
    let report = bed.report("moved", "succeeded");
    assert_eq!(report["baseline"]["passed"], false);
    assert!(warning_codes(&report).is_empty() && report["diffstat"]["files"] == 1, "{report:#}");
    let paths = paths_with_token(&bed, "moved");
    let is_named = |path: &String| path.starts_with("/acme/web") || path.starts_with("/acme/lib");
    assert!(!paths.is_empty() && paths.iter().all(is_named), "{paths:?}");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn submodules_come_with_a_folder_and_a_prepared_snapshot_and_stay_under_the_ceiling() {
    let bed = Testbed::standin();
    let gitea = bed.start_gitea();
    let web = create_superproject(&gitea);
    bed.write("web/paddock.toml", format!("repo = '.'\nsubmodules = ['{FORGE}/acme/l*']"));
    let run = |flags: &str| bed.run(&format!("cd web; paddock run --cpus 1 --memory 512M {flags}"));
    run("first -- true").fails_with(&["submodules", "paddock trust"]);
    bed.run("cd web; git tag -am One v1; paddock trust").ok();
    let check = "--check 'git describe; git rev-parse origin/HEAD; grep deep lib/deep/name'";
    run(&format!("first --keep-prepared ready {check} -- true")).ok();
    bed.report("first", "succeeded");

    bed.run(
        "cd lib; echo two >version; git commit -qam Two; git push -q
         cd ../web; git -C lib pull -q --no-recurse-submodules; git commit -qam Move",
    )
    .ok();
    let work = shell("grep two lib/version && git mv lib moved && git -C moved checkout -q HEAD~");
    run(&format!("second --from ready --check 'grep one moved/version' {work}")).ok();
    bed.report("second", "succeeded");

    let work = shell("cd lib; echo mine >version; git commit -qam Mine");
    run(&format!("inside --check 'grep mine lib/version' {work}")).ok();
    assert_eq!(bed.report("inside", "needs_review")["check"]["passed"], false);

    bed.write("top.toml", format!("[[git]]\nrepo = '{FORGE}/acme/web'"));
    bed.run("paddock policy set top && paddock policy ceiling top; : >web.log").ok();
    let refusal = start(&bed, "capped", &web, &format!("--submodule {FORGE}/acme/lib -- true"));
    let flags = flags_after(&refusal, "start the run with");
    refusal.fails_with(&["ceiling"]);
    assert!(!bed.read("web.log").contains("/acme/lib"));
    start(&bed, "without", &web, &format!("{flags} --check 'rmdir lib' -- true")).ok();
    bed.report("without", "succeeded");
}

#[test]
fn each_hint_about_a_runs_forge_works_and_no_other_read_there_has_the_token() {
    let bed = Testbed::standin();
    let gitea = bed.start_gitea();
    bed.start_origins();
    create_public(&gitea, "tool", "echo tool >name");
    gitea.create_repo("hidden", "echo hidden >name");
    let old = gitea.create_repo("old", "echo web >name");
    gitea.api("PATCH", "/repos/acme/old", json!({"name": "web"}));
    let repo = flags_after(&start(&bed, "moved", &old, "-- true"), "Start the run with");
    let web = repo.strip_prefix("--repo ").unwrap();

    let setup = quote(&format!(
        "cd; curl -sSf https://{FORGE}/acme/tool/archive/main.tar.gz | tar xz; git clone -q https://{FORGE}/acme/tool copy"
    ));
    let refusal = start(&bed, "refused", web, &format!("--setup {setup} -- true"));
    let flags = flags_after(&refusal, "start the run with");
    assert!(flags == format!("--allow {FORGE}") && !refusal.stderr.contains("paddock allow"));
    start(
        &bed,
        "reader",
        web,
        &format!("{flags} --allow api.origin.test --setup {setup} -- sleep 999"),
    )
    .ok();

    let call = |rest: &str| {
        let header = r#"-H "Authorization: token $GITEA_TOKEN""#;
        bed.ssh("reader", &format!("curl -so /dev/null -w %{{http_code}} {header} https://{rest}"))
            .ok()
    };
    let api = format!("{FORGE}/api/v1");
    assert_eq!(call(&format!("{api}/repos/acme/tool")), "200");
    assert_eq!(call(&format!("{api}/repos/acme/hidden")), "404");
    assert_eq!(call(&format!("{api}/user/repos --json {{}}")), "403");
    assert_eq!(call("api.origin.test/app/"), "200");
    assert_eq!(bed.last_request()["headers"]["authorization"], json!(null));
    bed.event("reader", json!({"kind": "http", "destination": "api.origin.test"}));
    let paths = paths_with_token(&bed, "reader");
    assert!(paths.iter().all(|path| path.starts_with("/acme/web")), "{paths:?}");

    let list = format!("git ls-remote https://{FORGE}/acme/hidden");
    let refusal = bed.ssh("reader", &list);
    let hint = refusal.stderr.split("can run: ").nth(1).and_then(|rest| rest.lines().next());
    bed.run(hint.unwrap_or_else(|| panic!("{refusal:#?}"))).ok();
    bed.ssh("reader", &list).ok();
    bed.run(&format!("paddock allow reader {FORGE} --undo")).ok();
    assert_eq!(call(&format!("{api}/repos/acme/tool")), "403");
    bed.run(&format!("paddock allow reader {FORGE}")).ok();
    assert_eq!(call(&format!("{api}/repos/acme/tool")), "200");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_run_on_an_empty_repository_keeps_modes_and_links_through_to_its_pull_request() {
    let bed = Testbed::standin();
    let gitea = bed.start_gitea();
    let web = gitea.create_empty_repo("web", "trunk");
    let work =
        shell("git rev-parse origin/HEAD && echo true >tool && chmod +x tool && ln -s tool link");
    start(&bed, "first", &web, &format!("--check 'test -L link; ./link' {work}")).ok();
    assert_eq!(bed.report("first", "succeeded")["diffstat"]["files"], 2);
    let modes = "cd web; paddock diff first | git apply --check; paddock pull first >/dev/null
        git ls-tree --format='%(objectmode)' agent/first";
    assert_eq!(bed.run(modes).ok(), "120000\n100755");

    bed.run("paddock pr first").ok();
    let pull = gitea.api("GET", "/repos/acme/web/pulls/1", json!(null));
    assert_eq!((&pull["base"]["ref"], &pull["changed_files"]), (&json!("trunk"), &json!(2)));

    bed.run("git init -q new; cd new; echo x >draft").ok();
    start(&bed, "local", "new", "--uncommitted send -- test -e draft").ok();
    bed.report("local", "succeeded");
}

#[test]
fn the_diff_is_from_the_merge_base_that_the_forge_confirms() {
    let bed = Testbed::standin();
    let gitea = bed.start_gitea();
    let web = gitea.create_repo("web", "mkdir tests; echo true | tee tests/a.sh >tests/b.sh");
    let own = "echo mine >mine; git add mine; git commit -qm Mine";
    let hide = "git rm -q tests/b.sh; git commit -qm Hidden";
    let flags = "--allow www.origin.test --check 'sh tests/a.sh'";
    for (name, more, work) in [
        ("merged", "", format!("{own}; git pull -q --no-rebase origin main")),
        (
            "faked",
            "",
            format!(
                "git pull -q origin main; {hide}; git update-ref refs/remotes/origin/main HEAD; {own}"
            ),
        ),
        (
            "pushed",
            &format!("--push {FORGE}/acme/web:main"),
            format!(
                "read -r _ <~/turn; git pull -q origin main; {hide}; git push -q origin HEAD:main; {own}"
            ),
        ),
    ] {
        let work = shell(&format!("set -e; mkfifo ~/turn; {AWAIT_GO}; {work}"));
        start(&bed, name, &web, &format!("{flags} {more} {work}")).ok();
    }
    bed.run("cd web; echo : >tests/a.sh; touch theirs; git add .; git commit -qm Theirs; git push -q; touch ../www/go").ok();
    let changed = |name: &str| {
        let report = bed.report(name, "succeeded");
        let diff =
            bed.run(&format!("paddock diff {name} | git apply --numstat | cut -f 3 | xargs")).ok();
        assert_eq!(report["diffstat"]["files"], diff.split(' ').count());
        (diff, warning_codes(&report).join(" "))
    };
    assert_eq!(changed("merged"), ("mine".to_owned(), String::new()));
    let (diff, warnings) = changed("faked");
    assert!(diff == "mine tests/b.sh" && warnings.contains("tests_removed"), "{diff}: {warnings}");
    bed.ssh("pushed", "echo >~/turn").ok();
    assert_eq!(changed("pushed").0, "mine tests/a.sh tests/b.sh theirs");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_partial_clone_is_saved_checked_and_proposed_like_any_other() {
    let bed = Testbed::standin();
    let gitea = bed.start_gitea();
    let web = gitea.create_repo(
        "web",
        "git config core.compression 0; head -c 40M /dev/urandom >large; echo one >notes",
    );
    bed.run("cd web; git tag -am One v1; git rm -q large; echo two >>notes; git commit -qam Two; git push -q --follow-tags").ok();
    let work = shell("test $(du -sm .git | cut -f 1) -lt 5 && git show v1:large | wc -c >>notes");
    start(
        &bed,
        "thin",
        &web,
        &format!("--check 'git describe; git log --oneline; git blame notes' {work}"),
    )
    .ok();
    bed.report("thin", "succeeded");
    assert!(bed.run("paddock logs thin").ok().contains("The history is large"));
    let notes = bed.run("cd web; paddock pull thin >/dev/null; git show agent/thin:notes").ok();
    assert_eq!(notes, "one\ntwo\n41943040");
    bed.run("paddock pr thin").ok();
}
