//! Sessions come, go and survive, whatever happens to the daemons.

use std::collections::BTreeSet;

use paddock_tests::{Testbed, eventually, standin::NEVER_READY};
use serde_json::json;

/// The sessions that have left any kind of trace on the host, and how many networks exist.
fn traces(bed: &Testbed) -> ([BTreeSet<String>; 3], usize, usize) {
    let lines =
        |script| bed.on_host(script).ok().lines().map(String::from).collect::<BTreeSet<_>>();
    let mounted = "cat /proc/[0-9]*/mountinfo | grep -oP '[0-9a-f-]{36}(?=/run/link)' || true";
    let egress = bed.pid_on_host("egress-process.json");
    let listeners = format!("find /proc/{egress}/fd -lname '*/names*' | wc -l");
    let networks = "lsns --type net --noheadings --output NS,NPROCS | awk '$2 > 0' | wc -l";
    // These scripts fail if an entry of /proc goes while they read it, and then the count is not
    // yet known.
    let count = |script: &str| match bed.on_host(script) {
        counted if counted.status == 0 => counted.ok().parse().unwrap_or(usize::MAX),
        _ => usize::MAX,
    };
    (
        [
            lines("ls sessions"),
            lines("ls store/sessions store/builds | grep -v -e : -e '^$' || true"),
            lines(mounted),
        ],
        count(&listeners),
        count(networks),
    )
}

#[track_caller]
fn assert_only_traces_of(bed: &Testbed, live: &[&str]) {
    let ids: BTreeSet<String> = live.iter().map(|id| id.to_string()).collect();
    // The site and the mock internet have a network each, and a stand-in guest has two.
    let expected = ([ids.clone(), ids.clone(), ids], live.len(), 2 + 2 * live.len());
    eventually(|| traces(bed), |found| *found == expected);
}

#[test]
fn sessions_ride_out_a_killed_host_agent_and_a_killed_server() {
    let bed = Testbed::shared();
    bed.create_session("one", "");
    bed.create_session("two", "");
    bed.sessions_ride_out_killed_daemons(["one", "two"]);
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_crash_at_any_step_of_create_or_delete_leaves_exactly_the_live_sessions() {
    let bed = Testbed::shared();
    let bystander = bed.create_session("bystander", "");
    // The steps come from the host's own log, so a new step is covered without being listed here.
    let steps_of = |action: &dyn Fn()| {
        let before = bed.read("up/logs/host.log").len();
        action();
        let log = bed.read("up/logs/host.log");
        let steps = log[before..]
            .split("step=\"")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once('"')?.0.to_owned()));
        steps.collect::<Vec<_>>()
    };
    let creating = steps_of(&|| drop(bed.create_session("victim", "")));
    let deleting = steps_of(&|| drop(bed.run("paddock rm victim").ok()));
    assert!(creating.len() >= 8 && deleting.len() >= 5, "{creating:?} {deleting:?}");

    let crash_during = |step: &str, request: &str| {
        // Otherwise the next intent that the host saves would be the news that the sessions have
        // run.
        bed.run(&format!("paddock ls | awk 'NR > 1 {{ print $1 }}' | xargs -I NAME paddock allow NAME {step}.test")).ok();
        bed.kill_host_agent();
        bed.wait_until_host_is(false);
        bed.start_host(&format!("CRASH_AT={step}"));
        bed.wait_for_host();
        bed.run(request).ok();
        bed.wait_until_host_is(false);
        bed.restart_host_agent();
    };
    let curl = r#"curl -sSf -H "Authorization: Bearer $PADDOCK_TOKEN" $PADDOCK_URL/v1/sessions"#;
    let create = format!(
        r#"{curl} -d '{{"name": "victim", "cpus": 1, "memory_mib": 512, "disk_mib": 2048}}'"#
    );
    for (index, step) in creating.iter().enumerate() {
        crash_during(step, &create);
        bed.wait_for_state("victim", "running");
        assert_eq!(bed.ssh("victim", "hostname").ok(), "victim");
        let victim = bed.run("paddock show victim --json").json();
        assert_only_traces_of(&bed, &[&bystander, victim["id"].as_str().unwrap()]);

        crash_during(&deleting[index % deleting.len()], &format!("{curl}/victim -X DELETE"));
        bed.wait_for_state("victim", "deleted");
        assert_only_traces_of(&bed, &[&bystander]);
    }
    assert_eq!(bed.ssh("bystander", "hostname").ok(), "bystander");
}

