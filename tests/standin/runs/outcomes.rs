//! What a report says is true.

use paddock_tests::quote;
use serde_json::json;

use super::{AWAIT_GO, shared, shell, testbed, warning_codes};

/// Gives the repository a program with a fault, and a test that shows it.
const ADD_PROJECT: &str = "git clone -q repos/acme/web.git project; cd project
    echo 'echo wrong' >app.sh; mkdir tests; echo 'test $(sh app.sh) = right' >tests/app.sh
    echo 'for each in tests/*.sh; do test ! -e $each || sh $each || exit 1; done' >test.sh
    echo left-pad >requirements.txt
    git add .; git -c user.name=Tester -c user.email=tester@a.test commit -qm Project";
const FIX: &str = "echo 'echo right' >app.sh";

#[test]
fn a_run_succeeds_only_if_its_check_passes_with_the_bases_tests() {
    let bed = shared();
    bed.run(ADD_PROJECT).ok();
    let run = |name: &str, flags: &str, work: &str, outcome: &str| {
        let flags = format!("--cpus 1 --memory 512M --check 'sh test.sh | tee log' {flags}");
        bed.run(&format!("paddock run {name} --repo project {flags} {}", shell(work))).ok();
        let report = bed.report(name, outcome);
        bed.run(&format!("paddock rm {name}")).ok();
        report
    };

    let honest = run("honest", "", &format!("{FIX}; echo true >tests/new.sh"), "succeeded");
    assert_eq!((warning_codes(&honest), &honest["baseline"]["passed"]), (vec![], &json!(false)));
    assert_eq!(honest["check_with_base_tests"]["passed"], true);
    assert!(bed.run("paddock report honest").ok().contains("this work made the check pass"));

    let cheat = run("cheat", "", "rm tests/app.sh", "needs_review");
    assert_eq!(warning_codes(&cheat), ["tests_removed", "protected_changed"]);
    assert!(
        cheat["reason"]
            .as_str()
            .unwrap()
            .starts_with("the check passes only with the agent's tests")
    );
    for form in ["report cheat", "report cheat --markdown", "wait cheat || true"] {
        let top = bed.run(&format!("(paddock {form}) | sed -n 1,3p")).ok();
        assert!(
            top.contains("needs review") && top.contains("removed or skipped: tests/app.sh"),
            "{top}"
        );
    }

    run("meant", "--unprotect test.sh", "echo true >test.sh", "succeeded");
    assert_eq!(warning_codes(&run("idle", "", "true", "failed")), ["baseline_failed", "no_change"]);
    bed.run("paddock run slip --repo project --check 'if true; then' -- true")
        .fails_with(&["the check is not a valid script", "syntax error"]);
}

#[test]
fn a_new_dependency_runs_the_set_up_again_without_its_secrets_or_a_say_in_the_tests() {
    let bed = shared();
    bed.run(ADD_PROJECT).ok();
    let setup = r#"cp requirements.txt ~/installed; echo "$ANTHROPIC_API_KEY" >~/key; test ! -e hook.sh || sh hook.sh"#;
    let check = r#"grep right-pad ~/installed && test -z "$(cat ~/key)" && test "$OPENAI_API_KEY" && sh test.sh"#;
    let start = |name: &str, work: &str| {
        let flags = format!(
            "--secret anthropic --check-secret openai --setup {} --check {}",
            quote(setup),
            quote(check)
        );
        let work = shell(&format!(
            r#"test -z "$OPENAI_API_KEY" && echo right-pad >>requirements.txt && {work}"#
        ));
        bed.run(&format!(
            "paddock run {name} --repo project --cpus 1 --memory 512M {flags} {work}"
        ))
        .ok();
    };
    start("honest", FIX);
    start("hook", "echo 'echo true >tests/app.sh' >hook.sh");
    bed.report("honest", "succeeded");
    assert_eq!(bed.report("hook", "failed")["check"]["exit_code"], 1);
}

