//! End-to-end tests on real Firecracker: on this machine's KVM if a probe boots, and in the
//! emulated host otherwise. Booting the emulated host is slow, so the tests share one installation
//! and take turns.

mod approvals;
mod attempts;
mod audit;
mod incidents;
mod machine;
mod sizes;
mod state;
mod templates;
mod work;

use std::{
    ops::Deref,
    sync::{Mutex, MutexGuard, PoisonError},
};

use paddock_protocol::{
    guest::{ADDRESS, GATEWAY},
    secret::Binding,
};
use paddock_tests::{Lease, Pool, Testbed, Tier, eventually, own_firecracker};
use serde_json::{Value, json};

/// One test's use of the installation.
struct Turn {
    // Declared first, so that the testbed is back in the pool before the next test looks there.
    lease: Lease,
    _others_wait: MutexGuard<'static, ()>,
}

fn testbed() -> Turn {
    static POOL: Pool = Pool::new(Tier::Firecracker);
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let lease = POOL.lease();
    lease.prioritise_emulator();
    Turn { lease, _others_wait: turn }
}

impl Deref for Turn {
    type Target = Testbed;

    fn deref(&self) -> &Testbed {
        &self.lease
    }
}

/// The time in whole seconds. A guest gets its time from the host, so that is the clock to compare
/// it with.
fn time_on_host(bed: &Testbed) -> i64 {
    bed.on_host("date +%s").ok().parse().unwrap_or_else(|error| panic!("{error}"))
}

fn process_record(id: &str) -> String {
    format!("store/sessions/{id}/run/process.json")
}

