//! Reading the trail. The stand-in has no auditd, so these tests write its log themselves.

use paddock_tests::{Testbed, eventually, quote};
use serde_json::json;

/// A script that logs one command for each serial number, with this second argument.
fn log_commands(serials: &str, argument: &str) -> String {
    let records = format!(
        r#"'SYSCALL pid='$n 'EXECVE argc=2 a0="run" a1={argument}' 'PROCTITLE proctitle=00'"#
    );
    format!(
        r#"now=$EPOCHSECONDS; for n in {serials}; do for record in {records}; do
            echo "type=${{record%% *}} msg=audit($now.000:$n): ${{record#* }}"
        done; done | sudo tee -a /var/log/audit/audit.log >/dev/null"#
    )
}

#[test]
fn guest_events_arrive_exactly_once_across_restarts() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let pids =
        || bed.events("s").iter().filter_map(|event| event["pid"].as_u64()).collect::<Vec<_>>();
    for round in 0..3 {
        let burst = log_commands(&format!("$(seq {} {})", round * 1000, round * 1000 + 999), "41");
        // The commands are logged slowly, so that each daemon dies while events are on their way.
        let slowly = burst.replace("done; done", "done; ((n % 20)) || sleep 0.05; done");
        bed.run(&format!("paddock exec s -b --name burst -- bash -c {}", quote(&slowly))).ok();
        bed.event("s", json!({"pid": round * 1000}));
        if round > 0 {
            bed.signal(if round == 1 { "server" } else { "database" }, "QUIT");
            bed.up();
            // A killed server's link would keep the host online for another minute.
            bed.sql("delete from host_links");
        }
        bed.kill_host_agent();
        bed.wait_until_host_is(false);
        bed.restart_host_agent();
        bed.run("paddock attach s burst </dev/null").ok();
    }
    bed.ssh("s", &log_commands("3000", "41")).ok();
    let mut pids = eventually(pids, |pids| pids.contains(&3000));
    pids.sort_unstable();
    assert!(pids == Vec::from_iter(0..=3000), "{} events", pids.len());
    let mut numbers: Vec<_> =
        bed.events("s").iter().filter_map(|event| event["seq"].as_u64()).collect();
    numbers.sort_unstable();
    assert!(numbers == Vec::from_iter(1..=numbers.len() as u64));
    assert_eq!(bed.run("paddock audit s --export bundle --json").json()["gaps"], 0);
}

/// Stalls Postgres just as it has stored an event from `source`, and lets it go on once the writer has left.
fn requests_outlast_a_writer_that_leaves(source: &str, write: &str, leave: impl Fn(&Testbed)) {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    bed.sql(&format!(
        "create table stalled as select;
         create function stall() returns trigger language plpgsql as $$ begin
             while exists (select from stalled) loop perform pg_sleep(0.1); end loop;
             return null;
         end $$;
         create trigger stall after insert on events for each row when (new.source = '{source}') execute function stall()"
    ));
    let wait_until_stalled = |expected: &str| {
        let count = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        eventually(|| bed.sql(count), |stalled| stalled == expected);
    };
    bed.background("writer", write);
    wait_until_stalled("1");
    leave(&bed);
    bed.sql("delete from stalled");
    wait_until_stalled("0");

    // Enough requests for each of the server's connections to Postgres to have had its turn.
    bed.run("for n in $(seq 40); do paddock show s || exit; done").ok();
    let log = bed.read("up/logs/server.log");
    assert!(!log.contains("ERROR"), "{log}");
}

#[test]
fn a_host_that_dies_while_its_events_are_stored_harms_no_request() {
    let write = format!("ssh s@gateway {}", quote(&log_commands("1", "41")));
    requests_outlast_a_writer_that_leaves("guest", &write, |bed| {
        bed.kill_host_agent();
        bed.wait_until_host_is(false);
    });
}

#[test]
fn a_client_that_leaves_while_its_action_is_recorded_harms_no_request() {
    requests_outlast_a_writer_that_leaves("server", "paddock allow s www.origin.test", |bed| {
        bed.run("kill $(cat writer.pid)").ok();
    });
}

#[test]
fn a_log_that_is_cut_short_is_a_gap_and_reading_goes_on() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.ssh("s", &log_commands("1 2", "41")).ok();
    bed.event("s", json!({"pid": 2}));
    bed.ssh(
        "s",
        &format!("sudo truncate -s 0 /var/log/audit/audit.log; {}", log_commands("3", "41")),
    )
    .ok();
    bed.event("s", json!({"kind": "gap", "source": "host"}));
    bed.event("s", json!({"pid": 3, "source": "guest"}));
}

