//! Secrets: what a destination gets, and what a guest never does.

mod downloads;
mod renewal;

use paddock_tests::{Lease, Testbed, eventually};
use serde_json::json;

const REAL: &str = "sk-real/value+0123456789";
const BEARER: &str = r#"-H "Authorization: Bearer $TOKEN""#;

/// A testbed with the session `s`, with the secret `api` in `$TOKEN`.
fn with_secret(flags: &str) -> Lease {
    let bed = Testbed::shared();
    bed.start_origins();
    let to = "--to api.origin.test --to api.origin.test:8443 --to api.origin.test:8002 --to api.origin.test:8003 --to wrong-name.test";
    bed.run(&format!("printf ' {REAL}\\r\\n' | paddock secret set api {to} --env TOKEN")).ok();
    bed.create_session("s", &format!("--secret api {flags}"));
    bed
}

fn curl(bed: &Testbed, arguments: &str) -> paddock_tests::Outcome {
    bed.ssh("s", &format!("curl -sS --fail-with-body {arguments}"))
}

#[test]
fn the_value_goes_only_in_its_declared_place_and_only_to_its_destination() {
    let bed = with_secret("--allow other.origin.test");
    let placeholder = bed.ssh("s", "echo $TOKEN").ok();
    assert!(placeholder.starts_with("sk-") && !placeholder.contains("real"));
    let seen = |arguments: &str| {
        curl(&bed, arguments).ok();
        bed.last_request()
    };

    let request = seen(&format!(
        r#"{BEARER} -H "X-Note: $TOKEN" -b stolen=1 "https://api.origin.test/app/$TOKEN?q=$TOKEN""#
    ));
    assert_eq!(request["headers"]["authorization"], format!("Bearer {REAL}"));
    assert_eq!(
        (request.to_string().matches(REAL).count(), &request["headers"]["cookie"]),
        (1, &json!(null))
    );
    bed.event("s", json!({"kind": "http", "method": "GET", "status": 200, "secrets": ["api"], "path": format!("/app/{placeholder}?q=REDACTED")}));
    for (login, real) in [("me:$TOKEN", format!("me:{REAL}")), ("$TOKEN:", format!("{REAL}:"))] {
        let expected = bed.run(&format!("printf %s '{real}' | base64")).ok();
        assert_eq!(
            seen(&format!("-u {login} https://api.origin.test/app/"))["headers"]["authorization"],
            format!("Basic {expected}")
        );
    }
    for host in ["api", "other"] {
        let request = seen(&format!(r#"--data-binary "$(env)" https://{host}.origin.test/app/"#));
        assert!(
            request["body"].as_str().unwrap().contains(&format!("TOKEN={placeholder}"))
                && !request.to_string().contains(REAL)
        );
    }
    let request = seen(&format!(
        "{BEARER} --location-trusted https://api.origin.test/app/redirect/other.origin.test"
    ));
    assert_eq!(
        (&request["path"], &request["headers"]["authorization"]),
        (&json!("/app/landed"), &json!(format!("Bearer {placeholder}")))
    );

    let before = bed.read("seen.log");
    curl(&bed, &format!("{BEARER} http://api.origin.test/app/")).fails_with(&["only over https"]);
    curl(&bed, &format!("{BEARER} https://wrong-name.test/app/"))
        .fails_with(&["502", "certificate not valid for name"]);
    for version in ["--http1.1", "--http2"] {
        curl(
            &bed,
            &format!(
                "{BEARER} {version} -H 'Host: other.origin.test' https://api.origin.test/app/"
            ),
        )
        .fails_with(&["403", "instead"]);
    }
    for foreign in [
        "-H 'Authorization: Bearer theirs'",
        "-H 'X-Api-Key: theirs'",
        "-u a:b",
        "--url-query access_token=theirs",
        "--url-query token=theirs -d code",
    ] {
        curl(&bed, &format!("{foreign} https://api.origin.test/app/")).fails_with(&[
            "403",
            "not granted",
            "$TOKEN",
        ]);
    }
    assert_eq!(bed.read("seen.log"), before);

    bed.run(&format!("echo '{REAL}' | paddock secret set maps --to maps.origin.test --env MAPS --query key; paddock secret grant s maps")).ok();
    let echo = curl(&bed, r#""https://maps.origin.test/app/?a=%2B&key=$MAPS""#).ok();
    assert_eq!(bed.last_request()["path"], "/app/?a=%2B&key=sk-real%2Fvalue%2B0123456789");
    assert!(!echo.contains("real"), "{echo}");
}

#[test]
fn an_echoed_value_becomes_the_placeholder_again() {
    let bed = with_secret("");
    let placeholder = bed.ssh("s", "echo $TOKEN").ok();
    for route in ["", "gzip"] {
        let echo = curl(
            &bed,
            &format!(
                "{BEARER} --include --compressed --range 0-9 https://api.origin.test/app/{route}"
            ),
        )
        .ok();
        assert!(
            echo.contains(&format!(r#""authorization": "Bearer {placeholder}""#))
                && !echo.contains("real"),
            "{echo}"
        );
        assert_eq!(bed.last_request()["headers"]["accept-encoding"], "identity");
    }
    let as_sent = bed.ssh("s", "printf me:$TOKEN | base64 -w 0").ok();
    assert!(curl(&bed, "-u me:$TOKEN https://api.origin.test/app/").ok().contains(&as_sent));
    let large = curl(&bed, &format!("{BEARER} https://api.origin.test/app/large")).ok();
    assert!(large.contains(&placeholder[..REAL.len()]) && !large.contains("real"));
    curl(&bed, &format!("{BEARER} https://api.origin.test/app/brotli"))
        .fails_with(&["compressed its answer"]);
}

#[test]
fn bytes_versions_and_streams_pass_through_interception() {
    let bed = with_secret("");
    for (flag, port, protocol) in [
        ("--http1.1", 443, "HTTP/2.0"),
        ("--http2", 443, "HTTP/2.0"),
        ("--http2", 8443, "HTTP/1.1"),
        ("--http1.1", 8443, "HTTP/1.1"),
    ] {
        let url = format!("https://api.origin.test:{port}");
        let version = flag.trim_start_matches("--http");
        let fetch = || {
            assert_eq!(curl(&bed, &format!("{BEARER} {flag} -o /dev/null -w %{{http_version}} '{url}/app/@scope%2Fa%2Fb?x=%2B'")).ok(), version);
            bed.last_request()
        };
        let first = fetch();
        let second = fetch();
        assert_eq!(
            (&first["path"], &first["headers"]["x-protocol"]),
            (&json!("/app/@scope%2Fa%2Fb?x=%2B"), &json!(protocol))
        );
        assert_eq!(
            first["headers"]["x-connection"], second["headers"]["x-connection"],
            "the upstream connection is not reused"
        );
        let both_ways = format!(
            "head -c 5M /dev/urandom >sent; fetch='curl -sSf {flag} {url}/files/it'; $fetch -T - <sent && $fetch | cmp - sent && $fetch -I | grep -i length"
        );
        assert_eq!(bed.ssh("s", &both_ways).ok().to_lowercase(), "content-length: 5242880");
    }

    bed.background(
        "events",
        &format!("ssh s@gateway 'curl -sSN {BEARER} https://api.origin.test/app/events'"),
    );
    assert!(!bed.wait_for_text("events.log", "}\n\n").contains("real"));
    bed.write("second-event", "");
    bed.wait_for_text("events.log", "data: second");

    bed.write("streams.py", include_str!("streams.py"));
    let masked = &bed.ssh("s", "echo $TOKEN").ok()[..REAL.len()];
    let answers = ["one", "two", "three", "four"]
        .map(|word| format!("{word}, with a real key: True, Bearer {masked}\n"))
        .concat();
    assert_eq!(bed.as_guest("s", "/usr/bin/python3 streams.py").ok(), answers + "[] OK True");

    let strict = "python3 -c 'import urllib.request as it; it.urlopen(\"https://api.origin.test\")' && sudo curl -sSf https://api.origin.test
        openssl s_client -connect api.origin.test:443 -showcerts </dev/null >chain 2>/dev/null; openssl verify -x509_strict -purpose sslserver -untrusted chain chain";
    assert!(bed.ssh("s", strict).ok().ends_with("chain: OK"));
}

#[test]
fn a_kept_alive_connection_follows_rotation_and_revocation() {
    let bed = with_secret("");
    bed.write("kept_alive.py", include_str!("kept_alive.py"));
    bed.run("scp kept_alive.py s@gateway:; mkfifo hosts").ok();
    let connect = || bed.background("client", "ssh s@gateway python3 kept_alive.py <>hosts");
    let ask = |host: &str| {
        let before = bed.read("client.log").len();
        bed.run(&format!("echo {host} >hosts")).ok();
        eventually(|| bed.read("client.log"), |log| log.len() > before && log.ends_with('\n'))
            .split_off(before)
    };
    connect();
    assert!(ask("api.origin.test").starts_with("200"));
    assert!(ask("other.origin.test").starts_with("403"));

    bed.run("kill $(cat client.pid)").ok();
    connect();
    ask("api.origin.test");
    bed.run("echo rotated-value | paddock secret set api && paddock secret rotate-key").ok();
    ask("api.origin.test");
    assert_eq!(bed.last_request()["headers"]["authorization"], "rotated-value");
    bed.run("paddock allow s api.origin.test && paddock secret rm api").ok();
    let refusal = ask("api.origin.test");
    assert!(refusal.starts_with("403") && refusal.contains("revoked"), "{refusal}");
}

#[test]
fn a_placeholder_works_in_its_session_and_its_forks_and_no_restore_brings_it_back() {
    let bed = with_secret("--allow gone.origin.test");
    let placeholder = bed.ssh("s", "echo $TOKEN").ok();
    bed.run("paddock snapshot create s early && paddock fork s child && paddock create copy --from early --allow api.origin.test").ok();
    bed.create_session("stranger", "--secret api");
    let works_in = |session: &str| {
        bed.write("seen.log", "");
        let _ = bed.ssh(
            session,
            &format!("curl -s -H 'Authorization: {placeholder}' https://api.origin.test/app/"),
        );
        bed.read("seen.log").contains(REAL)
    };
    assert_eq!(["s", "child", "copy", "stranger"].map(works_in), [true, true, false, false]);

    bed.run(
        "paddock secret revoke s api && paddock deny s gone.origin.test && paddock restore s early",
    )
    .ok();
    assert_eq!(["s", "child"].map(works_in), [false, true]);
    curl(&bed, "https://gone.origin.test").fails_with(&["does not allow"]);
}

#[test]
fn a_host_that_restarts_without_the_server_has_no_secrets_and_says_so() {
    let bed = with_secret("");
    let fetch = "curl -sS -H \"Authorization: $TOKEN\" -w ' %{http_code}\\n' -o answer https://api.origin.test/app/; head -c 120 answer; echo";
    bed.ssh(
        "s",
        &format!(
            "setsid -f sh -c {} >>log 2>&1",
            paddock_tests::quote(&format!("while sleep 0.2; do {fetch}; done"))
        ),
    )
    .ok();
    let outer =
        bed.on_host("cat store/sessions/*/run/process.json").json()["record"]["pid"].clone();
    let last = |words: &str| {
        bed.wait_until(&format!(
            "tail -n 2 /proc/$(pgrep -P {outer})/root/workspace/log | grep '{words}'"
        ))
    };
    last(" 200");
    bed.signal("server", "KILL");
    bed.kill_host_agent();
    bed.run(&format!("kill -KILL {}", bed.pid_on_host("egress-process.json"))).ok();
    bed.start_host("");
    last("does not have the secret api");
    bed.up();
    last(" 200");
}

#[test]
fn aws_requests_are_signed_again_on_the_host() {
    let bed = Testbed::shared();
    bed.start_origins();
    bed.run("echo one-part | paddock secret set aws --aws --to aws.origin.test")
        .fails_with(&["ACCESS_KEY_ID:SECRET"]);
    bed.run("echo AKIAREALREALREAL:realsecretaccesskey | paddock secret set aws --aws --to aws.origin.test").ok();
    bed.create_session("s", "--secret aws");
    bed.write("aws.py", include_str!("aws.py"));
    assert_eq!(bed.as_guest("s", "/usr/bin/python3 aws.py").ok(), "signed\nsigned");
    bed.as_guest("s", "AWS_ACCESS_KEY_ID=AKIASTRANGER /usr/bin/python3 aws.py")
        .fails_with(&["403"]);
}

#[test]
fn secrets_are_write_only_and_bad_ones_are_refused_without_being_repeated() {
    let bed = Testbed::standin();
    let known = bed.run("echo sk-ant-api03-hidden | paddock secret set Anthropic --json").json();
    assert_eq!(
        (&known["to"], &known["place"]),
        (&json!(["api.anthropic.com"]), &json!({"header": "x-api-key"}))
    );
    bed.create_session("s", "--secret anthropic");
    assert!(bed.ssh("s", "echo $ANTHROPIC_API_KEY").ok().starts_with("sk-ant-api03-"));
    for (command, words) in [
        ("echo hidden | paddock secret set x", "--to"),
        ("printf 'hidden\\nlines' | paddock secret set anthropic", "one line"),
        (
            "echo hidden | paddock secret set x --to a.test --env X --header Host",
            "cannot go in the header",
        ),
        ("paddock secret set anthropic </dev/null", "nothing was given"),
        ("paddock create --secret nothing", "paddock secret set nothing"),
    ] {
        let refused = bed.run(command);
        assert!(!refused.stderr.contains("hidden"));
        refused.fails_with(&[words]);
    }
    let dump = || {
        bed.run("pg_dump -h $PADDOCK_DIR/postgres -U paddock postgres -at secrets | grep anthropic")
            .ok()
    };
    let before = dump();
    bed.run(
        "paddock secret rotate-key; sed -i 1d up/server/secrets.keys; paddock secret rotate-key",
    )
    .ok();
    assert_ne!(dump(), before);
    let everything =
        "paddock secret ls --json; paddock show s --json; paddock audit --json; ssh s@gateway env";
    assert!(!bed.run(everything).ok().contains("hidden"));
}
