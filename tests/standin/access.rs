//! Who may do what, over HTTP, SSH and the host link.

use paddock_tests::{SITE, Testbed};
use serde_json::{Value, json};

#[test]
fn another_teams_session_is_indistinguishable_from_none() {
    let bed = Testbed::standin();
    bed.run("paddock team create other").ok();
    let (token, as_outsider) = bed.add_user("outsider", "other", "owner");
    let probe = |reference: &str| {
        let mut answers = Vec::new();
        for (method, route) in [("GET", ""), ("DELETE", ""), ("POST", "/exec"), ("GET", "/exec")] {
            let path = format!("/v1/sessions/{reference}{route}");
            let body = if method == "POST" { r#"-d '{"argv": ["true"]}'"# } else { "" };
            answers.push(format!("{:?}", bed.api(&token, method, &path, body)));
        }
        answers.push(format!(
            "{:?}",
            bed.api(&token, "GET", &format!("/v1/events?session={reference}"), "")
        ));
        assert!(answers.iter().all(|answer| answer.starts_with("(404")), "{answers:#?}");
        let ssh = bed.run(&format!("ssh {reference}@outsider-gateway true"));
        assert_eq!(ssh.status, 255);
        (answers.join("\n") + &ssh.stdout + &ssh.stderr).replace(reference, "IT")
    };
    let missing = probe("secret");
    let id = bed.create_session("secret", "");
    for reference in ["secret", "secret.default", &id] {
        assert_eq!(probe(reference), missing);
    }
    assert_eq!(bed.run(&format!("{as_outsider} paddock ls --json")).json(), json!([]));
    assert!(!bed.run(&format!("{as_outsider} paddock audit --json")).ok().contains(&id));
    bed.run(&format!("{as_outsider} paddock create --team default"))
        .fails_with(&["there is no team default"]);

    // The other team may use the same name, and each team then reaches its own session.
    bed.run(&format!("{as_outsider} paddock create secret --env WHOSE=theirs")).ok();
    assert_eq!(bed.run("ssh secret@outsider-gateway 'echo $WHOSE'").ok(), "theirs");
    assert_eq!(bed.ssh("secret", "echo $WHOSE").ok(), "");
    bed.run("paddock team add default outsider").ok();
    bed.run("ssh secret@outsider-gateway true").fails_with(&["secret.default", "secret.other"]);
}

#[test]
fn only_a_registered_key_logs_in() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    bed.run("for n in $(seq 20); do ssh-keygen -q -t ed25519 -N '' -f key$n; done; ssh-keygen -q -t rsa -N '' -f rsa").ok();
    let with = |keys: &str| {
        bed.run(&format!("ssh -F /dev/null -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -p 2222 {keys} s@127.0.0.1 true"))
    };
    let twenty = "$(seq -f '-i key%g' 20)";
    with(twenty).fails_with(&["Permission denied (publickey)"]);
    bed.run("paddock key add key20").fails_with(&["private key", ".pub"]);
    bed.write(
        "windows.pub",
        format!("\u{feff} {} \r\n", bed.read("key20.pub").trim().replace(' ', "  ")),
    );
    let key = bed.run("paddock key add windows.pub --json").json();
    with(twenty).ok();
    bed.event(
        "s",
        json!({"kind": "ssh", "action": "login", "actor": "admin", "key": key["fingerprint"]}),
    );
    bed.run("paddock key add rsa.pub").ok();
    with("-i rsa").ok();

    let (_, as_other) = bed.add_user("other", "default", "member");
    bed.run(&format!("{as_other} paddock key add key20.pub")).fails_with(&["another user"]);
    bed.run(&format!("paddock key rm {}", key["id"])).ok();
    with(twenty).fails_with(&["Permission denied (publickey)"]);
}

