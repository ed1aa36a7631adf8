//! Background jobs go on past a row that fails, and `doctor` names the row.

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