#[test]
fn a_crash_while_a_template_boots_leaves_nothing_of_that_boot() {
    let bed = Testbed::standin();
    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    bed.start_host("CRASH_AT=vm-started");
    bed.wait_for_host();
    let (_, session) =
        bed.api("$PADDOCK_TOKEN", "POST", "/v1/sessions", r#"-d '{"name": "first"}'"#);
    bed.wait_until_host_is(false);
    assert_ne!(bed.on_host("ls store/builds").ok(), "");
    bed.restart_host_agent();
    bed.wait_for_state("first", "running");
    assert_only_traces_of(&bed, &[session["id"].as_str().unwrap()]);
}

#[test]
fn a_guest_that_never_gets_ready_fails_by_the_deadline_with_a_reason() {
    let bed = Testbed::standin();
    let set_deadline_factor = |factor: &str| {
        bed.run(&format!("sed -i 's/^deadline_factor.*/deadline_factor = {factor}/' host.toml"))
            .ok();
        bed.kill_host_agent();
        bed.wait_until_host_is(false);
        bed.restart_host_agent();
    };
    bed.on_host(&format!("touch {NEVER_READY}")).ok();
    set_deadline_factor("0.1");

    let reason = ["did not get ready within 6 s", "waiting for a root device"];
    bed.api("$PADDOCK_TOKEN", "POST", "/v1/sessions", r#"-d '{"name": "kept"}'"#);
    bed.run("paddock create removed").fails_with(&reason);
    assert_eq!(bed.state("removed"), "deleted");
    bed.wait_for_state("kept", "failed");
    bed.ssh("kept", "true").fails_with(&reason);
    bed.run("paddock rm kept && paddock rm kept").ok();
    assert_eq!(bed.run("paddock ls --json").json(), json!([]));
    assert_only_traces_of(&bed, &[]);

    bed.on_host(&format!("rm {NEVER_READY}")).ok();
    set_deadline_factor("1.0");
    bed.create_session("removed", "");
}

#[test]
fn delete_is_accepted_twice_from_every_state_also_with_the_host_away() {
    let bed = Testbed::standin();
    let start_stuck = |name: &str| {
        let body =
            format!(r#"-d '{{"name": "{name}", "cpus": 1, "memory_mib": 512, "disk_mib": 2048}}'"#);
        let (_, session) = bed.api("$PADDOCK_TOKEN", "POST", "/v1/sessions", &body);
        let process =
            format!("test -e store/sessions/{}/run/process.json", session["id"].as_str().unwrap());
        eventually(|| bed.on_host(&process).status, |status| *status == 0);
    };
    bed.create_session("running", "");
    bed.create_session("running-away", "");
    bed.on_host(&format!("touch {NEVER_READY}")).ok();
    start_stuck("starting");
    start_stuck("starting-away");
    for name in ["running", "starting"] {
        bed.run(&format!("paddock rm {name} && paddock rm {name}")).ok();
        assert_eq!(bed.state(name), "deleted");
    }

    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    for name in ["running-away", "starting-away"] {
        bed.run(&format!("paddock rm {name} && paddock rm {name}")).ok();
        assert_eq!(bed.state(name), "deleting");
    }
    bed.run("paddock create homeless").fails_with(&["no host is connected"]);
    bed.restart_host_agent();
    eventually(|| bed.run("paddock ls --json").json(), |listed| *listed == json!([]));
    assert_only_traces_of(&bed, &[]);
}

#[test]
fn a_vm_that_dies_boots_from_its_disk_until_that_keeps_happening() {
    let bed = Testbed::shared();
    let id = bed.create_session("fragile", "");
    bed.ssh("fragile", "echo precious >work && sync work").ok();
    let record = format!("store/sessions/{id}/run/process.json");
    let boots = || bed.events("fragile").iter().filter(|event| event["action"] == "booted").count();
    for death in 1..=2 {
        bed.on_host(&format!("kill -KILL {}", bed.pid_on_host(&record))).ok();
        eventually(boots, |boots| *boots == death);
        assert_eq!(bed.ssh("fragile", "cat work").ok(), "precious");
    }
    bed.on_host(&format!("kill -KILL {}", bed.pid_on_host(&record))).ok();
    bed.wait_for_state("fragile", "failed");
    bed.on_host(&format!("test -s store/sessions/{id}/disk.ext4")).ok();
}

#[test]
fn a_session_that_the_server_forgets_is_held_until_an_admin_adopts_it() {
    let bed = Testbed::standin();
    let forgotten = bed.create_session("forgotten", "");
    bed.run("psql -h $PADDOCK_DIR/postgres -U paddock postgres -c 'delete from usage; delete from counted; delete from session_facts; delete from sessions'").ok();
    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    bed.restart_host_agent();
    let known = bed.create_session("known", "");
    bed.wait_until("paddock ls | grep 'forgotten.* paused'");
    bed.run(&format!("paddock adopt {forgotten}")).ok();
    bed.wait_for_state("forgotten", "running");
    assert_only_traces_of(&bed, &[&forgotten, &known]);
}

#[test]
fn the_server_carries_on_after_its_database_restarts() {
    let bed = Testbed::shared();
    bed.create_session("before", "");
    bed.signal("database", "QUIT");
    bed.up();
    bed.wait_for_host();
    eventually(|| bed.run("paddock create after"), |outcome| outcome.status == 0).ok();
    assert_eq!(bed.ssh("before", "hostname").ok(), "before");
}

#[test]
fn a_host_without_reflinks_reserves_its_whole_store_or_says_why_not() {
    let bed = Testbed::without_host();
    // A filesystem of a known size, which has no reflinks on any machine.
    bed.run("truncate -s 4G disk; mkfs.ext4 -q disk; mkdir state; mount disk state").ok();
    let config = bed.host_config("standin", "state");
    bed.write("host.toml", format!("store_size = '5G'\n{config}"));
    bed.start_host("");
    bed.wait_for_text("up/logs/host.log", "cannot make a store of 5G");

    bed.write("host.toml", format!("store_size = '3G'\n{config}"));
    bed.start_host("");
    bed.wait_for_host();
    bed.create_session("first", "");
    let reserved: u64 = bed.run("du -m state/store.xfs | cut -f 1").ok().parse().unwrap();
    assert!(reserved >= 3 * 1024, "only {reserved} MiB are reserved");
}

#[test]
fn one_trace_runs_from_the_client_through_the_host_to_the_guest() {
    let bed = Testbed::shared();
    let trace = "0af7651916cd43dd8448eb211c80319c";
    let traced = |command| {
        bed.run(&format!("TRACEPARENT=00-{trace}-b7ad6b7169203331-01 paddock {command}")).ok()
    };
    traced("create traced");
    assert!(
        bed.read("up/logs/host.log")
            .lines()
            .any(|line| line.contains(trace) && line.ends_with("started"))
    );
    assert!(traced("exec traced -- printenv TRACEPARENT").starts_with(&format!("00-{trace}-")));
}
