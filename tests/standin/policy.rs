//! Policies: named, changed while sessions run, and with rules on requests and pushes.

mod reach;

use std::time::Instant;

use paddock_tests::{ORIGIN, SITE, Testbed, eventually, heavy};
use serde_json::{Value, json};

fn statuses(bed: &Testbed, session: &str, requests: &[&str]) -> String {
    let each = requests.iter().map(|request| {
        format!("curl -s -o /dev/null -w '%{{http_code}} ' --path-as-is {request};")
    });
    bed.ssh(session, &each.collect::<String>()).stdout.trim().to_owned()
}

#[test]
fn sessions_follow_a_named_policy_and_a_typo_leaves_the_old_one_in_force() {
    let bed = Testbed::standin();
    bed.write("web.toml", "\u{feff}# Ours\r\nallow = [' HTTPS://A.origin.test/ ']\r\n");
    bed.run("paddock policy set web && paddock policy default web").ok();
    bed.write("own.toml", "allow = ['b.origin.test']");
    bed.create_session("follower", "--allow extra.origin.test");
    bed.create_session("apart", "--policy own.toml");
    let reach = |session| {
        statuses(
            &bed,
            session,
            &["https://a.origin.test", "https://b.origin.test", "https://extra.origin.test"],
        )
    };
    assert_eq!(["follower", "apart"].map(reach), ["200 403 200", "403 200 403"]);

    for (typo, words) in [
        ("mode = 'enforce'\nalow = []", &["line 2", "Did you mean `allow`?"][..]),
        ("presets = ['antropic']", &["line 1", "Did you mean `anthropic`?"]),
        ("[[http]]\ndestination = 'a.test'\npaths = ['v2']", &["line 3", "start with /"]),
        ("presets = ['npm']", &["paddock preset learn npm"]),
        ("limits.connections = 0", &["`connections`"]),
    ] {
        bed.write("web.toml", typo);
        bed.run("paddock policy set web").fails_with(words);
    }
    assert_eq!(reach("follower"), "200 403 200");
    assert_eq!(bed.run("paddock policy set web own.toml").ok(), "web, version 2");
    assert_eq!(reach("follower"), "403 200 200");
    assert!(bed.run("paddock policy show web --version 1").ok().starts_with("# Ours\n"));
    bed.run("paddock policy rm web").fails_with(&["follower follows web"]);

    bed.write("c.toml", "presets = ['openai']\ndeny = ['no.test']\ngit = [{ repo = 'g.test/a/b', push = ['agent/*'] }]");
    let check = |arguments: &str| bed.run(&format!("paddock policy check {arguments}"));
    assert_eq!(
        check("c.toml api.openai.com/v1/models").ok(),
        "allowed, by api.openai.com, of the preset openai"
    );
    assert_eq!(check("web http://b.origin.test").ok(), "allowed, by the rule b.origin.test");
    assert_eq!(
        check("c.toml g.test/a/b --push agent/x").ok(),
        "allowed, by the rule git g.test/a/b"
    );
    check("c.toml g.test/a/b --push main").fails_with(&["denied"]);
    check("c.toml api.openai.com/v1/files").fails_with(&["denied, as the preset openai only"]);
    check("c.toml no.test:22").fails_with(&["denied, by the rule no.test"]);
}

#[test]
fn a_denial_says_what_would_allow_it_and_a_change_cuts_what_it_withdraws() {
    let bed = Testbed::shared();
    bed.start_origins();
    bed.create_session("s", "--allow stays.origin.test");
    let refusal = bed.ssh("s", "for it in 1 2; do curl -s https://www.origin.test:8443; done").ok();
    let advice = refusal.lines().last().unwrap().split_once("run: ").unwrap().1;
    assert_eq!(advice, "paddock allow s www.origin.test:8443");
    let listed = eventually(|| bed.run("paddock denied s").ok(), |listed| listed.contains("\n2 "));
    assert!(listed.lines().count() == 2 && listed.ends_with(advice), "{listed}");
    assert_eq!(
        bed.run(&format!("{advice} && ssh s@gateway curl -sf https://www.origin.test:8443")).ok(),
        format!("www.origin.test at {ORIGIN}")
    );

    let hold = |name: &str, url: &str| {
        bed.background(name, &format!("ssh s@gateway 'curl -sN {url}/app/events; echo ended'"));
        bed.wait_for_text(&format!("{name}.log"), "data: ");
    };
    bed.run(
        "paddock allow s b.origin.test; paddock allow s a.origin.test c.origin.test --passthrough",
    )
    .ok();
    hold("stays", "https://stays.origin.test");
    hold("passed", "https://a.origin.test");
    hold("plain", "http://b.origin.test");
    hold("bound", "https://c.origin.test");
    bed.run("paddock deny s a.origin.test b.origin.test; echo value | paddock secret set c --to c.origin.test --env C; paddock secret grant s c").ok();
    for name in ["passed", "plain", "bound"] {
        bed.wait_for_text(&format!("{name}.log"), "ended");
    }
    hold("intercepted", "https://c.origin.test");
    bed.run("paddock deny s c.origin.test").ok();
    bed.wait_for_text("intercepted.log", "ended");
    bed.write("second-event", "");
    bed.wait_for_text("stays.log", "data: second");

    bed.run("paddock deny s '*.a.test'; paddock allow s x.a.test")
        .fails_with(&["would change nothing", "*.a.test"]);
    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    bed.run("paddock deny s stays.origin.test").fails_with(&["has not answered"]);
    bed.restart_host_agent();
    eventually(|| statuses(&bed, "s", &["https://stays.origin.test"]), |status| status == "403");
}

