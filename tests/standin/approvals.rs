//! Requests that wait for a person, through the real proxy.

use paddock_tests::{Testbed, eventually, quote};
use serde_json::json;

/// Starts a script in the session `web`. Its output, and then its status, go to `NAME.log`.
fn start(bed: &Testbed, name: &str, script: &str) {
    bed.background(
        name,
        &format!("ssh web@gateway {}", quote(&format!("{script}; echo status=$?"))),
    );
}

fn output(bed: &Testbed, name: &str) -> String {
    bed.wait_for_text(&format!("{name}.log"), "status=")
}

fn arrivals(bed: &Testbed, path: &str) -> usize {
    bed.read("seen.log").matches(&format!("\"path\": \"{path}\"")).count()
}

#[test]
fn nothing_leaves_before_a_yes_and_a_yes_is_for_one_request() {
    let bed = Testbed::shared();
    bed.start_origins();
    bed.create_session("web", "--ask '*.origin.test'");
    let post = "curl -sS https://asked.origin.test/app/order -d";
    start(
        &bed,
        "copies",
        &format!("for n in 1 2 3; do {post} two & done; dig +short TXT asked.origin.test; wait"),
    );
    let asked = &bed.questions("web", 1)[0];
    assert_eq!(asked["what"], "POST asked.origin.test/app/order");
    assert!(asked["session"] == "web" && asked["subject"]["body"]["start"] == "two", "{asked:#}");
    bed.wait_until("[ $(paddock audit web --kind connect --json | grep -c '\"asked\"') = 3 ]");
    assert!(!bed.internet_log().contains("asked.origin.test"));

    bed.answer("web", "approve");
    assert_eq!(output(&bed, "copies").matches("another copy of it has been sent").count(), 2);
    assert_eq!(arrivals(&bed, "/app/order"), 1);
    bed.event("web", json!({"kind": "approval", "action": "used"}));
    let time_of = |event| {
        bed.event("web", event)["time"]
            .as_str()
            .unwrap()
            .parse::<chrono::DateTime<chrono::Utc>>()
            .unwrap()
    };
    let approved = time_of(json!({"kind": "approval", "action": "approved"}));
    for kind in ["connect", "http"] {
        assert!(time_of(json!({"kind": kind, "verdict": "allowed"})) > approved, "{kind}");
    }

    start(&bed, "denied", "curl -sS https://denied.origin.test/");
    bed.questions("web", 1);
    bed.run("paddock deny web denied.origin.test").ok();
    let denied = output(&bed, "denied");
    assert!(denied.contains("by its rule deny = denied.origin.test"), "{denied}");
    bed.questions("web", 0);

    // A client that has given up uses no yes, and another body does not use its retry's.
    bed.ssh("web", &format!("{post} two --max-time 1")).fails_with(&["timed out"]);
    bed.event("web", json!({"kind": "http", "verdict": "asked"}));
    bed.answer("web", "approve");
    start(&bed, "other", &format!("{post} thousand"));
    bed.answer("web", "refuse --reason 'Order two'");
    assert!(output(&bed, "other").contains("admin has refused it, and says: Order two"));
    assert!(bed.ssh("web", &format!("{post} thousand")).ok().contains("Order two"));
    assert_eq!(arrivals(&bed, "/app/order"), 1);
    bed.ssh("web", &format!("{post} two --fail")).ok();
    assert_eq!(arrivals(&bed, "/app/order"), 2);

    start(&bed, "always", &format!("{post} three --fail && {post} four --fail"));
    assert_eq!(bed.answer("web", "approve --always")["always"], json!(["asked.origin.test"]));
    assert!(output(&bed, "always").contains("status=0") && arrivals(&bed, "/app/order") == 4);
    let own_answer =
        format!("curl -sS https://asked.origin.test/v1/approvals/{}/approve -d {{}}", asked["id"]);
    assert!(bed.ssh("web", &own_answer).ok().contains("only a person answers"));
}

#[test]
fn a_push_and_a_plain_connection_wait_and_questions_are_limited_and_expire() {
    let bed = Testbed::shared();
    bed.start_providers();
    let policy = "ask = ['*']\n[[git]]\nrepo = 'github.com/acme/web'\npush = ['agent/*']\nask = ['release/*']";
    bed.write("policy.toml", policy);
    bed.create_session("web", "--policy policy.toml --secret github");
    let commit = "git clone -q https://github.com/acme/web; cd web; git commit -qm A --allow-empty; git rev-parse HEAD";
    let commit = bed.ssh("web", &format!("{commit}; git push -q origin HEAD:agent/a")).ok();
    let branches =
        || bed.run("git -C repos/acme/web.git branch --format='%(refname:short)' | xargs").ok();
    start(&bed, "push", "cd web; git push origin HEAD:agent/b HEAD:release/1");
    bed.questions("web", 1);
    assert!(
        bed.run("paddock approvals")
            .ok()
            .contains(&format!("create refs/heads/release/1 at {commit}"))
    );
    assert_eq!(branches(), "agent/a main");
    bed.answer("web", "approve");
    assert!(output(&bed, "push").contains("status=0"));
    assert_eq!(branches(), "agent/a agent/b main release/1");
    start(&bed, "delete", "cd web; git push origin :release/1");
    assert!(
        bed.answer("web", "refuse --reason Keep")["what"]
            .to_string()
            .contains("DELETE refs/heads/release/1")
    );
    assert!(output(&bed, "delete").contains("says: Keep") && branches().contains("release/1"));

    start(
        &bed,
        "raw",
        r"exec 3<>/dev/tcp/raw.origin.test/8080; printf '\0\1\n' >&3; head -n 1 <&3",
    );
    assert_eq!(bed.questions("web", 1)[0]["what"], "a connection to raw.origin.test:8080");
    assert!(!bed.internet_log().contains("raw.origin.test"));
    bed.answer("web", "approve");
    assert!(output(&bed, "raw").contains("400 Bad Request"));

    bed.ssh(
        "web",
        "for n in $(seq 16); do curl -s --max-time 2 http://many.origin.test/$n & done; wait",
    )
    .ok();
    bed.questions("web", 16);
    assert!(
        bed.ssh("web", "curl -s http://many.origin.test/17")
            .ok()
            .contains("16 other requests are waiting")
    );

    bed.write("brief.toml", "ask = ['*']\nask_timeout = '2s'");
    bed.create_session("brief", "--policy brief.toml");
    assert!(
        bed.ssh("brief", "curl -s https://late.origin.test/")
            .ok()
            .contains("nobody approved it in time")
    );
    bed.event("brief", json!({"kind": "approval", "action": "expired"}));
}

