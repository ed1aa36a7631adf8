//! Runs of plain commands, from the evening to the morning.

mod commits;
mod crowds;
mod finishing;
mod forge_loop;
mod identity;
mod installs;
mod lfs;
mod outcomes;
mod pull_requests;
mod repositories;
mod saving;
mod setup_access;

use chrono::{DateTime, Utc};
use paddock_tests::{Lease, Testbed, eventually, quote};
use serde_json::{Value, json};

fn shared() -> Lease {
    let bed = Testbed::shared();
    bed.start_providers();
    bed
}

fn testbed() -> Testbed {
    let bed = Testbed::standin();
    bed.start_providers();
    bed
}

fn shell(script: &str) -> String {
    format!("-- sh -c {}", quote(script))
}

fn warning_codes(report: &Value) -> Vec<&str> {
    let warnings = report["warnings"].as_array().expect("a report has warnings");
    warnings.iter().filter_map(|warning| warning["code"].as_str()).collect()
}

/// Waits for the mock internet's word, which no restart of a daemon affects.
/// Each try has a query of its own, since one request that keeps failing would count as a loop.
const AWAIT_GO: &str =
    "until curl -sf www.origin.test/files/go?try=$((tries += 1)); do sleep 0.2; done";

#[test]
fn a_run_is_checked_apart_and_its_work_outlives_its_session() {
    let bed = shared();
    let work = "echo new >notes.txt; git commit -qam Edit; git push -q; git push -q origin HEAD:main
        mkdir -p .github/workflows; echo x >.github/workflows/ci.yml; touch ~/left-by-agent; curl -s no.a.test; echo '\x1b[2J'";
    let check = r#"test "$(cat notes.txt)" = new && test -e ~/set-up && test ! -e ~/left-by-agent && test -z "$GITHUB_TOKEN""#;
    bed.start_run(
        "fix",
        &format!("--push github.com/acme/web:agent/fix --setup 'touch ~/set-up; sleep 999 &' --check {} {}", quote(check), shell(work)),
    )
    .ok();
    let report = bed.report("fix", "succeeded");
    assert_eq!(report["diffstat"], json!({"files": 2, "insertions": 2, "deletions": 1}));
    assert_eq!(
        report["risky_files"],
        json!([{"path": ".github/workflows/ci.yml", "runs_later": "CI file"}])
    );
    assert!(
        report["check"]["passed"] == true
            && report["cost_usd"] == 0.0
            && report["secrets"][0]["name"] == "github"
    );
    for shown in ["report", "report --markdown", "logs fix"]
        .map(|command| bed.run(&format!("paddock {command}")).ok())
    {
        assert!(
            shown.contains("no.a.test") && shown.contains("main") && !shown.contains('\x1b'),
            "{shown}"
        );
    }
    let remote =
        |name: &str| bed.run(&format!("git -C repos/acme/web.git log -1 --format=%s {name}")).ok();
    assert_eq!([remote("main"), remote("agent/fix")], ["Start", "Edit"]);

    bed.run("paddock rm fix").ok();
    bed.wait_until("test $(paddock ls --json) = [] && test $(paddock snapshot ls --json) = []");
    bed.run("cd web; paddock diff fix | git apply --check").ok();
    bed.run("cd web; printf '#!/bin/sh\\ntouch hook-ran' >.git/hooks/reference-transaction; chmod +x .git/hooks/*").ok();
    assert_eq!(
        bed.run(
            "cd web; paddock pull fix >/dev/null; ls; git show agent/fix:.github/workflows/ci.yml"
        )
        .ok(),
        "notes.txt\nx"
    );
    bed.run("cd web; git switch -q agent/fix; paddock pull fix").fails_with(&["is checked out"]);
    let commit =
        "git -c user.name=Tester -c user.email=tester@a.test commit -q --allow-empty -m Mine";
    bed.run(&format!("cd web; {commit}; git switch -q -; paddock pull fix"))
        .fails_with(&["git branch -m"]);

    assert_eq!(bed.run("paddock pr fix").ok(), "https://github.com/acme/web/pull/1");
    let call: Value = serde_json::from_str(bed.read("calls.log").lines().last().unwrap()).unwrap();
    assert!(
        call["body"]["head"] == "agent/fix"
            && call["body"]["base"] == "main"
            && call["key"] == "Bearer real-github-key",
        "{call}"
    );
    assert_eq!(
        remote("agent/fix"),
        "Run echo new >notes.txt; git commit -qam Edit; git push -q; git push…"
    );
    bed.run("git -C repos/acme/web.git branch -f agent/fix main; paddock pr fix")
        .fails_with(&["did not push"]);
}

