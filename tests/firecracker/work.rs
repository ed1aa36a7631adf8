//! `paddock work` in a real VM, whose pause and restore take its memory too.

use crate::testbed;

#[test]
#[ignore = "it takes minutes in the emulated host"]
fn a_day_of_work_survives_a_pause_and_a_restore_and_leaves_no_event_for_each_file() {
    let bed = testbed();
    bed.a_day_of_work("paddock pause day");
    bed.run("paddock snapshot create day noon").ok();
    bed.in_folder("day", "mkdir many; touch many/synced-{1..300}; paddock sync day").ok();
    // The guest's events arrive in order.
    bed.in_repo("day", "touch marker").ok();
    bed.wait_until("paddock audit day --json | grep -F /workspace/repo/marker");
    assert!(!bed.run("paddock audit day --json").ok().contains("synced-"));

    bed.run("paddock restore day noon").ok();
    let report = bed.in_folder("day", "paddock sync day --json").json();
    assert!(report["was_restored"] == true && report["deleted"][0].is_null(), "{report:#}");
    assert_eq!(bed.in_repo("day", "ls many | wc -l; cat a").ok(), "300\n2");
}
