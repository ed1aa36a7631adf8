//! Every answer is true afterwards, and nothing that exists only once is destroyed unasked.

use paddock_tests::{Testbed, eventually};
use serde_json::{Value, json};

fn show(bed: &Testbed, session: &str) -> Value {
    bed.run(&format!("paddock show {session} --json")).json()
}

fn labels(bed: &Testbed) -> Vec<String> {
    let snapshots = bed.run("paddock snapshot ls --json").json();
    let label = |it: &Value| it["label"].as_str().unwrap_or_default().to_owned();
    snapshots.as_array().into_iter().flatten().map(label).collect()
}

/// Makes the session `s`, whose file `v` holds 2, and holds 1 in the snapshot `one`.
fn create_with_history(bed: &Testbed) -> String {
    let id = bed.create_session("s", "");
    bed.run("ssh s@gateway 'echo 1 >v'; paddock snapshot create s one; ssh s@gateway 'echo 2 >v'")
        .ok();
    id
}

/// Has the server accept both commands on `s`, in this order, before the host hears of either.
/// Returns what each command said, which ends with its status.
fn race(bed: &Testbed, commands: [&str; 2]) -> [String; 2] {
    let agent = bed.pid_on_host("supervisor-process.json");
    let generation = || bed.sql("select sum(generation) from sessions where name = 's'");
    bed.run(&format!("rm -f racer-?.log; kill -STOP {agent}")).ok();
    for (index, command) in commands.iter().enumerate() {
        let before = generation();
        bed.background(&format!("racer-{index}"), &format!("sh -c '{command}; echo status=$?'"));
        eventually(generation, |now| *now != before);
    }
    bed.run(&format!("kill -CONT {agent}")).ok();
    [0, 1].map(|index| bed.wait_for_text(&format!("racer-{index}.log"), "status="))
}

#[track_caller]
fn assert_says(answer: &str, words: &[&str]) {
    assert!(words.iter().all(|word| answer.contains(word)), "wanted {words:?}: {answer}");
}

#[test]
fn each_restore_keeps_the_state_that_it_replaces_for_a_day() {
    let bed = Testbed::shared();
    create_with_history(&bed);
    let said = bed.run("paddock restore s one 2>&1").ok();
    assert_says(&said, &["s:before-restore-1 until", "`paddock restore s before-restore-1`"]);
    bed.run("ssh s@gateway 'echo 3 >v'; paddock stop s").ok();
    let second = bed.run("paddock restore s before-restore-1 --json").json();
    assert_eq!(second["kept_snapshot"]["label"], "before-restore-2");
    assert_eq!(bed.ssh("s", "cat v").ok(), "2");
    assert_eq!(bed.run("paddock restore s before-restore-2 >&2; ssh s@gateway cat v").ok(), "3");

    let kept_for_a_day = "select count(*) from snapshots
        where not is_garbage and expires_at - finished_at between '23:59' and '24:01'";
    assert_eq!(bed.sql(kept_for_a_day), "3");
    bed.sql("update snapshots set expires_at = now() where label = 'before-restore-1'");
    eventually(|| labels(&bed), |left| left == &["before-restore-3", "before-restore-2", "one"]);
    bed.run("paddock rm s").ok();
    assert_eq!(labels(&bed), ["one"]);
}

#[test]
fn a_restore_that_cannot_keep_the_present_state_changes_nothing() {
    let bed = Testbed::standin();
    create_with_history(&bed);
    bed.on_host("chattr +i store/snapshots").ok();
    bed.run("paddock restore s one").fails_with(&["cannot be kept", "s is running"]);
    bed.run("paddock stop s; paddock restore s one").fails_with(&["s is stopped"]);
    bed.on_host("chattr -i store/snapshots").ok();
    assert_eq!(bed.state("s"), "stopped");
    assert_eq!(labels(&bed), ["one"]);
    assert_eq!(bed.run("paddock start s >&2; ssh s@gateway cat v").ok(), "2");
}

#[test]
fn a_run_keeps_its_work_and_its_snapshot_and_stopping_it_succeeds() {
    let bed = Testbed::standin();
    bed.start_providers();
    bed.start_run("night", "-- sh -c 'echo work >new; sync; echo ready; sleep 999'").ok();
    bed.wait_until("paddock logs night | grep ready");
    bed.run("paddock restore night before-agent").fails_with(&["paddock cancel night"]);
    let refusal = ["the checks of the run night", "until the session night is deleted"];
    bed.run("paddock snapshot rm night:before-agent").fails_with(&refusal);
    let snapshot = bed.run("paddock snapshot show night:before-agent --json").json();
    let path = format!("/e2b/templates/{}", snapshot["id"].as_str().unwrap());
    let (_, answer) = bed.api("", "DELETE", &path, "-H X-API-Key:$E2B_API_KEY");
    assert_says(&answer.to_string(), &refusal);
    bed.run("paddock snapshot create night mine; paddock snapshot rm night:mine").ok();

    bed.run("paddock stop night").ok();
    bed.run("paddock wait night || true; paddock diff night | grep +work").ok();
    bed.run("paddock snapshot rm night:before-agent").fails_with(&refusal);
    bed.run("paddock restore night before-agent; paddock rm night --force").ok();
    eventually(|| labels(&bed), Vec::is_empty);
}