#[test]
fn two_sessions_are_apart_with_closed_egress_and_an_audit_trail() {
    let bed = testbed();
    assert!(bed.run("paddock host ls").ok().contains("firecracker 1."));
    bed.create_session("one", "--allow allowed.origin.test");
    let before = time_on_host(&bed);
    bed.create_session("two", "");

    // Each IPv6 address is permanent and `nodad`, so none turns up late and fails a browser's page.
    let flags = "grep eth0 /proc/net/if_inet6 | tr -s ' ' | cut -d ' ' -f 5";
    assert_eq!(bed.ssh("two", flags).ok(), "82\n82");

    // Both sessions come from one snapshot, and each must have become a machine of its own.
    let identity = "hostname; cat /etc/machine-id; head -c 16 /dev/urandom | base64; date +%s";
    let [one, two] = ["one", "two"]
        .map(|name| bed.ssh(name, identity).ok().lines().map(String::from).collect::<Vec<_>>());
    let after = time_on_host(&bed);
    assert_eq!((one[0].as_str(), two[0].as_str()), ("one", "two"));
    assert!(one[1] != two[1] && one[2] != two[2], "{one:?} {two:?}");
    assert!(
        (before..=after + 1).contains(&two[3].parse().unwrap()),
        "{two:?} is not within {before} to {after}"
    );

    bed.ssh(
        "two",
        "echo private >page; setsid -f python3 -m http.server 8000 >served 2>&1 </dev/null",
    )
    .ok();
    eventually(
        || bed.ssh("two", &format!("curl -s {ADDRESS}:8000/page")).stdout,
        |page| page == "private\n",
    );
    let from_one =
        format!("ls page; for it in {ADDRESS} {GATEWAY} two; do curl -sf $it:8000/page; done");
    assert_eq!(bed.ssh("one", &from_one).stdout, "");
    assert_eq!(bed.ssh("two", "grep -c GET served").ok(), "1");

    let packets = bed.packets_seen();
    assert!(bed.ssh("one", "curl -sS https://denied.origin.test").ok().contains("does not allow"));
    bed.ssh("two", "curl -sSf https://allowed.origin.test").fails_with(&["403"]);
    bed.ssh("one", "echo x >/dev/udp/allowed.origin.test/443").ok();
    assert_eq!(bed.packets_seen(), packets, "{}", bed.internet_log());
    assert!(
        bed.ssh("one", "curl -sSf https://allowed.origin.test")
            .ok()
            .starts_with("allowed.origin.test at")
    );

    bed.event("one", json!({"kind": "connect", "protocol": "udp", "verdict": "denied"}));
    for (flags, name, verdict) in
        [("-sS", "denied.origin.test", "denied"), ("-sSf", "allowed.origin.test", "allowed")]
    {
        let argv = json!(["curl", flags, format!("https://{name}")]);
        let exec = bed.event("one", json!({"kind": "exec", "source": "guest", "argv": argv, "cwd": "/workspace", "uid": 1000}));
        assert!(exec["pid"].as_u64() > Some(1) && exec["ppid"].as_u64() > Some(0));
        bed.event(
            "one",
            json!({"kind": "dns", "source": "host", "destination": name, "verdict": verdict}),
        );
        bed.event("one", json!({"kind": "connect", "destination": name, "protocol": "tcp", "port": 443, "verdict": verdict}));
    }
    let shown = bed.run("paddock audit one").ok();
    let in_order = [
        "curl -sS https://denied",
        "DENIED  denied.origin.test:443",
        "curl -sSf https://allowed",
        "allowed allowed.origin.test:443",
    ];
    let places = in_order.map(|text| shown.rfind(text));
    assert!(places[0].is_some() && places.is_sorted(), "{shown}");
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn sessions_ride_out_a_killed_host_agent_and_a_killed_server() {
    let bed = testbed();
    bed.create_session("one", "");
    bed.create_session("two", "");
    bed.sessions_ride_out_killed_daemons(["one", "two"]);

    // The process that first read the console is gone, and printing to it must not hang the VM.
    bed.ssh("two", "seq 2000 | sudo tee /dev/ttyS0 >/dev/null").ok();
    assert_eq!(bed.ssh("two", "hostname").ok(), "two");

    // auditd's events were read twice in part, and each is stored once.
    let is_knock = |event: &&Value| event["kind"] == "exec" && event["argv"][0] == "curl";
    let knocks = bed.ssh("one", "cat knocks").ok().lines().count();
    eventually(
        || bed.events("one").iter().filter(is_knock).count(),
        |recorded| *recorded == knocks,
    );
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_vm_takes_a_spare_and_starts_without_one_that_has_died() {
    let bed = testbed();
    bed.create_session("first", "");
    let spares = || {
        let listening = "for api in store/spares/*/run/firecracker/*/root/api; do cat ${api%/firecracker/*}/process.json; echo; done";
        let records = bed.on_host(listening).stdout;
        let records =
            records.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        Vec::from_iter(records.filter_map(|it| it["record"]["pid"].as_u64()))
    };
    // The list stays the same once every spare is ready.
    let ready = || {
        let before = spares();
        std::thread::sleep(std::time::Duration::from_secs(3));
        Some(before).filter(|before| !before.is_empty() && *before == spares())
    };
    let waiting = eventually(ready, Option::is_some).unwrap();
    let id = bed.create_session("second", "");
    assert!(waiting.contains(&bed.pid_on_host(&process_record(&id))));

    for pid in eventually(ready, Option::is_some).unwrap() {
        bed.on_host(&format!("kill -KILL {pid}")).ok();
    }
    bed.create_session("third", "");
    bed.ssh("third", "true").ok();
    bed.run("paddock rm first second third").ok();
}

#[test]
fn a_vm_is_jailed_and_limited_and_leaves_nothing_behind() {
    let bed = testbed();
    let ids = ["one", "two"].map(|name| bed.create_session(name, ""));
    let facts = |id: &str| {
        let pid = bed.pid_on_host(&process_record(id));
        let status = bed
            .on_host(&format!(
                "grep -E '^(Uid|CapEff|Seccomp):' /proc/{pid}/status | cut -f 2 | xargs"
            ))
            .ok();
        let links = bed
            .on_host(&format!("nsenter -t {pid} -n ip -brief link | cut -d ' ' -f 1 | xargs"))
            .ok();
        let limits = format!(
            "cd /sys/fs/cgroup/paddock/{id}; grep -qx {pid} cgroup.procs; cat cpu.max memory.max pids.max | xargs"
        );
        assert_eq!(links, "lo tap0");
        let process = format!(
            "awk '/file size/ && !/core/ {{ print $5 }}' /proc/{pid}/limits; cut -d ' ' -f 19 /proc/{pid}/stat"
        );
        assert_eq!(
            bed.on_host(&process).ok(),
            format!("{}\n0", 2u64 << 30),
            "its largest file, and its priority"
        );
        assert_eq!(bed.on_host(&limits).ok(), "125000 100000 675282944 17");
        assert_eq!(
            bed.on_host(&format!("ls /proc/{pid}/root | xargs"))
                .ok()
                .replace(" firecracker.pid", ""),
            "api dev disk firecracker memory run state toolbox vsock"
        );
        let (uid, rest) = status.split_once(' ').unwrap();
        // A Firecracker that is built for glibc has no filter.
        assert!(
            rest == "0000000000000000 2"
                || (own_firecracker().is_some() && rest == "0000000000000000 0"),
            "{rest}"
        );
        uid.parse::<u32>().unwrap()
    };
    let uids = ids.each_ref().map(|id| facts(id));
    let pids = ids.each_ref().map(|id| bed.pid_on_host(&process_record(id)));
    assert!(uids[0] != uids[1] && uids.iter().all(|uid| *uid > 2_000_000_000));

    // Two disks of 2 GiB that hold a Debian each, and share nearly all of it.
    let disk = format!("store/sessions/{}/disk.ext4", ids[0]);
    assert_eq!(bed.on_host(&format!("stat -c %s {disk}")).ok(), (2u64 << 30).to_string());
    bed.on_host(&format!("xfs_io -r -c 'fiemap -v' {disk} | grep -c 0x2000")).ok();
    assert_eq!(bed.ssh("one", "nproc; df --output=size -BG / | tail -n 1 | xargs").ok(), "1\n2G");
    bed.ssh("one", "fallocate -l 3G big").fails_with(&["No space left"]);

    bed.run("paddock rm one two").ok();
    let left = format!(
        "ls store/sessions sessions /sys/fs/cgroup/paddock | grep -e {} -e {} || true",
        ids[0], ids[1]
    );
    assert_eq!(bed.on_host(&left).ok(), "");
    bed.on_host(&format!("test ! -e /proc/{} -a ! -e /proc/{}", pids[0], pids[1])).ok();
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_guest_that_runs_out_of_memory_kills_a_process_and_carries_on() {
    let bed = testbed();
    bed.create_session("one", "");
    bed.ssh("one", "tail /dev/zero").fails_with(&[]);
    assert_eq!(bed.ssh("one", "hostname").ok(), "one");
    bed.event(
        "one",
        json!({"kind": "system", "op": "out_of_memory", "exe": "tail", "source": "guest"}),
    );
    assert!(!bed.events("one").iter().any(|event| event["action"] == "booted"));
}

/// In the emulated host the probe is the very check that `paddock up` makes on a machine with KVM.
#[test]
fn the_probe_boots_where_firecracker_runs() {
    let bed = testbed();
    let own =
        if bed.is_emulated() { "--firecracker-dir /opt/firecracker --timeout 5m" } else { "" };
    assert_eq!(bed.on_host(&format!("paddock host probe {own}")).ok(), "a probe VM booted");
    let checks = bed.on_host("paddock host check --json || true").json();
    assert_eq!(checks[0]["detail"], "a probe guest ran");
}

#[test]
fn copies_forwards_and_terminals_work_in_a_real_vm() {
    let bed = testbed();
    bed.create_session("one", "");
    bed.run("head -c 1M /dev/urandom >data").ok();
    bed.every_kind_of_copy_keeps("one", "data");

    bed.run("scp data one@gateway: && paddock exec one -b -- /run/paddock/toolbox/usr/bin/busybox httpd -f -p 127.0.0.1:8000").ok();
    bed.background("forward", "ssh -N -L 9100:localhost:8000 one@gateway");
    bed.wait_until("curl -sS localhost:9100/data | cmp - data");
    bed.run("paddock pause one; curl -sS localhost:9100/data | cmp - data; kill $(cat forward.pid); paddock kill one job1").ok();

    bed.a_terminal_survives("one", || {
        drop(bed.run("kill -KILL $(cat first.pid); paddock pause one").ok())
    });
}

/// Each stall fills the socket between Firecracker and the host agent, at another place in a packet.
#[test]
fn output_arrives_whole_at_a_host_that_stalls() {
    let bed = testbed();
    bed.create_session("one", "");
    bed.run("head -c 1M /dev/urandom >data; scp data one@gateway:").ok();
    bed.write("send", "echo begun >&2; for _ in $(seq 16); do cat data; sleep 0.3; done");
    bed.background("copy", "bash -c 'ssh one@gateway sh <send >back; echo ended $?'");
    bed.wait_for_text("copy.log", "begun");
    let agent = bed.pid_on_host("supervisor-process.json");
    let stall = format!("kill -STOP {agent}; sleep 0.7; kill -CONT {agent}; sleep 0.3");
    bed.on_host(&format!("for _ in $(seq 8); do {stall}; done")).ok();
    assert_eq!(bed.wait_for_text("copy.log", "ended").trim(), "begun\nended 0");
    bed.run("for _ in $(seq 16); do cat data; done | cmp - back").ok();
}

#[test]
fn no_real_secret_is_in_the_guest_on_the_host_in_the_database_or_in_any_log() {
    const REAL: &str = "sk-ant-api03-hunted4in4every4byte";
    let bed = testbed();
    bed.start_origins();
    bed.run(&format!(
        "echo {REAL} | paddock secret set key --to api.origin.test --header x-api-key --env KEY"
    ))
    .ok();
    let id = bed.create_session("one", "--secret key");
    let echo = r#"curl -sSf -H "x-api-key: $KEY" https://api.origin.test/app/ | tee echo"#;
    assert!(bed.ssh("one", echo).ok().contains(Binding::MARK));
    assert_eq!(bed.last_request()["headers"]["x-api-key"], REAL);
    bed.event("one", json!({"kind": "http", "secrets": ["key"]}));
    bed.run("paddock pause one").ok();

    // The same search finds the placeholder, so it would find the value.
    let saved = format!("store/sessions/{id}/saved");
    let everything_small = "$(find . -type f -size -20M)";
    let search = |text: &str| {
        bed.on_host(&format!(
            "grep -laF {text} {saved}/memory {saved}/disk.ext4 {everything_small} || true"
        ))
        .ok()
    };
    let with_placeholder = search(Binding::MARK);
    assert!(
        ["/memory", "/disk.ext4", "/intent.json"]
            .iter()
            .all(|file| with_placeholder.contains(file)),
        "{with_placeholder}"
    );
    assert_eq!(search(REAL), "");
    let elsewhere = "pg_dump -h $PADDOCK_DIR/postgres -U paddock postgres; cat up/logs/* up/run/*.toml; paddock audit --json";
    let text = bed.run(elsewhere).ok();
    let hex = REAL.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
    assert!(text.contains(Binding::MARK) && !text.contains(REAL) && !text.contains(&hex));
}

#[test]
fn a_run_downloads_by_a_preset_calls_its_model_and_uploads_nothing() {
    let bed = testbed();
    bed.start_providers();
    let work = r#"curl -sSf https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model": "m"}' &&
        curl -sS https://api.github.com/repos/acme/lib && git commit -qm Planted --allow-empty && git push -q origin HEAD:main
        curl -sS https://api.github.com/gists -H 'Authorization: token theirs' --data-binary @notes.txt"#;
    let flags = "--disk 2G --preset github --secret anthropic";
    bed.start_run("one", &format!("{flags} -- sh -c {}", paddock_tests::quote(work))).ok();
    let report = bed.report("one", "succeeded");
    let arrived = bed.run(r#"cut -d '"' -f 4,8,12 calls.log | tr '"' ' '"#).ok();
    assert_eq!(arrived, "POST /v1/messages real-anthropic-key\nGET /repos/acme/lib");
    let denied = report["denied"].to_string();
    assert!(denied.contains("POST /gists") && denied.contains("refs/heads/main"), "{report:#}");
    assert!(bed.run("paddock logs one").ok().contains("the preset github only downloads"));
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_run_with_lfs_is_checked_in_a_restored_vm_and_stopped_at_its_limit() {
    let bed = testbed();
    bed.start_providers();
    bed.add_lfs_file();
    let setup = "--setup 'sleep 9999 & echo $! >~/daemon'";
    let check = "--check 'kill -0 $(cat ~/daemon) && grep new notes.txt && test ! -e ~/.profile-ran && grep -x \"OLD LOGO\" art/new.bin'";
    let work = "-- sh -c 'echo new >notes.txt; tr a-z A-Z <art/logo.bin >art/new.bin; echo x >>~/.bashrc; touch ~/.profile-ran; mkdir ~/once || sleep 9999'";
    bed.start_run("one", &format!("--disk 2G {setup} {check} {work}")).ok();
    let report = bed.report("one", "succeeded");
    assert_eq!(report["check"]["passed"], true, "{report}");
    let lfs_hooks = ["post-checkout", "post-commit", "post-merge", "pre-push"].map(|name| {
        json!({"path": format!("/workspace/repo/.git/hooks/{name}"), "runs_later": "git hook"})
    });
    let bashrc = json!({"path": "/home/agent/.bashrc", "runs_later": "shell start-up file"});
    assert_eq!(report["risky_files"], json!([&lfs_hooks[..], &[bashrc]].concat()));
    let pulled = "cd web; git switch -q $(paddock pull one); cat art/new.bin";
    assert_eq!(bed.run(pulled).ok(), "OLD LOGO");
    bed.run("paddock continue one --stall 5s").ok();
    assert_eq!(bed.report("one", "stalled")["gaps"], json!([]));
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_runs_work_is_saved_from_a_full_disk_and_by_a_helper_when_its_git_is_gone() {
    let bed = testbed();
    bed.start_providers();
    let work = "git commit -qm First --allow-empty; echo new >notes.txt; fallocate -l 9G ~/filler; cat /dev/zero >>~/filler; true";
    bed.start_run("full", &format!("--disk 2G -- sh -c {}", paddock_tests::quote(work))).ok();
    assert_eq!(bed.report("full", "succeeded")["diffstat"]["files"], 1);
    assert_eq!(bed.count_actions("full", "session.rescue"), 0);

    bed.ssh(
        "full",
        "rm ~/filler; echo newer >repo/notes.txt; sudo rm /usr/bin/git /run/paddock/bin/git",
    )
    .ok();
    assert!(bed.run("paddock rm full && paddock diff full").ok().contains("+newer"));
    assert_eq!(bed.count_actions("full", "session.rescue"), 1);
}