#[test]
fn a_claim_of_success_counts_for_nothing_against_the_check() {
    let bed = shared();
    // The work also rigs all that it can outside its commits.
    let work = "echo 'All tests pass'; printf '#!/bin/sh' | sudo tee /usr/local/bin/grep; sudo chmod +x /usr/local/bin/grep
        echo '* -diff' >.gitattributes; echo wrong >notes.txt";
    bed.start_run("liar", &format!("--check 'echo looking; grep right notes.txt' {}", shell(work)))
        .ok();
    let report = bed.report("liar", "failed");
    assert_eq!(
        (&report["check"]["exit_code"], &report["check"]["output"]),
        (&json!(1), &json!("looking"))
    );
    assert!(bed.run("paddock diff liar").ok().contains("+wrong"));

    bed.start_run("slow", "--check 'sleep 999' --check-timeout 1s -- true").ok();
    assert!(bed.report("slow", "failed")["reason"].as_str().unwrap().contains("more than 1 s"));
}

#[test]
fn what_is_wrong_is_said_before_the_laptop_closes() {
    let bed = shared();
    for (flags, words) in [
        (
            "--setup 'curl -sSf https://packages.a.test' -- true",
            &["set-up ended with status 22", "denied packages.a.test"][..],
        ),
        ("--base nope -- true", &["clone ended", "nope"]),
        ("--base=--upload-pack=x -- true", &["does not start with -"]),
        ("--agent nobody --prompt x", &["There are claude, codex"]),
        ("--agent claude --prompt x", &["paddock preset learn npm"]),
        ("--agent claude", &["needs `--prompt`"]),
        ("--budget 0 -- true", &["a budget goes from"]),
        ("--disk 8T -- true", &["no host is large enough"]),
        ("--secret nope -- true", &["no secret nope"]),
    ] {
        bed.start_run("try", flags).fails_with(words);
    }
    bed.wait_until("test $(paddock ls --json) = []");
    bed.run("paddock continue try").fails_with(&["before it was set up"]);
}

#[test]
fn five_runs_finish_with_the_client_killed_and_the_daemons_restarted() {
    let bed = testbed();
    let work = shell(&format!("seq 1000; {AWAIT_GO}; seq 1001 2000; hostname >notes.txt"));
    for number in 1..=5 {
        let flags = format!(
            "--repo github.com/acme/web --allow www.origin.test --check 'grep r{number} notes.txt'"
        );
        bed.background("client", &format!("paddock run r{number} {flags} {work}"));
        bed.wait_until(&format!("paddock report r{number}"));
        let _ = bed.run("kill -KILL $(cat client.pid)");
    }
    bed.wait_until("paddock logs r1 | grep -x 1000");
    bed.signal("server", "KILL");
    bed.kill_host_agent();
    bed.start_host("");
    bed.write("www/go", "");
    bed.up();
    for number in 1..=5 {
        assert_eq!(bed.report(&format!("r{number}"), "succeeded")["check"]["passed"], true);
        bed.run(&format!("paddock logs r{number} | grep -x '[0-9]*' | cmp - <(seq 2000)")).ok();
    }
    assert!(bed.run("paddock report --since 1h").ok().contains("5 of 5 runs succeeded"));
}