#[test]
fn requests_that_race_each_say_what_became_of_them() {
    let bed = Testbed::shared();
    create_with_history(&bed);
    let [restore, stop] = race(&bed, ["paddock restore s one", "paddock stop s"]);
    assert_says(&restore, &["before-restore-1", "s is now stopped", "status=0"]);
    assert_says(&stop, &["status=0"]);
    assert_eq!(bed.run("paddock start s >&2; ssh s@gateway cat v").ok(), "1");

    bed.ssh("s", "touch /dev/shm/memory").ok();
    let [stop, start] = race(&bed, ["paddock stop s", "paddock start s"]);
    assert_says(&stop, &["status=0"]);
    assert_says(&start, &["status=0"]);
    bed.ssh("s", "test ! -e /dev/shm/memory").ok();

    bed.run("paddock stop s").ok();
    let [start, _] = race(&bed, ["paddock start s --cpus 2", "paddock stop s"]);
    assert_says(&start, &["s is stopped", "size has changed to 2 CPU", "status=1"]);
}

#[test]
fn a_fork_succeeds_if_it_runs_whatever_becomes_of_its_parent() {
    let bed = Testbed::standin();
    create_with_history(&bed);
    // A stopped egress process holds the fork's start, after the parent's snapshot has been taken.
    let egress = bed.pid_on_host("egress-process.json");
    bed.run(&format!("paddock stop s; kill -STOP {egress}")).ok();
    bed.background("fork", "sh -c 'paddock fork s twin; echo status=$?'");
    // The parent's deletion can overtake the news that its snapshot was taken.
    let overtake = "update snapshots set state = 'failed', error = 'the session was deleted'
        where label = 'fork' and state = 'done'";
    eventually(|| bed.sql(overtake), |updated| updated == "UPDATE 1");
    bed.run(&format!("kill -CONT {egress} || true; paddock rm s")).ok();
    assert_says(&bed.wait_for_text("fork.log", "status="), &["status=0"]);
    assert_eq!(bed.ssh("twin", "cat v").ok(), "2");
}

#[test]
fn a_session_whose_snapshot_could_not_be_restored_never_starts_empty() {
    let bed = Testbed::standin();
    create_with_history(&bed);
    bed.on_host("rm -r store/snapshots/*").ok();
    let body = json!({"name": "copy", "from": "s:one"});
    assert_eq!(bed.api("$PADDOCK_TOKEN", "POST", "/v1/sessions", &format!("-d '{body}'")).0, 201);
    bed.wait_for_state("copy", "failed");
    bed.run("paddock start copy").fails_with(&["the snapshot is not on its host"]);
}

#[test]
fn fencing_lists_what_would_be_lost_and_asks() {
    let bed = Testbed::standin();
    bed.run("paddock volume create data --size 1G").ok();
    create_with_history(&bed);
    bed.run("paddock rm s; paddock host fence standin").fails_with(&[
        "the volume data of team default",
        "the snapshot s.default:one",
        "paddock host fence standin --force",
    ]);
    let (status, problem) = bed.api("$PADDOCK_TOKEN", "POST", "/v1/hosts/standin/fence", "");
    assert_eq!((status, &problem["code"]), (409, &json!("would_lose_data")));
    let answer = |word: &str| {
        bed.run(&format!("echo {word} | script -qec 'paddock host fence standin' /dev/null"))
    };
    answer("n").fails_with(&["the volume data", "nothing was changed"]);
    bed.run("paddock volume show data; paddock host ls | grep online").ok();
    answer("y").ok();
    assert_eq!(bed.run("paddock volume ls --json").json(), json!([]));
}

#[test]
fn a_host_with_nothing_to_lose_is_fenced_unasked() {
    let bed = Testbed::standin();
    bed.run("paddock host fence standin").ok();
    assert_eq!(bed.run("paddock host ls --json").json(), json!([]));
}

#[test]
fn an_absurd_duration_is_refused_alike_on_every_route() {
    const REFUSAL: &str = "at most 10 years";
    let bed = Testbed::shared();
    bed.create_session("s", "--ttl 10y");
    for command in [
        "create --ttl 99999999999999d",
        "create --idle 4294967297s",
        "create --checkpoint 11y",
        "exec s --timeout 11y -- true",
        "token create it --expires 200y",
    ] {
        bed.run(&format!("paddock {command}")).fails_with(&[REFUSAL]);
    }
    let long = u32::MAX;
    for (path, body) in [
        ("/v1/sessions", json!({"ttl_seconds": long})),
        ("/v1/sessions", json!({"idle_seconds": long})),
        ("/v1/sessions", json!({"checkpoint_seconds": long})),
        ("/v1/sessions/s/exec", json!({"argv": ["true"], "timeout_seconds": long})),
        ("/v1/tokens", json!({"name": "it", "expires_in_seconds": long})),
        ("/e2b/sandboxes", json!({"timeout": long})),
    ] {
        let flags = format!("-H X-API-Key:$E2B_API_KEY -d '{body}'");
        let (status, answer) = bed.api("$PADDOCK_TOKEN", "POST", path, &flags);
        assert!(status >= 400 && answer.to_string().contains(REFUSAL), "{path} {body}: {answer}");
    }
    assert_eq!(bed.run("paddock ls --json").json(), json!([show(&bed, "s")]));
}
