//! A run's limits fail closed: through forks, wakes, a stuck egress process and damaged files.

use chrono::{TimeDelta, Utc};
use paddock_tests::{Fleet, Outcome, Testbed, eventually, quote};
use serde_json::json;

/// This budget lets four of [`CALL`] through. Each call costs $0.11, and what is then left cannot cover a
/// fifth call's input.
const BUDGET: &str = "--budget 0.45 --secret anthropic";
const PRICES: &str = "destinations = ['api.anthropic.com']
    models.m = { input = 10, output = 1000, max_input = 100000, max_output = 100 }";
const CALL: &str = r#"curl -sS --fail-with-body https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model": "m", "stream": true}'"#;
const FETCH: &str = "curl -sSf -m 20 http://www.origin.test";
const SEALED: &str = "no egress and no secrets";

fn prepare(bed: &Testbed) {
    bed.start_providers();
    bed.write("prices.toml", PRICES);
    bed.run("paddock prices set prices.toml").ok();
}

fn testbed() -> Testbed {
    let bed = Testbed::standin();
    prepare(&bed);
    bed
}

/// Returns the id of the run's session.
fn start_run(bed: &Testbed, name: &str, flags: &str, script: &str) -> String {
    let run = bed.start_run(name, &format!("--json {flags} -- sh -c {}", quote(script))).json();
    run["session"].as_str().unwrap_or_default().to_owned()
}

fn call(bed: &Testbed, session: &str) -> Outcome {
    bed.ssh(session, CALL)
}

/// Runs a command in a guest's network without asking the server or the supervisor.
fn in_network_of(bed: &Testbed, id: &str, command: &str) -> Outcome {
    let outer = bed.pid_on_host(&format!("store/sessions/{id}/run/process.json"));
    bed.run(&format!("nsenter -t $(pgrep -P {outer}) -n {command}"))
}

fn wait_until_held(bed: &Testbed, session: &str, reason: &str) {
    eventually(
        || bed.run(&format!("paddock show {session} --json")).json(),
        |it| it["state"] == "paused" && it["detail"].as_str().is_some_and(|it| it.contains(reason)),
    );
}

