//! Who may do what, over HTTP and SSH.

use paddock_tests::{SITE, Testbed};
use serde_json::json;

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
fn an_ssh_key_expires_with_the_token_that_added_it_and_no_token_is_stored() {
    let bed = Testbed::standin();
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
fn an_idle_connection_ends_when_the_clock_passes_its_keys_expiry() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    bed.hold_idle_connection("s");
    // No trigger fires for a replica, just as none fires when time passes.
    bed.sql("set session_replication_role = replica; update ssh_keys set expires_at = now()");
    bed.wait_for_text("idle.log", "ended");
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
    bed.run("PADDOCK_TOKEN= paddock ls").fails_with(&["PADDOCK_TOKEN is empty"]);
    bed.run(&format!("env -u PADDOCK_TOKEN PADDOCK_URL=https://{SITE}:1 paddock ls"))
        .fails_with(&["no token for PADDOCK_URL"]);
}