#[test]
fn only_matching_requests_reach_a_destination_that_has_http_rules() {
    let bed = Testbed::shared();
    bed.start_origins();
    let rule =
        "[[http]]\ndestination = 'api.origin.test'\nmethods = ['GET']\npaths = ['/app/acme/**']";
    bed.write("p.toml", format!("allow = ['*.origin.test', 'api.origin.test:8443']\n{rule}"));
    bed.create_session("s", "--policy p.toml");
    let base = "https://api.origin.test/app";
    assert_eq!(
        statuses(
            &bed,
            "s",
            &[&format!("-H 'X-HTTP-Method-Override: DELETE' {base}/x/../acme/a%2Fb")]
        ),
        "200"
    );
    let seen = bed.last_request();
    assert_eq!(
        (&seen["path"], &seen["headers"]["x-http-method-override"]),
        (&json!("/app/acme/a%2Fb"), &json!(null))
    );

    for request in [
        &format!("{base}/other"),
        &format!("-d x {base}/acme/a"),
        &format!("{base}/acme/../other"),
        &format!("{base}/acme/%2e%2e%2fother"),
        "http://api.origin.test/app/other",
        "https://api.origin.test:8443/app/acme/a",
    ] {
        assert_eq!(statuses(&bed, "s", &[request]), "403", "{request}");
    }
    assert_eq!(bed.last_request(), seen);
    bed.ssh("s", &format!("curl -s --fail-with-body {base}/other"))
        .fails_with(&["GET /app/other", "[[http]]"]);
    eventually(|| bed.run("paddock denials s").ok(), |listed| listed.contains("POST /app/acme/a"));
}

#[test]
fn git_pushes_only_to_its_own_branches_and_shows_why_not() {
    let _turn = heavy();
    let bed = Testbed::shared();
    bed.start_origins();
    bed.run("for it in web other; do git init -q --bare -b main repos/acme/$it.git; done; echo ghp_real | paddock secret set github --to git.origin.test").ok();
    bed.write("p.toml", "[[git]]\nrepo = 'git.origin.test/git/acme/web'\npush = ['agent/*']");
    bed.create_session("s", "--policy p.toml --secret github");
    let commit = "git add . && git -c user.name=a -c user.email=a@a.test commit -qm x";
    bed.ssh("s", &format!("git clone -q https://git.origin.test/git/acme/web.git . && touch a && {commit} && git tag v1")).ok();
    bed.ssh("s", "git push origin HEAD:agent/x").ok();
    bed.event("s", json!({"kind": "git", "repo": "git.origin.test/git/acme/web", "ref": "refs/heads/agent/x", "old": "0".repeat(40), "verdict": "allowed"}));

    bed.ssh(
        "s",
        &format!("git config core.compression 0; head -c 100M /dev/urandom >large && {commit}"),
    )
    .ok();
    let growth = bed.memory_growth(bed.pid_on_host("egress-process.json"), || {
        for refspec in ["HEAD:main", "v1", "HEAD:agent/y HEAD:main"] {
            bed.ssh("s", &format!("git push origin {refspec}"))
                .fails_with(&["[remote rejected]", "may push only to agent/*"]);
        }
        bed.ssh("s", "git push origin HEAD:agent/x").ok();
    });
    assert!(growth < 24 * 1024, "the egress process grew by {growth} KiB");
    for verb in ["push", "fetch"] {
        let other = format!("git {verb} https://git.origin.test/git/acme/other.git HEAD:agent/x");
        bed.ssh("s", &other).fails_with(&[
            "remote: paddock:",
            "git.origin.test/git/acme/other",
            "[[git]]",
        ]);
    }
    let refs = bed.run("for it in repos/acme/*; do git -C $it for-each-ref --format '%(refname) %(objectname)'; done").ok();
    assert_eq!(refs, format!("refs/heads/agent/x {}", bed.ssh("s", "git rev-parse HEAD").ok()));

    let suggested = bed.run("paddock policy suggest s --json").json();
    assert_eq!(
        (&suggested["allow"], &suggested["git"]),
        (&json!([]), &json!([{"repo": "git.origin.test/git/acme/web", "push": ["agent/x"]}]))
    );
}

