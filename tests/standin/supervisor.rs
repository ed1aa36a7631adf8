//! Faults inside the host's supervisor, none of which may spread or last.

use paddock_tests::{Testbed, standin::PANIC_ONCE};

#[test]
fn a_worker_that_panics_is_restarted_and_keeps_its_vm() {
    let bed = Testbed::standin();
    let id = bed.create_session("s", "");
    let vm_record = format!("store/sessions/{id}/run/process.json");
    let vm = bed.pid_on_host(&vm_record);

    bed.on_host(&format!("touch {PANIC_ONCE}")).ok();
    bed.background("snapshot", "paddock snapshot create s one");
    bed.wait_until(&format!("test ! -e up/host/{PANIC_ONCE}"));
    bed.wait_until("paddock audit s --json | grep snapshot_taken");

    assert_eq!(bed.pid_on_host(&vm_record), vm);
    bed.ssh("s", "true").ok();
    bed.run("paddock rm s").ok();
}

/// Reading a pipe that has no writer blocks a thread just as a stalled disk does.
#[test]
fn a_session_that_waits_for_its_disk_holds_up_no_other() {
    let bed = Testbed::standin();
    let stalled = bed.create_session("stalled", "");
    bed.create_session("other", "");
    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    let facts = format!("sessions/{stalled}/facts.json");
    bed.on_host(&format!("mv {facts} kept.json; mkfifo {facts}")).ok();

    bed.start_host("TOKIO_WORKER_THREADS=1");
    bed.wait_for_host();
    bed.background("pause", "paddock pause stalled");
    bed.background("stop", "paddock stop other");
    bed.wait_for_state("other", "stopped");
    assert_ne!(bed.state("stalled"), "paused");

    bed.on_host(&format!("cat kept.json >{facts}")).ok();
    bed.wait_for_state("stalled", "paused");
}

/// The server drops a report whose number is below that of the last one for the same intent.
#[test]
fn reports_still_count_after_the_start_counter_is_lost() {
    let bed = Testbed::standin();
    bed.kill_host_agent();
    // What a start leaves behind while the clock is years fast. The clock alone is then no help.
    bed.on_host(r#"echo '{"format":1,"record":2000000000}' >runs.json"#).ok();
    bed.start_host("");

    for (name, damage) in [("truncated", ": >runs.json"), ("removed", "rm runs.json")] {
        bed.wait_for_host();
        let folder = format!("store/sessions/{}", bed.create_session(name, ""));
        let vm = bed.pid_on_host(&format!("{folder}/run/process.json"));
        bed.kill_host_agent();
        bed.wait_until_host_is(false);
        bed.on_host(&format!("{damage}; kill -KILL {vm}; rm {folder}/disk.ext4")).ok();
        bed.start_host("");
        bed.wait_for_state(name, "failed");
    }
}