#[test]
fn a_run_that_waits_for_an_answer_goes_to_sleep_and_has_not_stalled() {
    let bed = Testbed::standin();
    bed.start_providers();
    bed.start_run("night", "--ask '*' --stall 20s -- curl -s asked.origin.test/app/order").ok();
    bed.wait_for_state("night", "paused");
    bed.run("paddock diff night").fails_with(&["waits for a person's approval"]);
}

#[test]
fn a_suggested_policy_allows_nothing_that_the_session_would_ask_about() {
    let bed = Testbed::shared();
    bed.start_origins();
    bed.write(
        "policy.toml",
        "[[http]]\ndestination = 'asked.origin.test'\nmethods = ['POST']\nask = true",
    );
    bed.create_session("web", "--policy policy.toml");
    let url = "https://asked.origin.test/app/order";
    start(&bed, "twice", &format!("curl -sSf {url} -d one {url}"));
    let rule = &bed.answer("web", "approve --always")["always"][0];
    assert!(output(&bed, "twice").contains("status=0"));
    bed.wait_until("[ $(paddock audit web --kind http | grep -c allowed) = 2 ]");
    bed.run(&format!(
        "paddock allow web {} --undo; paddock policy suggest web >again.toml",
        rule.as_str().unwrap()
    ))
    .ok();
    assert_eq!(
        bed.run(&format!("paddock policy check again.toml {url} -X POST --json || true")).json()["verdict"],
        "asked"
    );
}

#[test]
fn no_restart_grants_forgets_or_repeats_anything() {
    let bed = Testbed::standin();
    bed.start_origins();
    let session = bed.create_session("web", "--ask '*'");
    let post = "curl -sSf https://asked.origin.test/app/order -d two";
    let kill_proxy =
        || bed.run(&format!("kill -KILL {}", bed.pid_on_host("egress-process.json"))).ok();
    let outer = bed.pid_on_host(&format!("store/sessions/{session}/run/process.json"));
    bed.signal("server", "KILL");
    // With no server there is no way into the guest, so this machine's curl stands in its network.
    bed.run(&format!("nsenter -t $(pgrep -P {outer}) -n {post} --insecure --max-time 2"))
        .fails_with(&["timed out"]);
    let logbook = bed.wait_until("grep -h asked.origin.test up/host/egress/logbooks/*.json");
    kill_proxy();
    bed.kill_host_agent();
    bed.start_host("");
    bed.up();
    bed.wait_for_host();
    let id = bed.questions("web", 1)[0]["id"].to_string();
    assert!(logbook.contains(&id) && arrivals(&bed, "/app/order") == 0);

    // The server cannot hear that the yes has been used, so only the host's own record keeps it from being used again.

    bed.run(&format!("paddock approve {id}")).ok();
    bed.wait_until("grep -q '\"yes\"' up/host/sessions/*/intent.json");
    bed.sql("alter table approvals add constraint unheard check (not is_delivered)");
    bed.ssh("web", post).ok();
    kill_proxy();
    bed.ssh("web", &format!("setsid -f sh -c 'until {post}; do sleep 0.2; done' >out 2>&1")).ok();
    bed.wait_until("grep -h 'waiting\":\\[{' up/host/egress/logbooks/*.json");
    bed.sql("alter table approvals drop constraint unheard");
    assert_ne!(bed.questions("web", 1)[0]["id"].to_string(), id);
    assert_eq!(arrivals(&bed, "/app/order"), 1);
}

#[test]
fn a_person_answers_from_a_phone_and_a_guests_text_stays_text() {
    let bed = Testbed::shared();
    bed.start_origins();
    bed.create_session("web", "--ask '*'");
    for (count, name) in (1..).zip(["first", "second", "third"]) {
        let body = r"$'<img src=x onerror=alert(1)>\xe2\x80\xae\e[2J\nid  forged'";
        start(&bed, name, &format!("curl -sS https://asked.origin.test/app/{name} -d {body}"));
        bed.questions("web", count);
    }
    let listed = bed.run("paddock approvals").ok();
    assert!(!listed.contains(['\x1b', '\u{202e}']) && !listed.contains("\nid  forged"), "{listed}");
    bed.browse("approvals");
    assert!(output(&bed, "second").contains("Not from a phone"));
    eventually(
        || ["first", "second", "third"].map(|name| arrivals(&bed, &format!("/app/{name}"))),
        |it| *it == [1, 0, 1],
    );
    assert!(bed.run("paddock show web").ok().contains("asked.origin.test"));
}
