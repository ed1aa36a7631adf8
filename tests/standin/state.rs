//! Pausing, stopping, snapshots and timers, as far as they need no memory snapshot.

use paddock_tests::{Testbed, eventually, standin::NEVER_READY};
use serde_json::json;

fn request(bed: &Testbed, path: &str) {
    assert_eq!(bed.api("$PADDOCK_TOKEN", "POST", &format!("/v1/sessions/{path}"), "").0, 200);
}

#[test]
fn a_paused_session_gives_up_its_room_and_wakes_for_a_command() {
    let bed = Testbed::shared();
    bed.run("paddock create big --cpus 32 && paddock create second --cpus 32 && ssh big@gateway 'echo kept >work'").ok();
    bed.run("paddock pause big && paddock pause big && paddock create other --cpus 32").ok();
    assert_eq!(bed.state("big"), "paused");
    bed.run("paddock resume big").fails_with(&["no host has room"]);
    bed.ssh("big", "true").fails_with(&["no host has room"]);
    bed.run("paddock rm other").ok();
    // Input that is sent while the session is still waking is not lost.
    assert_eq!(bed.run("echo early | ssh big@gateway cat work -").ok(), "kept\nearly");
    bed.run("paddock pause big && paddock exec big -- true").ok();
    assert_eq!(bed.state("big"), "running");
}

#[test]
fn only_a_stopped_session_changes_size_and_it_does_not_wake_by_itself() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.ssh("s", "echo kept >work").ok();
    bed.run("paddock start s --cpus 2").fails_with(&["paddock stop s"]);
    bed.run("paddock pause s && paddock stop s").ok();
    bed.ssh("s", "true").fails_with(&["s is stopped", "paddock start s"]);
    bed.run("paddock pause s").fails_with(&["s is stopped"]);
    bed.run("paddock start s --disk 1G").fails_with(&["can only grow"]);
    bed.run("paddock start s --memory 900G").fails_with(&["no host has room"]);
    let started = bed.run("paddock start s --cpus 2 --disk 3G --json").json();
    assert!(paddock_tests::matches(
        &started,
        &json!({"state": "running", "cpus": 2, "memory_mib": 512, "disk_mib": 3072})
    ));
    assert_eq!(bed.ssh("s", "cat work").ok(), "kept");
}

#[test]
fn during_a_slow_resume_the_last_request_wins_and_there_is_one_vm() {
    let bed = Testbed::standin();
    let id = bed.create_session("s", "");
    bed.run("paddock pause s; paddock resume s & paddock resume s; wait $!").ok();
    bed.event("s", json!({"action": "booted"}));
    assert_eq!(
        (bed.count_actions("s", "session.resume"), bed.count_actions("s", "booted")),
        (1, 1)
    );

    // A stopped process holds the resume for as long as the test likes.
    let egress = bed.pid_on_host("egress-process.json");
    bed.run(&format!("paddock pause s; kill -STOP {egress}")).ok();
    request(&bed, "s/resume");
    eventually(|| bed.run("paddock show s").ok(), |shown| shown.contains("resuming"));
    request(&bed, "s/pause");
    bed.run(&format!("kill -CONT {egress}")).ok();
    bed.wait_for_state("s", "paused");

    bed.on_host(&format!("touch {NEVER_READY}")).ok();
    request(&bed, "s/resume");
    let process = format!("test -e store/sessions/{id}/run/process.json");
    eventually(|| bed.on_host(&process).status, |status| *status == 0);
    bed.run("paddock rm s").ok();
    assert_eq!(
        (bed.state("s").as_str(), bed.on_host("ls store/sessions").ok().as_str()),
        ("deleted", "")
    );
}

#[test]
fn a_job_keeps_a_session_awake_and_a_dead_client_does_not() {
    let bed = Testbed::shared();
    bed.a_job_keeps_a_session_awake_and_a_dead_client_does_not();
    // The pause is in the trail once the start of a later session is.
    bed.create_session("marker", "");
    bed.event("marker", json!({"action": "started"}));
    let pauses = |session| bed.count_actions(session, "paused");
    let before = pauses("left");
    assert!(before > 0);

    // The hold is the host's own, and stays when the host hears `running` again.
    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    bed.restart_host_agent();
    bed.ssh("working", "pkill sleep").ok();
    bed.wait_for_state("working", "paused");
    assert_eq!((bed.state("left").as_str(), pauses("left")), ("paused", before));
    assert_eq!(bed.ssh("left", "hostname").ok(), "left");
}