#[test]
fn allowing_never_removes_a_deny_rule() {
    let bed = Testbed::shared();
    bed.write("own.toml", "deny = ['fixed.origin.test']");
    bed.create_session("s", "--policy own.toml --deny a.origin.test");
    bed.run("paddock deny s b.origin.test fixed.origin.test").ok();
    let removal = "paddock deny s.default a.origin.test --undo";
    bed.run("paddock allow s a.origin.test").fails_with(&["deny = a.origin.test", removal]);
    bed.run("paddock allow s b.origin.test --passthrough").fails_with(&["deny = b.origin.test"]);
    bed.run("paddock deny s fixed.origin.test --undo").fails_with(&["was created with"]);
    bed.run("paddock deny s never.origin.test --undo").fails_with(&["was not added"]);
    let urls = ["https://a.origin.test", "https://b.origin.test"];
    assert_eq!(statuses(&bed, "s", &urls), "403 403");

    bed.run(removal).ok();
    assert_eq!(statuses(&bed, "s", &urls), "403 403");
    bed.run("paddock allow s a.origin.test").ok();
    assert_eq!(statuses(&bed, "s", &urls), "200 403");
    assert_eq!(bed.count_actions("s", "session.undo_deny"), 1);
}

#[test]
fn an_observing_session_is_shown_as_open_and_its_traffic_as_delivered() {
    let bed = Testbed::shared();
    bed.write("watch.toml", "mode = 'observe'\ndeny = ['no.origin.test']");
    bed.create_session("s", "--policy watch.toml");
    assert!(bed.run("paddock show s").ok().contains("observe: open"));
    let urls = ["https://a.origin.test", "https://no.origin.test"];
    assert_eq!(statuses(&bed, "s", &urls), "200 403");
    let listed = eventually(
        || bed.run("paddock denials s").ok(),
        |listed| listed.contains("a.origin.test") && listed.contains("no.origin.test"),
    );
    let (denied, observed) = listed.split_once("was open").unwrap();
    assert!(denied.contains("deny = no.origin.test") && !denied.contains("a.origin"), "{listed}");
    assert!(observed.contains("delivered") && !observed.contains("no.origin"), "{listed}");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn observing_leads_to_a_suggested_policy_and_to_a_learned_preset() {
    let bed = Testbed::standin();
    bed.write("watch.toml", "mode = 'observe'\ndeny = ['no.origin.test']");
    bed.create_session("s", "--policy watch.toml");
    let requests = [
        "https://a.origin.test",
        "http://b.origin.test:8080",
        "https://no.origin.test",
        &format!("http://{SITE}"),
    ];
    assert_eq!(statuses(&bed, "s", &requests), "200 200 403 403");
    bed.event("s", json!({"kind": "connect", "destination": SITE, "verdict": "denied"}));
    bed.event(
        "s",
        json!({"kind": "connect", "destination": "a.origin.test", "verdict": "would_deny"}),
    );
    bed.run("paddock policy suggest s >suggested.toml").ok();
    assert_eq!(
        bed.run("paddock policy check suggested.toml --json").json()["allow"],
        json!(["a.origin.test", "b.origin.test:8080"])
    );

    let learn = |host: &str| {
        bed.run(&format!("paddock preset learn apt --yes --probe 'getent hosts asked.test; curl -sS --fail-with-body https://{host}'"))
    };
    bed.run("paddock create --preset apt").fails_with(&["paddock preset learn apt"]);
    bed.run("paddock preset learn apt").fails_with(&["--yes"]);
    learn("wrong-name.test").fails_with(&["the probe failed", "certificate"]);
    learn("old.origin.test").ok();
    bed.create_session("user", "--preset apt");
    let reach = || {
        statuses(
            &bed,
            "user",
            &["https://old.origin.test", "https://new.origin.test", "http://asked.test"],
        )
    };
    assert_eq!(reach(), "200 403 403");
    let second = learn("new.origin.test");
    assert!(second.stderr.contains("  old.origin.test\n+ new.origin.test\n"), "{second:#?}");
    assert_eq!(reach(), "200 200 403");
    assert_eq!(bed.run("paddock ls --json").json().as_array().unwrap().len(), 2);
}

#[test]
fn one_guest_is_held_to_its_limits_and_starves_no_other() {
    let bed = Testbed::shared();
    bed.write(
        "p.toml",
        "allow = ['www.origin.test']\nlimits = { bandwidth = '1M', connections = 20 }",
    );
    bed.create_session("limited", "--policy p.toml");
    bed.create_session("other", "--allow www.origin.test");
    bed.run("head -c 4M /dev/zero >www/file").ok();
    // However fast the machine, the bandwidth limit makes these downloads take 7 s.
    let started = Instant::now();
    bed.ssh(
        "limited",
        "for it in 1 2; do curl -sf -o /dev/null https://www.origin.test/files/file & done; wait",
    )
    .ok();
    assert!(started.elapsed().as_secs() >= 7);
    // The connections keep their places until their last bytes are paid for, and are counted up
    // after that.
    let has_ended =
        |event: &Value| event["bytes_received"].as_u64() > Some(4 << 20) && event["open"] != true;
    eventually(|| bed.events("limited").into_iter().filter(has_ended).count(), |ended| *ended == 2);

    let dawdle = "import socket, time
held = [socket.create_connection(('www.origin.test', 80)) for _ in range(20)]
for it in held:
    it.send(b'GET / HTTP/1.1\\r\\nHost: www')
print('holding', flush=True)
time.sleep(600)";
    bed.write("dawdle.py", dawdle);
    bed.background("dawdle", "ssh limited@gateway python3 <dawdle.py");
    bed.wait_for_text("dawdle.log", "holding");
    assert_eq!(
        ["limited", "other"].map(|session| statuses(&bed, session, &["https://www.origin.test"])),
        ["000", "200"]
    );
    bed.event("limited", json!({"reason": "the session already has 20 connections"}));
}

#[test]
fn no_tunnel_leads_from_an_allowed_name_to_another() {
    let bed = Testbed::shared();
    bed.create_session("s", "--allow yes.origin.test");
    let hellos = r"import contextlib, socket, ssl
def hello(name):
    out = ssl.MemoryBIO()
    try:
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        return out.read()
for first in [b'SSH-2.0-OpenSSH\r\n', b'\x15\3\1\0\2\1\x5a' + hello('yes.origin.test'), hello('no.origin.test')]:
    link = socket.create_connection(('yes.origin.test', 443))
    link.send(first)
    with contextlib.suppress(ConnectionResetError):
        assert not link.recv(9).startswith(b'\x16')";
    let before = bed.packets_seen();
    bed.ssh("s", &format!("python3 -c {}", paddock_tests::quote(hellos))).ok();
    bed.ssh("s", "curl -sS --proxy http://yes.origin.test:80 https://no.origin.test")
        .fails_with(&["403"]);
    bed.ssh("s", "curl -sS --doh-url https://dns.origin.test/dns-query https://no.origin.test")
        .fails_with(&["resolve"]);
    for reason in [
        "port 443 carries only TLS and HTTP",
        "the TLS handshake is malformed",
        "TLS asked for \"no.origin.test\" instead",
        "CONNECT would tunnel to another destination",
    ] {
        bed.event("s", json!({"kind": "connect", "verdict": "denied", "reason": reason}));
    }
    bed.event(
        "s",
        json!({"kind": "connect", "verdict": "denied", "destination": "dns.origin.test"}),
    );
    assert_eq!(bed.packets_seen(), before, "{}", bed.internet_log());
}

#[test]
fn all_traffic_can_go_through_the_operators_proxy() {
    let bed = Testbed::standin();
    bed.write(
        "tinyproxy.conf",
        "Port 3128\nConnectPort 443\nBasicAuth corp pass\nLogLevel Connect",
    );
    bed.background("proxy", "nsenter --net=internet.ns tinyproxy -d -c tinyproxy.conf");
    let settings = format!(
        "proxy = 'http://corp:pass@{}:3128'\nno_proxy = ['direct.origin.test']\n",
        paddock_tests::UNLISTED
    );
    bed.write("host.toml", bed.read("host.toml") + &settings);
    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    bed.restart_host_agent();
    bed.run("echo value | paddock secret set x --to bound.origin.test --env X").ok();
    bed.create_session("s", "--secret x --allow '*.origin.test' --passthrough passed.origin.test");
    bed.set_dns_record("inner.origin.test", SITE);
    let hosts =
        ["https://passed", "https://bound", "http://plain", "https://direct", "http://inner"]
            .map(|host| format!("{host}.origin.test"));
    assert_eq!(statuses(&bed, "s", &hosts.each_ref().map(String::as_str)), "200 200 200 200 403");
    let log = bed.wait_for_text("proxy.log", "GET http://plain.origin.test/");
    assert!(
        log.contains("CONNECT passed.")
            && log.contains("CONNECT bound.")
            && !log.contains("direct.")
            && !log.contains("inner."),
        "{log}"
    );
}