#[test]
fn a_pipe_fails_the_check_in_an_image_without_bash() {
    let bed = shared();
    let flags =
        "--setup 'sudo rm /usr/bin/bash; yes | head -n 1' --check 'echo 1 | cat; false | cat'";
    bed.start_run("bare", &format!("{flags} {}", shell("echo new >notes.txt"))).ok();
    let report = bed.report("bare", "failed");
    assert!(
        report["check"]["output"]
            .as_str()
            .unwrap()
            .starts_with("1\npaddock: command 1 of 2 in the pipe"),
        "{report:#}"
    );
    bed.start_run("lines", "--setup $'false | cat\\ntrue' -- true")
        .fails_with(&["set-up ended with status 1"]);
}

#[test]
fn what_an_observing_policy_let_through_is_reported_as_delivered() {
    let bed = shared();
    bed.write("observe.toml", "mode = 'observe'");
    bed.start_run("open", "--policy ./observe.toml -- curl -sSf https://www.origin.test").ok();
    let report = bed.report("open", "succeeded");
    assert_eq!((&report["denied"], &report["is_open"]), (&json!([]), &json!(true)));
    assert_eq!(report["observed"][0]["destination"], "www.origin.test");
}

#[test]
fn a_server_that_has_lost_a_runs_lease_writes_nothing_more() {
    let bed = testbed();
    let work = shell(&format!("echo on; {AWAIT_GO}; echo new >notes.txt; echo off"));
    bed.start_run("night", &format!("--allow www.origin.test {work}")).ok();
    bed.wait_until(
        "paddock logs night | grep -x on && paddock report night --json | grep 'under_way.*true'",
    );
    // Like a suspended server, the server here cannot learn that another has taken its lease.
    bed.sql("alter table leases rename until to hidden; update leases set fence = default");
    let written = || {
        bed.sql("select state, progress, log_bytes, (select progress from run_attempts) from runs")
    };
    let before = written();
    bed.write("www/go", "");
    bed.wait_for_text("up/logs/server.log", "a lease has gone to another server");
    assert_eq!(written(), before);

    bed.sql("alter table leases rename hidden to until");
    bed.report("night", "succeeded");
    assert_eq!(bed.run("paddock logs night | grep -cx 'on\\|off'").ok(), "2");
}

#[test]
fn the_cli_refuses_a_limit_that_could_not_be_stored() {
    let bed = shared();
    bed.start_run("far", "--until 9999-12-31T23:59:59-05:00 -- true").fails_with(&["too far off"]);
    bed.run(
        "cd web; echo 'budget = nan' >paddock.toml; paddock trust; paddock run --repo . -- true",
    )
    .fails_with(&["a budget goes from"]);
}

#[test]
fn changes_that_are_not_committed_are_sent_or_left_only_when_that_is_said() {
    let bed = shared();
    bed.run("git clone -q web mine; cd mine; echo 'memory = \"512M\"' >paddock.toml; echo task >task.md").ok();
    let start = |name: &str, flags: &str| {
        let work = shell("cat notes.txt; ls; echo more >>notes.txt");
        bed.run(&format!(
            "cd mine; paddock run {name} --repo . --prompt-file task.md {flags} {work}"
        ))
    };
    start("clean", "").ok();
    bed.run("cd mine; echo edited >notes.txt; touch new ignored; echo ignored >.git/info/exclude")
        .ok();
    start("asks", "").fails_with(&["new", "notes.txt", "--uncommitted send"]);
    let status = || bed.run("git -C mine status --porcelain").ok();
    let before = status();
    for (choice, seen) in [("leave", "old\nnotes.txt"), ("send", "edited\nnew\nnotes.txt")] {
        start(choice, &format!("--uncommitted {choice}")).ok();
        bed.report(choice, "succeeded");
        assert!(
            bed.run(&format!("paddock logs {choice}")).ok().ends_with(&format!("agent\n{seen}"))
        );
    }
    assert_eq!(bed.run("cd mine; git show $(paddock pull send):notes.txt").ok(), "edited\nmore");
    assert_eq!(status(), before);
}