#[test]
fn a_short_lived_token_grants_nothing_lasting_and_dies_with_its_key() {
    let bed = Testbed::standin();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let key = bed.run("paddock token create ci --expires 1h --json").json();
    let jwt = text(&bed.api(&text(&key["secret"]), "POST", "/v1/access-tokens", "").1["token"]);
    assert_eq!(bed.api(&jwt, "GET", "/v1/me", "").1["name"], "admin");
    for (path, body) in [
        ("/v1/access-tokens", "{}"),
        ("/v1/tokens", r#"{"name": "x"}"#),
        ("/v1/keys", r#"{"public_key": ""}"#),
    ] {
        assert_eq!(bed.api(&jwt, "POST", path, &format!("-d '{body}'")).0, 403, "{path}");
    }
    let child = bed.api(&text(&key["secret"]), "POST", "/v1/tokens", r#"-d '{"name": "child"}'"#).1;
    assert_eq!(text(&child["expires_at"])[..19], text(&key["expires_at"])[..19]);

    bed.run(&format!("paddock token rm {}", key["id"])).ok();
    assert_eq!(bed.api(&jwt, "GET", "/v1/me", "").0, 401);
    bed.run("paddock user create visitor").ok();
    let brief = bed.run("paddock token create brief --user visitor --expires 1h").ok();
    bed.run(&format!("PADDOCK_TOKEN={brief} paddock ssh-config --alias visit")).ok();
    bed.run("ssh s@visit true").fails_with(&["no session"]);
    // An hour passes for whatever expires.
    for table in ["api_keys", "ssh_keys"] {
        bed.sql(&format!("update {table} set expires_at = expires_at - interval '1 hour'"));
    }
    assert_eq!(bed.api(&brief, "GET", "/v1/me", "").0, 401);
    bed.run("ssh s@visit true").fails_with(&["Permission denied"]);
    assert!(
        !bed.run("pg_dump -h $PADDOCK_DIR/postgres -U paddock postgres").ok().contains(&brief[4..])
    );
}

#[test]
fn an_enrolment_token_works_once() {
    let bed = Testbed::standin();
    let token = bed.run("paddock host token").ok();
    let enrol = |digit: &str| {
        let id = format!("00000000-0000-4000-8000-00000000000{digit}");
        let body = json!({"id": id, "name": format!("host{digit}"), "secret": digit.repeat(64)});
        bed.api(&token, "POST", "/v1/hosts", &format!("-d '{body}'")).0
    };
    assert_eq!((enrol("1"), enrol("2")), (204, 401));
    assert_eq!(bed.api(&"1".repeat(64), "GET", "/v1/sessions", "").0, 401);
}

#[test]
fn a_host_cannot_speak_for_the_server_or_of_another_hosts_session() {
    let bed = Testbed::standin();
    let [own, foreign] = ["own", "foreign"].map(|name| bed.create_session(name, ""));
    bed.event("foreign", json!({"action": "started"}));
    let elsewhere = format!(
        "with other as (insert into hosts (id, name, secret_hash) values (gen_random_uuid(), 'other', '') returning id)
         update session_facts set host_id = other.id from other where session_id = '{foreign}'"
    );
    bed.sql(&elsewhere);
    let line = |session: &str, source, reason| {
        let detail = json!({"kind": "gap", "reason": reason});
        format!(
            "{}\n",
            json!({"session": session, "time": "2030-01-01T00:00:00Z", "source": source, "detail": detail})
        )
    };
    let lines = [
        line(&foreign, "host", "forged"),
        line(&own, "server", "forged"),
        line(&own, "host", "true\0"),
    ];
    bed.write("lines", lines.concat());
    bed.on_host("cat $TESTBED/lines >>$(ls spool/* | tail -n 1)").ok();
    bed.event("own", json!({"reason": "true\\x00"}));
    assert!(!bed.run("paddock audit").ok().contains("forged"));
}

#[test]
fn off_loopback_there_is_only_tls_and_a_pin_is_enforced() {
    let bed = Testbed::standin();
    let said = bed.run("paddock up --no-host --listen 0.0.0.0").ok();
    let fingerprint = said.split_whitespace().last().unwrap();
    bed.on_internet(&format!("curl -s --fail-with-body http://{SITE}:7420/v1/openapi.json"))
        .fails_with(&["tls_required"]);

    let login = |arguments: &str| {
        let alone = "token=$PADDOCK_TOKEN; unset PADDOCK_URL PADDOCK_TOKEN; export XDG_CONFIG_HOME=$TESTBED/remote";
        bed.on_internet(&format!(
            "{alone}; echo $token | paddock login {arguments} && paddock user show"
        ))
    };
    login(&format!("http://{SITE}:7420")).fails_with(&["not encrypted"]);
    login(&format!("{SITE}:7420")).fails_with(&["certificate", "--fingerprint"]);
    login(&format!("{SITE}:7420 --fingerprint {}", "0".repeat(64))).fails_with(&["not the pinned"]);
    assert!(login(&format!("{SITE}:7420 --fingerprint {fingerprint}")).ok().contains("admin"));
    assert_eq!(bed.run("stat -c %a remote/paddock/login.toml").ok(), "600");
    bed.run(&format!("PADDOCK_TOKEN= PADDOCK_URL=https://{SITE}:1 paddock ls"))
        .fails_with(&["no token for PADDOCK_URL"]);
}
