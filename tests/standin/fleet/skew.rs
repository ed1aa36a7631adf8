//! A host and a server of different releases, and messages that one of them cannot read.

use paddock_tests::{Testbed, eventually};
use serde_json::{Value, json};

const FETCH: &str = "curl -sSf https://www.origin.test";

/// The keys that 0.1.0 accepts, by the key that holds them. It refuses any other in these places.
const FIRST_RELEASE: [(&[&str], &str); 5] = [
    (
        &["policy", "ceiling"],
        "mode presets allow deny reverse_forwarding foreign_credentials pause_on_gap http git limits ceiling",
    ),
    (&["http"], "destination methods paths"),
    (&["git"], "repo push"),
    (&["limits"], "bandwidth connections"),
    (&["prices"], "destinations models"),
];
const FIRST_RELEASE_PRICE: &str = "input output cache_read cache_write max_input max_output long";

/// Restarts the host, with its link going through `link_tap.py`.
fn tap_link(bed: &Testbed, edits: &str) {
    bed.write("edits", edits);
    bed.write("link_tap.py", include_str!("link_tap.py"));
    bed.background("tap", "python3 link_tap.py");
    bed.write("host.toml", bed.read("host.toml").replace(":7420", ":7430"));
    bed.start_host("");
    bed.wait_for_text("tap.log", "linked");
    bed.wait_for_host();
}

fn assert_link_never_ended(bed: &Testbed) {
    assert_eq!(bed.read("tap.log").trim(), "linked");
}

fn intents_sent(bed: &Testbed) -> Vec<Value> {
    let sent = bed.run("cat to-host.bin").stdout;
    let starts = sent.match_indices(r#"{"desired":"#);
    starts
        .filter_map(|(at, _)| {
            serde_json::Deserializer::from_str(&sent[at..]).into_iter().next()?.ok()
        })
        .collect()
}

fn assert_first_release_reads(holder: &str, value: &Value) {
    let assert_keys = |object: &Value, known: &str| {
        for key in object.as_object().into_iter().flat_map(|fields| fields.keys()) {
            assert!(known.split(' ').any(|it| it == key), "0.1.0 refuses {key} in {holder}");
        }
    };
    if let Some((_, known)) = FIRST_RELEASE.iter().find(|(holders, _)| holders.contains(&holder)) {
        assert_keys(value, known);
    }
    match value {
        Value::Array(items) => items.iter().for_each(|it| assert_first_release_reads(holder, it)),
        Value::Object(models) if holder == "models" => {
            models.values().for_each(|price| assert_keys(price, FIRST_RELEASE_PRICE));
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, field)| assert_first_release_reads(key, field));
        }
        _ => {}
    }
}

#[test]
fn a_host_of_the_first_release_keeps_its_sessions_and_gets_no_new_ones() {
    let bed = Testbed::standin();
    bed.start_providers();
    bed.create_session("s", "--allow www.origin.test --preset anthropic --secret github");
    bed.start_run("night", "--budget 1 -- sleep 999").ok();
    bed.run("paddock pool set base 1").ok();
    tap_link(&bed, r#""(capabilities)": unknown_keys"#);

    let listed = bed.wait_until("paddock host ls | grep 'online, needs upgrade'");
    assert!(listed.starts_with("standin"), "{listed}");
    assert_eq!(bed.run("paddock host ls --json").json()[0]["needs_upgrade"], true);
    bed.run("paddock doctor --no-vm").fails_with(&["needs an upgrade", "standin"]);
    for refused in ["create other", "fork s twin"] {
        bed.run(&format!("paddock {refused}")).fails_with(&["needs an upgrade", "standin"]);
    }
    bed.run("paddock pause s; paddock resume s").ok();
    bed.ssh("s", FETCH).ok();
    bed.run("paddock deny s www.origin.test").ok();
    bed.ssh("s", FETCH).fails_with(&["403"]);
    bed.run("paddock rm s").ok();

    let intents = intents_sent(&bed);
    assert!(intents.iter().any(|intent| intent["desired"]["spec"]["run"].is_object()));
    intents.iter().for_each(|intent| assert_first_release_reads("", intent));
    assert_link_never_ended(&bed);

    bed.write("edits", "");
    bed.start_host("");
    bed.wait_until("paddock create other");
}

#[test]
fn what_cannot_be_read_closes_its_own_session_and_never_the_link() {
    let bed = Testbed::standin();
    bed.start_origins();
    let id = bed.create_session("s", "--allow www.origin.test");
    bed.create_session("bystander", "--allow www.origin.test");
    tap_link(&bed, "");
    let assert_closed = |cause: &str| {
        let is_failed = |session: &Value| {
            session["state"] == "failed"
                && session["detail"].as_str().is_some_and(|detail| detail.contains(cause))
        };
        eventually(|| bed.run("paddock show s --json").json(), is_failed);
        bed.wait_until(&format!("test ! -e up/host/store/sessions/{id}/run"));
        bed.run("paddock ls; paddock allow bystander more.test").ok();
        bed.ssh("bystander", FETCH).ok();
    };
    let repair = || {
        bed.write("edits", "");
        bed.run("paddock start s").ok();
        bed.ssh("s", FETCH).ok();
    };

    bed.write("edits", format!(r#""session":"{id}".*?"(pause_on_gap)" from_version"#));
    bed.run("paddock deny s a.test").ok();
    assert_closed("from_version");
    repair();

    bed.write("edits", format!(r#""session":"{id}".*?"state":"(running)" dancing"#));
    bed.run("paddock deny s b.test").ok();
    assert_closed("dancing");
    repair();

    bed.write("edits", r#""kind":"(dns)" new"#);
    bed.ssh("s", "curl -s http://after.test").ok();
    bed.event("s", json!({"kind": "gap", "reason": "the server cannot read events from its host"}));
    bed.wait_until("paddock audit s | grep 'DENIED  after.test:80'");
    assert_eq!(bed.run("paddock show bystander --json").json()["audit_healthy"], true);
    bed.write("edits", "");

    bed.sql(
        r#"update session_access set policy = policy || '{"telepathy": true}' from sessions where id = session_id and name = 's';
           update sessions set generation = generation + 1 where name = 's';
           select pg_notify('paddock_changes', 'anything')"#,
    );
    assert_closed("cannot read its record");
    bed.run("paddock rm s").ok();
    assert_link_never_ended(&bed);
}
