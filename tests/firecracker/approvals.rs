//! A run that sleeps on a question, with its memory.

use serde_json::json;

use super::{process_record, testbed};

/// Keeps a number only in its memory, and half a line in an open file, while its request waits. The client does
/// nothing but read, so only the guest's agent can tell it that the pause has broken its connection.
const WORK: &str = r#"kept=$RANDOM$RANDOM; exec 4>result; printf '%s ' $kept >&4
order() {
    exec 3<>/dev/tcp/asked.origin.test/80
    printf 'POST /app/order HTTP/1.1\r\nHost: asked.origin.test\r\nContent-Length: 3\r\n\r\ntwo' >&3
    read -r status <&3
}
tries=1; until order; do tries=$((tries + 1)); done
echo $kept $tries ${status%?} >&4"#;

#[test]
fn a_run_sleeps_until_a_yes_and_wakes_with_its_work_half_done() {
    let bed = testbed();
    bed.start_providers();
    let work = paddock_tests::quote(WORK);
    bed.start_run("one", &format!("--disk 2G --ask '*' -- bash -c {work}")).ok();
    bed.wait_for_state("one", "paused");
    let asleep = bed.run("paddock report one --json").json();
    let record = process_record(asleep["session"].as_str().unwrap());
    bed.on_host(&format!("test ! -e {record}")).ok();
    assert!(!bed.internet_log().contains("asked.origin.test"));

    bed.run("paddock diff one")
        .fails_with(&["waits for a person's approval", "paddock resume one"]);
    assert_eq!(bed.count_actions("one", "session.resume"), 0);
    let approved = bed.answer("one", "approve");
    assert!(approved["claimed_command"].to_string().contains("kept=$RANDOM"), "{approved:#}");
    let report = bed.report("one", "succeeded");
    assert!(report["deadline"].as_str() > asleep["deadline"].as_str());
    let result = bed.run("paddock diff one | tail -n 1").ok();
    let words = Vec::from_iter(result.trim_start_matches('+').split(' '));
    assert_eq!(words[1..], [words[0], "2", "HTTP/1.1", "200", "OK"]);
    assert_eq!(bed.read("seen.log").matches("/app/order").count(), 1);
    let statement = bed.run("paddock receipt one | cut -d '\"' -f 8 | base64 -d").json();
    assert!(paddock_tests::matches(
        &statement["predicate"]["approvals"][0],
        &json!({"answered_by": "admin", "used": true})
    ));
}