#[test]
fn a_guests_text_cannot_drive_the_readers_terminal() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    // Clear the screen, start a new line, and the same again as one C1 control.
    bed.ssh("s", &log_commands("1", "1B5B324A0AC29B324A")).ok();
    bed.event("s", json!({"argv": ["run", "\u{1b}[2J\n\u{9b}2J"]}));
    for flags in ["", "--json"] {
        let shown = bed.run(&format!("paddock audit s --kind exec {flags}")).ok();
        assert!(shown.contains("2J") && !shown.contains(char::is_control), "{shown:?}");
    }
}

#[test]
fn the_trail_can_be_filtered_and_followed_and_outlives_its_session() {
    let bed = Testbed::shared();
    let id = bed.create_session("s", "--allow www.origin.test");
    bed.run("setsid -f paddock audit s --follow --kind connect >followed 2>&1").ok();
    bed.ssh("s", "curl -s http://www.origin.test http://x.a.test").ok();
    let followed = bed.wait_for_file("followed", |lines| lines.lines().count() == 2);
    assert!(
        followed.contains("allowed www.origin.test:80") && followed.contains("DENIED  x.a.test:80"),
        "{followed}"
    );

    bed.run("paddock rm s").ok();
    bed.event("s", json!({"kind": "lifecycle", "action": "deleted", "session": id}));
    bed.event(
        "s",
        json!({"kind": "api", "source": "server", "actor": "admin", "action": "session.delete"}),
    );
    let count = |flags: &str| bed.run(&format!("paddock audit s {flags}")).ok().lines().count();
    assert_eq!(count("--to '*.a.test' --kind connect --since 1h"), 1);
    assert_eq!(count("--to x.a.test:443 --kind connect"), 0);
    assert_eq!(count("--since 2999-01-01"), 0);

    let newer = bed.create_session("s", "");
    assert!(bed.events("s").iter().all(|event| event["session"] == newer));
    assert!(bed.events(&id).len() > 5);
}

#[test]
fn a_backlog_is_read_before_a_delete_and_a_full_log_is_a_gap() {
    let bed = Testbed::shared();
    bed.create_session("busy", "");
    // More events than a guest may send at once.
    bed.ssh("busy", &log_commands("$(seq 23000)", "41")).ok();
    bed.run("paddock rm busy").ok();
    bed.event("busy", json!({"action": "deleted"}));
    let events = bed.events("busy");
    assert_eq!(events.iter().filter(|event| event["kind"] == "exec").count(), 23_000);

    bed.create_session("full", "");
    bed.ssh(
        "full",
        "sudo sh -c 'cd /var/log/audit; echo >>audit.log; cat /dev/zero >ballast; yes >>audit.log'",
    )
    .fails_with(&["No space"]);
    let is_gap = |event: &serde_json::Value| {
        event["reason"].as_str().is_some_and(|why| why.contains("filled up"))
    };
    eventually(|| bed.events("full"), |events| events.iter().any(is_gap));
}

