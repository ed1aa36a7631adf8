//! Memory and disks through pauses, snapshots and forks.

use paddock_tests::{STARTED_BY_TEST, Testbed, eventually};
use serde_json::json;

use super::{process_record, testbed, time_on_host};

/// A server that adds what it is sent to a number that exists only in its memory.
const COUNTER: &str = "mkfifo /dev/shm/ask /dev/shm/tell; setsid -f bash -c \
    'n=0; while read -r more </dev/shm/ask; do echo $((n += more)) >/dev/shm/tell; done' </dev/null >/dev/null 2>&1";

fn add(bed: &Testbed, session: &str, amount: u32) -> String {
    bed.ssh(session, &format!("echo {amount} >/dev/shm/ask; cat /dev/shm/tell")).ok()
}

fn assert_no_filesystem_errors(bed: &Testbed, session: &str) {
    assert_eq!(bed.ssh(session, "cat /sys/fs/ext4/vda/errors_count").ok(), "0");
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn memory_and_unsynced_files_last_through_pauses_and_files_through_a_stop() {
    let bed = testbed();
    let id = bed.create_session("one", "");
    bed.ssh("one", COUNTER).ok();
    for round in 1..=10 {
        let write = format!("echo {round} >file{round}; echo 1 >/dev/shm/ask; cat /dev/shm/tell");
        assert_eq!(bed.ssh("one", &write).ok(), round.to_string());
        bed.run("paddock pause one").ok();
        bed.on_host(&format!("test ! -e {}", process_record(&id))).ok();
    }
    bed.ssh("one", "echo 11 >file11").ok();
    bed.run("paddock stop one && paddock start one --memory 640M --disk 3G").ok();
    let after = bed.ssh("one", "cat file{1..11} | xargs; df --output=size -BG / | tail -n 1 | xargs; grep MemTotal /proc/meminfo").ok();
    assert!(after.starts_with("1 2 3 4 5 6 7 8 9 10 11\n3G\n"), "{after}");
    assert!(
        after.split_whitespace().nth_back(1).unwrap().parse::<u32>().unwrap() > 512 * 1024,
        "{after}"
    );
    assert_no_filesystem_errors(&bed, "one");

    let writes = |event: &&serde_json::Value| {
        event["kind"] == "exec" && event["argv"] == json!(["cat", "/dev/shm/tell"])
    };
    assert_eq!(bed.events("one").iter().filter(writes).count(), 10);
}

#[test]
fn forks_carry_on_from_their_parent_and_then_diverge() {
    let bed = testbed();
    bed.create_session("parent", "--allow allowed.origin.test");
    bed.ssh("parent", COUNTER).ok();
    assert_eq!(add(&bed, "parent", 5), "5");
    let address = bed.ssh("parent", "getent hosts x.test >/dev/null; getent ahostsv4 allowed.origin.test | head -n 1 | cut -d ' ' -f 1").ok();

    // A stream that is under way has no gap and no repeat.
    let numbers = "n=0; until [ -e enough ]; do echo $((n += 1)); sleep 0.2; done";
    let mut stream =
        bed.command(&format!("ssh parent@gateway '{numbers}' >numbers")).spawn().unwrap();
    let streamed = || bed.read("numbers").lines().count();
    bed.wait_for_text("numbers", "\n");
    bed.run("paddock fork parent a b c").ok();
    let before = streamed();
    bed.run("for it in a b c; do ssh $it@gateway touch enough; done").ok();
    eventually(streamed, |lines| *lines > before + 2);
    bed.ssh("parent", "touch enough").ok();
    assert!(stream.wait().unwrap().success());
    assert_eq!(
        bed.read("numbers"),
        (1..=streamed()).map(|number| format!("{number}\n")).collect::<String>()
    );

    let sessions = [("parent", 0), ("a", 1), ("b", 2), ("c", 3)];
    assert_eq!(sessions.map(|(name, amount)| add(&bed, name, amount)), ["5", "6", "7", "8"]);
    let identities = sessions.map(|(name, _)| {
        bed.ssh(name, "hostname; cat /etc/machine-id; head -c 16 /dev/urandom | base64").ok()
    });
    assert_eq!(
        identities
            .iter()
            .flat_map(|lines| lines.lines())
            .collect::<std::collections::HashSet<_>>()
            .len(),
        12
    );
    // The fork has the parent's policy, and the addresses that the parent had looked up.
    bed.ssh(
        "a",
        &format!("curl -sSf --resolve allowed.origin.test:80:{address} http://allowed.origin.test"),
    )
    .ok();
    bed.event("c", json!({"kind": "exec", "argv": ["hostname"]}));
    eventually(|| bed.on_host("ls store/snapshots").ok(), String::is_empty);
}

#[test]
fn a_snapshot_outlives_its_session_and_costs_only_what_changed() {
    let bed = testbed();
    let id = bed.create_session("parent", "--allow allowed.origin.test");
    bed.ssh("parent", "echo v1 >file; head -c 32M /dev/zero | tr '\\0' x >/dev/shm/ballast").ok();
    let written = || {
        bed.on_host(&format!("grep wchar /proc/{}/io", bed.pid_on_host(&process_record(&id)))).ok()
    };
    let cost = |label: &str| {
        let bytes = |line: String| line.trim_start_matches("wchar: ").parse::<u64>().unwrap();
        let before = bytes(written());
        bed.run(&format!("paddock snapshot create parent {label}")).ok();
        (bytes(written()) - before) >> 20
    };
    let first = cost("first");
    let second = cost("v1");
    assert!((32..128).contains(&first) && second < 16, "{first} MiB, then {second}, of 512");
    bed.ssh("parent", "echo v2 >file").ok();
    bed.run("paddock rm parent && paddock snapshot rm parent:first").ok();

    bed.run("paddock create one --from parent:v1 --allow other.origin.test").ok();
    // A clock that had stood still since the snapshot would be behind by all the steps since.
    let before = time_on_host(&bed);
    bed.run("paddock create two --from v1").ok();
    let now = bed.ssh("two", "date +%s").ok().parse::<i64>().unwrap();
    assert!(now >= before, "{now} is before {before}");
    assert_eq!(
        bed.ssh("one", "cat file; echo mine >file; tail -c 3 /dev/shm/ballast").ok(),
        "v1\nxxx"
    );
    assert_eq!(bed.ssh("two", "cat file").ok(), "v1");
    let statuses = "for it in allowed other; do curl -so /dev/null -w '%{http_code} ' http://$it.origin.test; done";
    assert_eq!(["one", "two"].map(|name| bed.ssh(name, statuses).ok()), ["403 200", "403 403"]);
    bed.run("paddock restore one parent:v1").ok();
    assert_eq!(bed.ssh("one", "cat file; hostname").ok(), "v1\none");
    assert_no_filesystem_errors(&bed, "one");
    bed.run("paddock snapshot rm v1").ok();
}

#[test]
fn a_damaged_snapshot_or_a_full_disk_is_an_error_that_harms_nothing() {
    let bed = testbed();
    bed.create_session("one", "");
    bed.ssh("one", COUNTER).ok();
    let snapshot = bed.run("paddock snapshot create one damaged --json").json();
    assert_eq!(add(&bed, "one", 1), "1");
    let state = format!("store/snapshots/{}/state", snapshot["id"].as_str().unwrap());
    bed.on_host(&format!("echo garbage | dd of={state} bs=1 seek=900 conv=notrunc status=none"))
        .ok();
    bed.run("paddock restore one damaged").fails_with(&["cannot be restored", "--disk-only"]);
    assert_eq!(add(&bed, "one", 1), "2");

    bed.on_host("fallocate -l $(($(df --output=avail -BM store | tail -n 1 | tr -d M) - 300))M store/ballast").ok();
    let refused = [bed.run("paddock snapshot create one more"), bed.run("paddock pause one")];
    bed.on_host("rm store/ballast").ok();
    refused
        .into_iter()
        .for_each(|outcome| outcome.fails_with(&["free", "Remove sessions or snapshots"]));
    assert_eq!((bed.state("one").as_str(), add(&bed, "one", 1).as_str()), ("running", "3"));
    bed.run("paddock snapshot rm damaged").ok();
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_planned_shutdown_keeps_memory_and_a_crash_keeps_the_disk() {
    let bed = testbed();
    let id = bed.create_session("one", "--allow allowed.origin.test");
    bed.ssh("one", COUNTER).ok();
    assert_eq!(add(&bed, "one", 7), "7");
    bed.run("paddock down").ok();
    assert_eq!(bed.run("pgrep -l 'qemu|firecracker|paddock|postgres'").stdout, "");
    let said = bed.run(&format!("env -u {STARTED_BY_TEST} paddock up --no-install")).ok();
    assert!(said.starts_with("Hello from demo, a Firecracker VM running Linux 6."), "{said}");
    assert_eq!(add(&bed, "one", 1), "8");

    bed.ssh("one", "echo synced >work; sync").ok();
    bed.on_host(&format!("kill -KILL {}", bed.pid_on_host(&process_record(&id)))).ok();
    bed.event(
        "one",
        json!({"action": "booted", "detail": "from its disk; what was in memory is lost"}),
    );
    assert_eq!(
        bed.ssh("one", "cat work; curl -sSf -o /dev/null https://allowed.origin.test").ok(),
        "synced"
    );
    bed.event("one", json!({"kind": "exec", "argv": ["cat", "work"]}));
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn during_a_slow_resume_the_last_request_wins_and_there_is_one_vm() {
    let bed = testbed();
    bed.create_session("one", "");
    bed.ssh("one", COUNTER).ok();
    let firecrackers = "$(grep -ls firecracker /proc/[0-9]*/comm | cut -d / -f 3)";
    let is_spare = r#"grep -qsE "\"pid\": ?$pid\b" store/spares/*/run/process.json"#;
    let count = format!("for pid in {firecrackers}; do {is_spare} || echo $pid; done | wc -l");
    let vms = || bed.on_host(&count).ok();
    bed.run("paddock pause one; paddock resume one & paddock resume one; wait $!").ok();
    assert_eq!((add(&bed, "one", 1), vms()), ("1".to_owned(), "1".to_owned()));

    // A stopped process holds the resume for as long as the test likes.
    let egress = bed.pid_on_host("egress-process.json");
    for (method, path, state) in [("POST", "/pause", "paused"), ("DELETE", "", "deleted")] {
        assert_eq!(add(&bed, "one", 0), "1");
        bed.run("paddock pause one").ok();
        bed.on_host(&format!("kill -STOP {egress}")).ok();
        bed.api("$PADDOCK_TOKEN", "POST", "/v1/sessions/one/resume", "");
        eventually(|| bed.run("paddock show one").ok(), |shown| shown.contains("resuming"));
        assert_eq!(
            bed.api("$PADDOCK_TOKEN", method, &format!("/v1/sessions/one{path}"), "").0,
            200
        );
        bed.on_host(&format!("kill -CONT {egress}")).ok();
        bed.wait_for_state("one", state);
        assert_eq!(vms(), "0");
    }
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_crash_while_a_snapshot_is_written_does_not_leave_an_older_state() {
    let bed = testbed();
    let id = bed.create_session("one", "");
    bed.ssh("one", COUNTER).ok();
    assert_eq!(add(&bed, "one", 1), "1");
    bed.run("paddock snapshot create one first").ok();
    assert_eq!(add(&bed, "one", 1), "2");

    // Firecracker is then writing its diff, and forgets those pages.
    let writing = format!("store/sessions/{id}/run/firecracker/*/root/state.new");
    let agent = bed.pid_on_host("supervisor-process.json");
    let mut snapshot =
        bed.command("paddock snapshot create one second 2>/dev/null").spawn().unwrap();
    if bed.is_emulated() {
        bed.hold_emulated_restarts();
    }
    bed.on_host(&format!("until [ -e {writing} ]; do :; done; kill -KILL {agent}")).ok();
    bed.wait_until_host_is(false);
    bed.restart_host_agent();
    snapshot.wait().unwrap();
    eventually(|| bed.run("paddock snapshot show one:second").status, |status| *status == 0);
    assert_eq!(add(&bed, "one", 1), "3");
    bed.run("paddock restore one second && paddock snapshot rm first second").ok();
    assert_eq!(add(&bed, "one", 0), "2");
}

#[test]
fn a_job_keeps_a_session_awake_and_a_dead_client_does_not() {
    testbed().a_job_keeps_a_session_awake_and_a_dead_client_does_not();
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn an_e2b_sandboxs_command_runs_on_through_a_pause_and_in_a_fork() {
    let bed = testbed();
    bed.write(
        "flow.py",
        r#"
from e2b import Sandbox
box = Sandbox.create(cpu_count=1, memory_mb=512, timeout=3600, request_timeout=600)
box.files.write("word", "kept")
pid = box.commands.run("read line; echo $line $(cat word)", background=True, stdin=True, timeout=0).pid
box.pause()
for each in [*box.connect(timeout=3600).fork(timeout=3600), box]:
    command = each.commands.connect(pid, timeout=0)
    each.commands.send_stdin(pid, "memory\n")
    print(command.wait().stdout, end="")
"#,
    );
    assert_eq!(
        bed.run(&format!("{} flow.py", paddock_tests::Testbed::python("tools"))).ok(),
        "memory kept\nmemory kept"
    );
}