#[test]
fn forks_of_any_depth_spend_the_runs_budget_and_are_cut_off_with_the_run() {
    let bed = testbed();
    start_run(&bed, "night", BUDGET, "sleep 999");
    bed.run("paddock fork night child; paddock fork child grandchild").ok();
    for session in ["night", "child", "grandchild", "grandchild"] {
        call(&bed, session).ok();
    }
    bed.event("grandchild", json!({"kind": "model"}));
    call(&bed, "child").fails_with(&["budget"]);
    assert_eq!(bed.report("night", "over_budget")["cost_usd"], 0.44);
    bed.wait_for_state("grandchild", "paused");
    call(&bed, "grandchild").fails_with(&[SEALED]);

    bed.run("paddock fork night late; paddock snapshot create night end").ok();
    call(&bed, "late").fails_with(&[SEALED]);
    bed.run("paddock create afresh --from night:end --secret anthropic").ok();
    call(&bed, "afresh").ok();

    bed.run("paddock rm night child grandchild; paddock stop late; paddock resume late").ok();
    call(&bed, "late").fails_with(&["budget"]);
    bed.run("paddock rm late afresh").ok();
    assert_eq!(bed.on_host("ls sessions").ok(), "");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_budget_follows_its_forks_from_host_to_host_and_is_spent_on_one_at_a_time() {
    let fleet = Fleet::start("archive_after_seconds = 1");
    prepare(&fleet);
    let wait_until_archived = || fleet.wait_until("[ $(paddock ls | grep -c archived) = 2 ]");
    start_run(&fleet, "night", BUDGET, CALL);
    fleet.report("night", "succeeded");
    fleet.wait_until("paddock ls | grep archived");
    fleet.run("paddock fork night child; paddock pause child").ok();
    wait_until_archived();

    fleet.run("paddock resume night; paddock resume child").ok();
    let first = fleet.host_of("night");
    assert_eq!(fleet.host_of("child"), first);
    for session in ["night", "child"] {
        call(&fleet, session).ok();
    }
    fleet.run("paddock pause night; paddock pause child").ok();
    wait_until_archived();
    fleet.run(&format!("paddock host drain {first}; paddock resume child")).ok();
    assert_ne!(fleet.host_of("child"), first);
    call(&fleet, "child").ok();
    call(&fleet, "child").fails_with(&["budget"]);
}

#[test]
fn an_ended_run_wakes_sealed_by_every_way_in_until_it_is_resumed() {
    let bed = testbed();
    let flags = "--secret anthropic --allow www.origin.test --idle 2s";
    start_run(&bed, "night", flags, "true");
    bed.report("night", "succeeded");

    bed.ssh("night", FETCH).fails_with(&[SEALED, "paddock resume night", "403"]);
    bed.run("paddock exec night -b -- sleep 999").ok();
    bed.wait_for_state("night", "paused");
    bed.run(&format!("paddock exec night -- {FETCH}")).fails_with(&[SEALED, "403"]);
    assert!(bed.run("paddock cp night:repo/notes.txt . 2>&1").ok().contains(SEALED));
    bed.run("paddock stop night; paddock start night; paddock restore night before-agent").ok();
    call(&bed, "night").fails_with(&[SEALED, "403"]);
    assert_eq!(bed.read("calls.log"), "");

    bed.run("paddock resume night").ok();
    assert_eq!(bed.ssh("night", &format!("{FETCH} >/dev/null && {CALL} >/dev/null")).stderr, "");
    assert_eq!(bed.read("calls.log").lines().count(), 1);
}

#[test]
fn a_deadline_holds_with_both_daemons_away_and_the_run_then_stays_asleep() {
    let bed = testbed();
    let id = start_run(&bed, "night", "--timeout 1h --allow www.origin.test", "echo on; sleep 999");
    bed.wait_until("paddock logs night | grep -x on");
    bed.signal("server", "KILL");
    bed.kill_host_agent();
    in_network_of(&bed, &id, FETCH).ok();

    // The host agent lives only until it has told the egress process of a near deadline.
    bed.change_hosts_limit(&id, "deadline", json!(Utc::now() + TimeDelta::seconds(3)));
    bed.start_host("CRASH_AT=deadline-enforced");
    eventually(|| in_network_of(&bed, &id, FETCH).stderr, |said| said.contains("403"));
    bed.wait_until(&format!("test ! -e /proc/{}", bed.pid_on_host("supervisor-process.json")));

    bed.start_host("");
    bed.wait_until(&format!("test -d up/host/store/sessions/{id}/saved"));
    bed.up();
    bed.report("night", "timed_out");
    bed.wait_for_state("night", "paused");
    assert_eq!(bed.count_actions("night", "session.resume"), 0);
}

#[test]
fn a_stuck_egress_process_is_replaced_and_a_flushed_table_comes_back() {
    let bed = Testbed::standin();
    bed.start_origins();
    bed.create_session("s", "--allow www.origin.test --allow api.origin.test");
    let other = bed.create_session("other", "");
    let stuck = bed.pid_on_host("egress-process.json");
    bed.on_host(&format!("kill -STOP {stuck}")).ok();
    bed.run("paddock stop other; paddock deny s www.origin.test").ok();
    bed.on_host(&format!("test ! -e store/sessions/{other}/run")).ok();
    assert_ne!(bed.pid_on_host("egress-process.json"), stuck);
    bed.ssh("s", FETCH).fails_with(&["403"]);
    bed.ssh("s", "curl -sSf http://api.origin.test").ok();

    let whole = bed.on_host("nft list table inet paddock").ok();
    for damage in ["delete table", "flush table"] {
        bed.on_host(&format!("nft {damage} inet paddock")).ok();
        eventually(|| bed.on_host("nft list table inet paddock").stdout, |now| now.trim() == whole);
    }
}

#[test]
fn a_lost_ledger_holds_the_run_and_starts_again_from_the_servers_count() {
    let bed = testbed();
    let id = start_run(&bed, "night", BUDGET, "sleep 999");
    for _ in 0..3 {
        call(&bed, "night").ok();
    }
    bed.wait_until("[ $(paddock audit night --kind model --json | wc -l) = 3 ]");
    bed.on_host(&format!(": >sessions/{id}/ledger")).ok();
    let reason = bed.report("night", "interrupted")["reason"].to_string();
    assert!(reason.contains("ledger"), "{reason}");

    bed.wait_for_state("night", "paused");
    bed.on_host(&format!("rm sessions/{id}/ledger")).ok();
    bed.run("paddock resume night").ok();
    call(&bed, "night").ok();
    call(&bed, "night").fails_with(&["budget"]);
}

#[test]
fn a_hosts_damaged_records_hold_their_sessions_and_widen_nothing() {
    let bed = Testbed::standin();
    bed.start_origins();
    let [no_intent, no_facts, sound] = ["no-intent", "no-facts", "sound"]
        .map(|name| bed.create_session(name, "--allow www.origin.test"));
    bed.ssh("no-intent", "touch work; sync").ok();
    bed.signal("server", "KILL");
    bed.kill_host_agent();
    bed.on_host(&format!(
        "rm sessions/{no_intent}/intent.json
         for file in sessions/{no_facts}/facts.json runs.json egress-process.json; do echo damaged >$file; done"
    ))
    .ok();
    bed.start_host("");
    for held in [&no_intent, &no_facts] {
        bed.wait_until(&format!("cd up/host/store/sessions/{held}; test -d saved -a ! -e run"));
    }
    eventually(|| in_network_of(&bed, &sound, FETCH).status, |status| *status == 0);

    bed.up();
    bed.wait_until("paddock deny sound www.origin.test");
    bed.ssh("sound", FETCH).fails_with(&["403"]);
    bed.wait_until(&format!("ssh no-intent@gateway 'ls work && {FETCH}'"));
    wait_until_held(&bed, "no-facts", "lost the record");
    bed.ssh("no-facts", "true").fails_with(&["paddock resume"]);
    bed.run("paddock resume no-facts").ok();
    bed.ssh("no-facts", FETCH).ok();
}

#[test]
fn what_is_denied_to_a_run_during_its_check_is_denied_to_the_check() {
    let bed = testbed();
    bed.write("web.toml", "allow = ['a.origin.test', 'b.origin.test', 'www.origin.test']");
    bed.run("paddock policy set web").ok();
    let check = "curl -sf a.origin.test b.origin.test >/dev/null && echo waiting
        until curl -sf www.origin.test/files/go; do sleep 0.2; done
        ! curl -sf a.origin.test && ! curl -sf b.origin.test";
    start_run(&bed, "night", &format!("--policy web --check {}", quote(check)), "true");
    bed.wait_until("paddock logs night --raw | grep -x waiting");

    bed.run("paddock deny night a.origin.test").ok();
    bed.write("web.toml", "allow = ['a.origin.test', 'www.origin.test']");
    bed.run("paddock policy set web").ok();
    bed.write("www/go", "");
    assert_eq!(bed.report("night", "succeeded")["check"]["passed"], true);
}