#[test]
fn a_session_gets_its_ttl_and_its_old_checkpoints_leave_the_hosts_disk() {
    let bed = Testbed::shared();
    let hourly = bed.create_session("hourly", "--ttl 1h");
    let lifetime = format!(
        "select expires_at - created_at between '59 min' and '61 min' from sessions join session_timers on session_id = id where id = '{hourly}'"
    );
    assert_eq!(bed.sql(&lifetime), "t");
    bed.create_session("s", "--checkpoint 1s --keep 2");
    eventually(|| bed.count_actions("s", "snapshot_taken"), |taken| *taken >= 3);
    bed.run("paddock snapshot create s mine && paddock stop s").ok();
    let stored = || bed.on_host("ls store/snapshots | wc -l").ok();
    eventually(stored, |folders| folders == "3");
    bed.run("paddock rm s").ok();
    eventually(stored, |folders| folders == "1");
    assert_eq!(bed.run("paddock snapshot ls --json").json()[0]["label"], "mine");
    bed.run("paddock snapshot rm s:mine").ok();
    eventually(stored, |folders| folders == "0");
}

#[test]
fn a_restore_happens_once_and_a_bad_request_changes_nothing() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    bed.run(
        "ssh s@gateway 'echo 1 >v' && paddock snapshot create s one && ssh s@gateway 'echo 2 >v'",
    )
    .ok();
    bed.run("paddock snapshot create s ONE").fails_with(&["already has a snapshot one"]);
    bed.run("paddock restore s two").fails_with(&["no snapshot \"two\"", "paddock snapshot ls"]);
    bed.run("paddock create x --from one --cpus 2").fails_with(&["--disk-only"]);
    bed.run("paddock fork s a s").fails_with(&["already has a session s"]);
    bed.run("paddock fork s $(seq -f f%g 64)").fails_with(&["no host has room"]);
    assert_eq!(bed.run("paddock ls --all --json").json().as_array().unwrap().len(), 1);

    assert_eq!(bed.run("paddock restore s one >&2 && ssh s@gateway 'cat v; echo 3 >v'").ok(), "1");
    // As if the server had never heard that the restore was done.
    let again =
        "update restores set state = 'pending'; update sessions set generation = generation + 1";
    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    bed.run(&format!("psql -h $PADDOCK_DIR/postgres -U paddock postgres -c \"{again}\"")).ok();
    bed.restart_host_agent();
    eventually(|| bed.run("paddock snapshot create s three"), |outcome| outcome.status == 0).ok();
    assert_eq!(bed.ssh("s", "cat v").ok(), "3");
    assert_eq!(
        bed.run("paddock create x --from s:one --cpus 2 --disk-only >&2 && ssh x@gateway cat v")
            .ok(),
        "1"
    );

    bed.run("paddock team create other").ok();
    let (_, as_outsider) = bed.add_user("outsider", "other", "owner");
    bed.run(&format!("{as_outsider} paddock create x --from s:one")).fails_with(&["no snapshot"]);
    assert_eq!(bed.run(&format!("{as_outsider} paddock snapshot ls --json")).json(), json!([]));
}

#[test]
fn a_crash_on_either_side_of_recording_a_snapshot_still_gives_the_newest_state() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    for step in ["snapshot-written", "snapshot-committed"] {
        for (path, body) in [("snapshots", json!({"label": step})), ("pause", json!({}))] {
            bed.ssh("s", &format!("echo {step} {path} >v")).ok();
            bed.kill_host_agent();
            bed.wait_until_host_is(false);
            bed.start_host(&format!("CRASH_AT={step}"));
            bed.wait_for_host();
            bed.api(
                "$PADDOCK_TOKEN",
                "POST",
                &format!("/v1/sessions/s/{path}"),
                &format!("-d '{body}'"),
            );
            bed.wait_until_host_is(false);
            bed.restart_host_agent();
            assert_eq!(bed.ssh("s", "cat v").ok(), format!("{step} {path}"));
        }
        bed.run(&format!("paddock restore s {step}")).ok();
        assert_eq!(bed.ssh("s", "cat v").ok(), format!("{step} snapshots"));
    }
}
