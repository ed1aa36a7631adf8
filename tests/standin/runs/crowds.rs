//! Several runs on one host, and what their checks do.

use paddock_tests::{eventually, quote};
use serde_json::{Value, json};

use super::{AWAIT_GO, shared, shell, testbed};

const SMALL: &str = "--repo github.com/acme/web --cpus 1 --memory 256M";

#[test]
fn a_checks_traffic_is_in_the_runs_report_and_trail_and_an_ended_run_gives_back_its_disk() {
    let bed = shared();
    let disk_used = || bed.run("paddock host ls --json").json()[0]["used"]["disk_mib"].as_u64();
    let check = "curl -sf https://www.origin.test; ! curl -sf https://no.origin.test";
    let work = shell("head -c 30M /dev/urandom >~/large; echo new >notes.txt");
    bed.start_run("fix", &format!("--allow www.origin.test --check {} {work}", quote(check))).ok();
    let report = bed.report("fix", "succeeded");
    let entry = |list: &str, destination: &str| {
        let entries = report[list].as_array().expect("a list");
        entries.iter().find(|it| it["destination"] == destination).map(|it| it["is_check"].clone())
    };
    assert_eq!(entry("destinations", "github.com"), Some(Value::Null));
    assert_eq!(entry("destinations", "www.origin.test"), Some(json!(true)));
    assert_eq!(entry("denied", "no.origin.test"), Some(json!(true)));
    for command in ["report fix", "audit fix --kind connect", "denials fix"] {
        let shown = bed.run(&format!("paddock {command} | grep no.origin.test")).ok();
        assert!(shown.contains("by the check"), "{shown}");
    }
    let exported = bed
        .run("paddock audit fix --export trail >&2; grep -E 'run.(check|command|end)' trail")
        .ok();
    for words in ["DENIED no.origin.test:443", "echo new", "succeeded"] {
        assert!(exported.contains(words), "{words}: {exported}");
    }

    // The stated disk is 1G, of which the template fills a third.
    eventually(disk_used, |used| used.is_some_and(|used| (30..100).contains(&used)));
    bed.run("paddock continue fix").ok();
    bed.report("fix", "succeeded");
}

#[test]
fn rm_takes_a_run_out_of_the_queue_also_if_a_deleted_session_had_its_name() {
    let bed = shared();
    bed.create_session("reused", "");
    bed.run("paddock rm reused").ok();
    for name in ["waiting", "reused"] {
        bed.start_run(name, "--detach --on rack=none -- true").ok();
        assert_eq!(bed.run(&format!("paddock rm {name}")).ok().trim(), name);
        assert_eq!(bed.report(name, "cancelled")["session"], Value::Null);
    }
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn ten_runs_on_one_repository_all_finish_and_none_waits_for_a_slow_set_up_or_check() {
    let bed = testbed();
    let wait = quote(AWAIT_GO);
    let start = |name: &str, flags: &str| {
        let work = shell(&format!("echo {name} >notes.txt"));
        format!("paddock run {name} --detach {SMALL} --allow www.origin.test {flags} {work}")
    };
    let names = Vec::from_iter((0..8).map(|number| format!("quick-{number}")));
    let mut commands = vec![
        start("set-up", &format!("--setup {wait}")),
        start("check", &format!("--check {wait}")),
    ];
    commands.extend(names.iter().map(|name| start(name, "--check 'true'")));
    bed.run(&format!("{} & wait", commands.join(" & "))).ok();
    for name in &names {
        bed.report(name, "succeeded");
        assert!(bed.run(&format!("paddock diff {name}")).ok().contains(&format!("+{name}")));
    }
    let state = |name| bed.run(&format!("paddock report {name} --json")).json()["state"].take();
    assert_eq!([state("set-up"), state("check")], ["setting_up", "checking"]);
    bed.write("www/go", "");
    bed.report("set-up", "succeeded");
    bed.report("check", "succeeded");
}