/// A script that logs one system call by `/bin/tool`, with this key and this further line.
fn log_call(pid: u32, key: &str, line: &str) -> String {
    let records = [
        &format!(r#"SYSCALL pid={pid} exe="/bin/tool" key="{key}""#),
        r#"CWD cwd="/workspace""#,
        line,
        "EOE x=1",
    ];
    let lines = records.map(|record| {
        format!(
            "type={}",
            record.replace('"', "\\\"").replacen(' ', &format!(" msg=audit($now:{pid}): "), 1)
        )
    });
    format!(
        "now=$(date +%s.%3N); echo \"{}\" | sudo tee -a /var/log/audit/audit.log >/dev/null",
        lines.join("\n")
    )
}

#[test]
fn questions_are_answered_for_a_session_its_fork_and_a_team() {
    let bed = Testbed::standin();
    bed.run("echo real-value | paddock secret set key --to api.origin.test --env KEY; paddock team create other").ok();
    bed.create_session("s", "--secret key");
    let address = "$(printf %02X $(getent ahostsv4 api.origin.test | head -n 1 | cut -d ' ' -f 1 | tr . ' '))";
    let script = [
        log_call(1, "open", r#"PATH name="src/a_b.rs" nametype=CREATE"#),
        log_call(2, "open", r#"PATH name=".git/hooks/pre-commit" nametype=NORMAL"#),
        log_call(3, "connect", &format!("SOCKADDR saddr=020001BB{address}0000000000000000")),
        r#"curl -sf -H "Authorization: Bearer $KEY" 'https://api.origin.test/x?X-Amz-Signature=abcdef'; curl -s no.a.test"#.to_owned(),
    ];
    bed.ssh("s", &script.join("\n")).ok();
    let process = json!({"source": "guest", "pid": 3, "exe": "/bin/tool"});
    bed.event("s", json!({"kind": "connect", "source": "host", "process": process}));
    bed.event(
        "s",
        json!({"kind": "http", "process": process, "path": "/x?X-Amz-Signature=REDACTED"}),
    );
    bed.event("s", json!({"kind": "connect", "destination": "no.a.test", "process": null}));
    assert!(!bed.run("paddock audit s --json").ok().contains("abcdef"));

    let count = |flags: &str| bed.run(&format!("paddock audit {flags}")).ok().lines().count();
    for (flags, expected) in [
        ("s --path /workspace/src/", 1),
        ("s --path '*.rs'", 1),
        ("s --path /workspace/sr", 0),
        ("s --path /x", 1),
        ("s --source guest", 3),
        ("s --verdict Denied --kind connect", 1),
        ("s --text A_B.RS --kind file", 1),
        ("s --text 'a%rs' --kind file", 0),
        ("s --until 1h", 0),
        ("s --to 10.0.0.0/8", 0),
        ("--team default --kind file", 2),
        ("--team other --kind file", 0),
    ] {
        assert_eq!(count(flags), expected, "{flags}");
    }
    let summary = bed.run("paddock audit s --summary --json").json();
    assert_eq!(
        summary["files"][0],
        json!({"path": "/workspace/.git/hooks/pre-commit", "ops": ["write"], "count": 1, "runs_later": "git hook"})
    );
    assert_eq!(
        summary["secrets"],
        json!([{"name": "key", "destination": "api.origin.test", "requests": 1}])
    );
    assert!(summary["destinations"][0]["bytes_sent"].as_u64() > Some(0), "{summary}");
    assert!(bed.run("paddock audit s").ok().contains("RUNS LATER: git hook"));

    bed.run("paddock fork s child").ok();
    bed.ssh("s", &log_call(4, "open", r#"PATH name="after" nametype=CREATE"#)).ok();
    bed.event("s", json!({"path": "/workspace/after"}));
    bed.run("paddock fork child grandchild").ok();
    assert_eq!(
        [
            count("grandchild --kind file"),
            count("grandchild --kind file --own"),
            count("s --kind file")
        ],
        [2, 0, 3]
    );

    let logs = bed.run("paddock audit s --kind connect --verdict denied --otlp").json();
    let record = &logs["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0];
    assert_eq!(
        (&record["eventName"], &record["severityNumber"]),
        (&json!("paddock.connect"), &json!(13))
    );
    bed.start_origins();
    bed.run("OTEL_EXPORTER_OTLP_HEADERS=x-key=a%20b paddock audit s --kind connect --verdict denied --otlp=http://www.origin.test/app/logs").ok();
    let sent = bed.last_request();
    assert_eq!(
        (&sent["body"], &sent["headers"]["x-key"]),
        (&json!(logs.to_string()), &json!("a b"))
    );
}

#[test]
fn a_silent_forwarder_is_a_gap_that_a_policy_can_pause_on() {
    let bed = Testbed::shared();
    bed.write("strict.toml", "pause_on_gap = true");
    bed.create_session("strict", "--policy strict.toml");
    let id = bed.create_session("lax", "");
    let is_healthy =
        |name| bed.run(&format!("paddock show {name} --json")).json()["audit_healthy"] == true;
    let outer = bed.pid_on_host(&format!("store/sessions/{id}/run/process.json"));
    let agent = bed.run(&format!("pgrep -P $(pgrep -P {outer})")).ok();
    bed.run(&format!("kill -STOP {agent}")).ok();
    bed.event("lax", json!({"kind": "gap", "source": "host", "reason": "the guest's audit heartbeat has stopped"}));
    bed.run(&format!("kill -CONT {agent}")).ok();
    assert!(
        is_healthy("strict") && bed.run("paddock ls").ok().contains("running (audit unhealthy)")
    );

    let _ = bed.ssh("strict", &log_commands("1 500", "41"));
    bed.wait_for_state("strict", "paused");
    bed.event("strict", json!({"kind": "gap", "source": "guest", "lost": 498}));
    bed.ssh("strict", "true").fails_with(&["its audit has a gap", "paddock resume strict"]);
    bed.run("paddock resume strict && ssh strict@gateway true").ok();
}

#[test]
fn processes_that_connect_to_one_place_at_once_are_all_named_as_candidates() {
    let bed = Testbed::shared();
    bed.create_session("s", "--allow www.origin.test");
    let address = "$(printf %02X $(getent ahostsv4 www.origin.test | head -n 1 | cut -d ' ' -f 1 | tr . ' '))";
    let connect = |pid, seconds_ago| {
        log_call(pid, "connect", &format!("SOCKADDR saddr=02000050{address}0000000000000000"))
            .replace("$(date +%s.%3N)", &format!("$((start - {seconds_ago})).000"))
    };
    let attempts = [connect(1, 5), connect(2, 0), connect(3, 0)].join("\n");
    bed.ssh("s", &format!("start=$EPOCHSECONDS; {attempts}; curl -s www.origin.test")).ok();
    let claim = |pid| json!({"source": "guest", "pid": pid, "exe": "/bin/tool"});
    for kind in ["connect", "http"] {
        bed.event("s", json!({"kind": kind, "process": null, "candidates": [claim(2), claim(3)]}));
    }
    assert!(bed.run("paddock audit s").ok().contains("/bin/tool, pid 2 or /bin/tool, pid 3"));
}

#[test]
fn a_damaged_line_in_a_spool_is_a_gap_and_later_events_arrive() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    let gaps = || bed.events("s").iter().filter(|event| event["kind"] == "gap").count();
    // One line that waits to be shipped is changed, and then one that is stored already is shortened.
    for (round, edit) in [(1, "s/first1/fir5t1/"), (2, "1s/.*/x/")] {
        bed.wait_until_host_is(true);
        let supervisor = bed.pid_on_host("supervisor-process.json");
        let id = bed.run("paddock show s --json").json()["id"].clone();
        let outer = bed.pid_on_host(&format!("store/sessions/{id}/run/process.json"));
        let curl = format!("nsenter -t $(pgrep -P {outer}) -n curl -s");
        bed.on_host(&format!("kill -STOP {supervisor}")).ok();
        bed.run(&format!("{curl} first{round}.test; {curl} second{round}.test")).ok();
        // The file is changed in place, since the egress process has the file open.
        bed.on_host(&format!(
            "file=$(ls egress/spool/* | tail -n 1); sed '{edit}' $file >edited; cat edited >$file"
        ))
        .ok();
        let before = gaps();
        bed.kill_host_agent();
        bed.restart_host_agent();
        bed.event("s", json!({"destination": format!("second{round}.test")}));
        eventually(gaps, |count| *count > before);
    }
    assert!(!bed.run("paddock audit s").ok().contains("fir5t"));
}

#[test]
fn a_host_agent_that_was_suspended_blames_no_guest() {
    let bed = Testbed::standin();
    bed.write("strict.toml", "pause_on_gap = true");
    bed.create_session("s", "--policy strict.toml");
    let supervisor = bed.pid_on_host("supervisor-process.json");
    // A guest is blamed after 24 s.
    bed.on_host(&format!("kill -STOP {supervisor}; sleep 26; kill -CONT {supervisor}")).ok();
    bed.ssh("s", &log_commands("1", "41")).ok();
    bed.event("s", json!({"pid": 1}));
    assert_eq!(bed.run("paddock audit s --kind gap").ok(), "");
    assert_eq!(bed.state("s"), "running");
}

/// Looks a name up until five answers in a row are slow, and prints how many lookups that took.
const LOOKUP_FLOOD: &str = "
import socket, time
count = slow = 0
while slow < 5 and count < 4000:
    began = time.monotonic()
    socket.gethostbyname('www.origin.test')
    slow = slow + 1 if time.monotonic() - began > 0.2 else 0
    count += 1
print(count)";

#[test]
fn past_its_quota_a_guest_is_slowed_and_dropped_claims_count_for_pause_on_gap() {
    let bed = Testbed::standin();
    bed.write("up/up.toml", bed.read("up/up.toml") + "\n[audit_quota]\nsession = '1M'\n");
    bed.signal("server", "TERM");
    bed.up();
    bed.wait_for_host();
    bed.write("strict.toml", "allow = ['www.origin.test']\npause_on_gap = true");
    bed.create_session("s", "--policy strict.toml");

    // About 1,700 lookups fill the quota. Midnight may start the count once more.
    let flood = bed.ssh("s", &format!("python3 -c {}", quote(LOOKUP_FLOOD)));
    let lookups: usize = flood.ok().parse().unwrap();
    assert!((1600..4000).contains(&lookups), "{lookups} lookups");
    let recorded = "select count(*) from events where detail ->> 'destination' = 'www.origin.test'";
    eventually(|| bed.sql(recorded), |count| *count == lookups.to_string());
    bed.event("s", json!({"action": "audit.quota"}));
    bed.ssh("s", "curl -sSf https://www.origin.test").ok();

    let claims = log_commands("$(seq 4000)", "41");
    bed.run(&format!("paddock exec s -b --name claims -- bash -c {}", quote(&claims))).ok();
    bed.wait_for_state("s", "paused");
    bed.event("s", json!({"kind": "gap", "source": "server"}));
}
