//! Background jobs go on past a row that fails, and `doctor` names the row.

use std::time::Duration;

use paddock_tests::{Testbed, eventually};

fn doctor(bed: &Testbed) -> String {
    bed.run("paddock doctor --no-vm").stdout
}

#[test]
fn a_row_that_fails_is_set_aside_and_reported_while_the_rest_go_on() {
    let bed = Testbed::standin();
    let damaged = bed.create_session("damaged", "");
    bed.create_session("sound", "");
    bed.sql(
        "update sessions set labels = '7' where name = 'damaged'; update session_timers set expires_at = now()",
    );
    bed.wait_for_state("sound", "deleted");
    let subject = format!("expiry: session {damaged}");
    let report = eventually(|| doctor(&bed), |report| report.contains(&subject));
    assert!(report.contains("invalid type: integer `7`"), "{report}");

    bed.sql("update sessions set labels = '{}'");
    bed.wait_for_state("damaged", "deleted");
    eventually(|| doctor(&bed), |report| report.contains("none has failed"));
}

#[test]
fn doctor_says_when_the_object_store_is_full() {
    let bed = Testbed::standin();
    bed.run("paddock doctor --no-vm").ok();
    bed.run("mount -t tmpfs -o size=4k full up/server/objects").ok();
    bed.run("paddock doctor --no-vm").fails_with(&["cannot be written", "No space left"]);
    bed.run("umount up/server/objects; paddock doctor --no-vm").ok();
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn an_idle_host_and_unhurried_jobs_rest_until_they_are_needed() {
    let bed = Testbed::standin();
    bed.in_folder("app", "git init -q; touch a; git add a; git commit -qm First").ok();
    let task = "sh -c 'until [ -e /tmp/go ]; do sleep 0.2; done; touch b'";
    bed.run(&format!("paddock run quiet --repo app --cpus 1 --memory 512M -- {task}")).ok();
    std::thread::sleep(Duration::from_secs(60));
    let is_long_ago =
        |time: &str| bed.sql(&format!("select {time} < now() - interval '5 s'")) == "t";
    let last_round = |name: &str| {
        let token = bed.run("echo $PADDOCK_TOKEN").ok();
        let (_, diagnostics) = bed.api(&token, "GET", "/v1/diagnostics", "");
        let mut jobs = diagnostics["jobs"].as_array().unwrap().iter();
        let job = jobs.find(|job| job["job"] == name).unwrap();
        format!("'{}'::timestamptz", job["last_success_at"].as_str().unwrap())
    };
    eventually(|| is_long_ago(&last_round("departures")), |rests| *rests);
    assert!(!is_long_ago(&last_round("expiry")));
    eventually(|| is_long_ago("(select events_until from hosts)"), |rests| *rests);

    bed.ssh("quiet", "touch /tmp/go").ok();
    assert_eq!(bed.report("quiet", "succeeded")["events_pending"], false);
}