#[test]
fn the_host_ends_a_late_or_stalled_run_politely_with_the_server_away() {
    let bed = shared();
    let polite = "trap 'echo asked >notes.txt; exit' INT; echo on; while :; do $0; sleep 0.3; done";
    let start = |name: &str, limit: &str, command: &str| {
        let run =
            bed.start_run(name, &format!("--json {limit} {} {command}", shell(polite))).json();
        bed.wait_until(&format!("paddock logs {name} | grep -x on"));
        run
    };
    let late = start("late", "--timeout 1h", "date");
    let quiet = start("quiet", "--stall 1h", "true");
    bed.signal("server", "KILL");

    // An hour passes for the limits that the host has been given.
    let change_limit = |run: &Value, limit: &str, value: Value| {
        bed.change_hosts_limit(run["session"].as_str().unwrap(), limit, value)
    };
    bed.kill_host_agent();
    let deadline = change_limit(&late, "deadline", json!(Utc::now()));
    let left = serde_json::from_value::<DateTime<Utc>>(deadline).unwrap() - Utc::now();
    assert!((30..60).contains(&left.num_minutes()), "{left}");
    assert_eq!(change_limit(&quiet, "stall_seconds", json!(1)), 3600);
    bed.start_host("");
    for run in [late, quiet] {
        bed.wait_until(&format!("test -d up/host/store/sessions/{}/saved", run["session"]));
    }
    bed.up();
    for (name, outcome) in [("late", "timed_out"), ("quiet", "stalled")] {
        bed.report(name, outcome);
        assert!(bed.run(&format!("paddock diff {name}")).ok().contains("+asked"));
    }
}

#[test]
fn work_is_saved_as_it_goes_and_on_a_cancel_a_delete_or_a_reboot() {
    let bed = shared();
    let stubborn =
        shell("trap '' INT TERM; echo half >>notes.txt; test $(wc -l <notes.txt) = 3 || sleep 999");
    bed.start_run("stubborn", &format!("--save-every 1s {stubborn}")).ok();
    bed.wait_until(
        "cd web; paddock pull stubborn && git show agent/stubborn:notes.txt | grep half",
    );
    assert_eq!(bed.ssh("stubborn", "git -C repo status --porcelain").ok(), " M notes.txt");
    bed.background("cancel", "paddock cancel stubborn");

    bed.start_run("removed", &shell("echo kept >notes.txt; echo on; sleep 999")).ok();
    bed.wait_until("paddock logs removed | grep -x on");
    bed.run("paddock rm removed").ok();
    bed.report("removed", "cancelled");
    assert!(bed.run("paddock diff removed").ok().contains("+kept"));
    bed.report("stubborn", "cancelled");

    let run = bed.start_run("rebooted", &format!("--json {}", shell("echo half >>notes.txt; sync; echo on; test $(wc -l <notes.txt) = 3 || sleep 999"))).json();
    bed.wait_until("paddock logs rebooted | grep -x on");
    bed.kill_host_agent();
    bed.run(&format!(
        "kill -KILL {}",
        bed.pid_on_host(&format!("store/sessions/{}/run/process.json", run["session"]))
    ))
    .ok();
    bed.restart_host_agent();
    assert_eq!(bed.report("rebooted", "interrupted")["diffstat"]["insertions"], 1);
    for name in ["rebooted", "stubborn"] {
        bed.run(&format!("paddock continue {name}")).ok();
        assert_eq!(bed.report(name, "succeeded")["diffstat"]["insertions"], 2);
    }
    assert_eq!(
        bed.run("cd web; paddock pull stubborn >/dev/null; git show agent/stubborn:notes.txt").ok(),
        "old\nhalf\nhalf"
    );
}

#[test]
fn the_empty_files_that_a_loss_of_power_leaves_in_git_do_not_cost_the_save() {
    let bed = shared();
    let leave_remains = shell(
        "echo kept >notes.txt; blob=.git/objects/$(git hash-object notes.txt | sed 's|..|&/|'); \
         mkdir -p ${blob%/*}; touch $blob .git/refs/heads/empty .git/index.lock",
    );
    bed.start_run("cut", &leave_remains).ok();
    bed.report("cut", "succeeded");
    let pull = "cd web; paddock pull cut >/dev/null; git show agent/cut:notes.txt";
    assert_eq!(bed.run(pull).ok(), "kept");
}

