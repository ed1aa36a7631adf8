//! The guest's real auditd.

use paddock_tests::eventually;
use serde_json::json;

use crate::testbed;

#[test]
fn commands_files_connections_and_privileges_are_reported_exactly() {
    let bed = testbed();
    bed.create_session("one", "--allow www.origin.test");
    bed.ssh("one", r#"mkdir 'my dir' && cd 'my dir' && /bin/true 'a b' '"q"' 4142 '' é && /bin/true $'\xff' && /bin/true $(seq 70000)"#).ok();
    bed.event(
        "one",
        json!({"argv": ["/bin/true", "a b", "\"q\"", "4142", "", "é"], "cwd": "/workspace/my dir"}),
    );
    bed.event("one", json!({"argv": ["/bin/true", "\\xff"], "escaped": true}));
    bed.event("one", json!({"argc": 70_001, "truncated": true}));

    let work = "mkdir -p t/deep; echo 1 >t/deep/a; echo 2 >>t/deep/a; mv t/deep/a t/deep/b; chmod -R 700 t; rm -r t
        echo key >~/.ssh/id; cat ~/.ssh/id /etc/hostname >/dev/null; echo x >>~/.bashrc; curl -s www.origin.test
        sudo sh -c 'mount -t tmpfs tmpfs /mnt; ip link add probe type veth'";
    bed.ssh("one", work).ok();
    bed.run("echo x >upload; paddock cp upload one:upload").ok();
    for pattern in [
        json!({"kind": "system", "op": "load_module", "target": "veth"}),
        json!({"kind": "system", "op": "mount", "target": "/mnt", "uid": 0}),
        json!({"kind": "system", "op": "become_root", "exe": "/usr/bin/sudo"}),
        json!({"kind": "file", "op": "create", "path": "/workspace/t/deep/a", "source": "guest"}),
        json!({"op": "write", "path": "/workspace/t/deep/a"}),
        json!({"op": "rename", "path": "/workspace/t/deep/a", "to": "/workspace/t/deep/b"}),
        json!({"op": "chmod", "path": "/workspace/t/deep/b", "mode": "700"}),
        json!({"op": "delete", "path": "/workspace/t/deep/b", "exe": "/usr/bin/rm"}),
        json!({"op": "read", "path": "/home/agent/.ssh/id", "exe": "/usr/bin/cat"}),
        json!({"path": "/home/agent/.bashrc", "runs_later": "shell start-up file"}),
    ] {
        bed.event("one", pattern);
    }
    let curl = bed.event("one", json!({"argv": ["curl", "-s", "www.origin.test"]}));
    for kind in ["dns", "connect", "http"] {
        bed.event("one", json!({"kind": kind, "process": {"source": "guest", "pid": curl["pid"], "exe": "/usr/bin/curl"}}));
    }
    let claims = bed.run("paddock audit one --source guest").ok();
    for noise in [
        "read /etc/hostname",
        "write /dev/null",
        "paddock-guest",
        "/run/paddock/agent",
        "upload",
        "gap",
        "?/",
    ] {
        assert!(!claims.contains(noise), "{noise} in {claims}");
    }
    assert!(bed.run("paddock audit one --tree").ok().contains("  curl -s www.origin.test"));
}

#[test]
fn reads_of_credential_files_are_reported_in_folders_that_are_newer_than_the_boot() {
    let bed = testbed();
    bed.create_session("one", "");
    let make = "mkdir -p repo/api /tmp/moved; cd repo; touch .env .env.example notes draft /tmp/moved/.npmrc
        mv draft api/.env.local; mv /tmp/moved .";
    bed.ssh("one", make).ok();
    bed.ssh("one", "cd repo; cat .env.example notes .env api/.env.local moved/.npmrc").ok();
    for name in [".env", "api/.env.local", "moved/.npmrc"] {
        let path = format!("/workspace/repo/{name}");
        bed.event("one", json!({"op": "read", "path": path, "exe": "/usr/bin/cat", "uid": 1000}));
    }
    let claims = bed.run("paddock audit one --kind file --text read --path /workspace").ok();
    assert_eq!(claims.lines().count(), 3, "{claims}");

    bed.run("paddock stop one; paddock start one").ok();
    bed.ssh("one", "head repo/.env; echo new >>repo/.env; rm -r repo").ok();
    bed.event("one", json!({"op": "read", "path": "/workspace/repo/.env", "exe": "/usr/bin/head"}));
    bed.event("one", json!({"op": "write", "path": "/workspace/repo/.env"}));
    bed.event("one", json!({"op": "delete", "path": "/workspace/repo"}));
    assert_eq!(bed.run("paddock show one --json").json()["audit_healthy"], true);
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_burst_behind_a_stalled_host_arrives_as_ausearch_finds_it() {
    let bed = testbed();
    bed.create_session("one", "");
    bed.run("paddock exec one -b --name burst -- sh -c 'sleep 2; for n in $(seq 150); do /bin/echo burst $n; done'").ok();
    let supervisor = bed.pid_on_host("supervisor-process.json");
    bed.on_host(&format!("kill -STOP {supervisor}; sleep 8; kill -CONT {supervisor}")).ok();
    bed.run("paddock attach one burst </dev/null").ok();

    let search = "sudo ausearch --input /var/log/audit/audit.log --message EXECVE --interpret";
    let found = bed.ssh("one", search).ok();
    let commands = found.lines().filter(|line| line.starts_with("type=EXECVE"));
    let theirs: Vec<&str> =
        commands.filter_map(|line| Some(line.split_once(" : ")?.1.trim_end())).collect();
    let ours = || {
        let mut events = bed.events("one");
        events.sort_by_key(|event| event["seq"].as_u64());
        let commands = events.iter().filter_map(|event| event["argv"].as_array()).map(|argv| {
            let words = argv
                .iter()
                .zip(0..)
                .map(|(word, index)| format!(" a{index}={}", word.as_str().unwrap()));
            format!("argc={}{}", argv.len(), words.collect::<String>())
        });
        commands.collect::<Vec<_>>()
    };
    assert!(theirs.len() > 150, "{found}");
    assert_eq!(eventually(ours, |ours| ours.len() >= theirs.len()), theirs);
    assert_eq!(bed.run("paddock show one --json").json()["audit_healthy"], true);
}

#[test]
fn tampering_with_the_rules_or_auditd_is_a_gap_and_host_events_go_on() {
    let bed = testbed();
    bed.create_session("one", "");
    let _ = bed.ssh("one", "sudo auditctl -D; sudo auditctl -e 0");
    assert!(bed.ssh("one", "sudo auditctl -s").ok().contains("enabled 2"));
    bed.event(
        "one",
        json!({"kind": "gap", "reason": "something in the guest tried to change its audit rules"}),
    );

    bed.ssh("one", "sudo pkill -KILL -x auditd").ok();
    bed.event("one", json!({"kind": "gap", "reason": "the guest says that auditd has stopped"}));
    assert_eq!(bed.run("paddock show one --json").json()["audit_healthy"], false);
    bed.ssh("one", "curl -s no.a.test").ok();
    bed.event("one", json!({"kind": "connect", "source": "host", "destination": "no.a.test"}));
}

#[test]
fn the_dashboard_sets_the_guests_claims_apart_from_the_hosts_evidence() {
    let bed = testbed();
    bed.create_session("web", "--allow www.origin.test");
    bed.browse("claims");
}