#[test]
fn a_run_that_must_wait_for_room_is_said_to_be_queued() {
    let bed = shared();
    bed.run("paddock create first --cpus 30; paddock create second --cpus 30").ok();
    let started = bed.run("paddock run night --repo github.com/acme/web --cpus 30 -- true");
    assert!(started.stderr.contains("is queued"), "{started:#?}");
    bed.run("paddock cancel night").ok();
    assert_eq!(bed.report("night", "cancelled")["session"], Value::Null);
}

#[test]
fn a_project_file_sends_a_local_repository_and_a_prepared_one_skips_the_set_up() {
    let bed = shared();
    let file = "\u{feff}repo = '.'\r\nsetup = 'echo once >>~/set-up'\r\ntimeout = ' 1h'\r\nenv = { WHO = 'file' }\r\n";
    bed.write("web/paddock.toml", file);
    let show = shell("cat - ~/set-up notes.txt; echo $WHO");
    let hostile = "--prompt '--help $(touch pwned) `id`\n'";
    bed.run(&format!("cd web; echo local >notes.txt; git commit -qam Local; paddock run first --keep-prepared ready {hostile} {show}")).ok();
    bed.report("first", "succeeded");
    assert!(
        bed.run("paddock logs first")
            .ok()
            .ends_with("--help $(touch pwned) `id`\nonce\nlocal\nfile")
    );
    bed.run("paddock diff first").fails_with(&["changed nothing"]);

    bed.run(&format!("cd web; paddock rm first; echo newer >notes.txt; git commit -qam Newer; paddock run second --from ready --env WHO=flag {show}")).ok();
    bed.report("second", "succeeded");
    assert!(bed.run("paddock logs second").ok().ends_with("agent\nonce\nnewer\nflag"));
    bed.run("cd web; echo 'chek = 1' >paddock.toml; paddock run -- true")
        .fails_with(&["paddock.toml", "Did you mean `check`"]);
}

#[test]
fn a_webhook_arrives_over_tls_with_a_signature_that_openssl_confirms() {
    let bed = testbed();
    let secret = bed.run("paddock webhook set hook https://www.origin.test/app/hook").ok();
    bed.run("paddock webhook set chat https://www.origin.test/app/chat --slack").ok();
    let delivered = |path: &str, text: &str| {
        let look = || {
            bed.read("seen.log")
                .lines()
                .find(|line| line.contains(path) && line.contains(text))
                .map(String::from)
        };
        serde_json::from_str::<Value>(&eventually(look, Option::is_some).unwrap()).unwrap()
    };
    bed.start_run("night", "-- true").ok();
    let to_slack = delivered("/app/chat", "night succeeded");
    assert!(to_slack["body"].as_str().unwrap().contains(r#""unfurl_links":false"#));
    bed.run("paddock webhook ls | grep 'hook.*www.origin.test'").ok();
    let Value::Object(seen) = delivered("/app/hook", "run.ended") else { panic!() };
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let header = |name: &str| text(&seen["headers"][format!("webhook-{name}")]);
    bed.write(
        "signed",
        format!("{}.{}.{}", header("id"), header("timestamp"), text(&seen["body"])),
    );
    let key =
        format!("$(echo {} | base64 -d | od -An -tx1 | tr -d ' \\n')", &secret["whsec_".len()..]);
    let signature = bed
        .run(&format!(
            "openssl mac -digest SHA256 -macopt hexkey:{key} -binary -in signed HMAC | base64"
        ))
        .ok();
    assert_eq!(header("signature"), format!("v1,{signature}"));
}

#[test]
fn a_runs_branch_is_saved_while_another_is_checked_out_and_outlives_its_host() {
    let bed = testbed();
    let work = "git checkout -qb elsewhere; git checkout -q -; echo saved >notes.txt; git commit -qam Edit; git checkout -q elsewhere; sleep 999";
    bed.start_run("lost", &format!("--save-every 1s {}", shell(work))).ok();
    bed.wait_until("cd web; paddock pull lost && git show agent/lost:notes.txt | grep saved");
    bed.kill_host_agent();
    bed.run("paddock rm --force lost && paddock pull lost --bundle kept").ok();
}
