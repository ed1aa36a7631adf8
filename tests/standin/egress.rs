//! What leaves a session, as the mock internet sees it.

mod interception;

mod transparency;

use paddock_protocol::guest::GATEWAY;
use paddock_tests::{
    FORBIDDEN, MOVED, ORIGIN, ORIGIN_V6, SITE, Testbed, UNLISTED, eventually, heavy, quote,
};
use serde_json::json;

fn python(bed: &Testbed, session: &str, program: &str) -> String {
    bed.ssh(session, &format!("python3 -c {}", quote(program))).ok()
}

fn status(bed: &Testbed, session: &str, curl_arguments: &str) -> String {
    bed.ssh(session, &format!("curl -s -o /dev/null -w '%{{http_code}}' {curl_arguments}")).stdout
}

#[test]
fn an_allowed_name_is_reached_and_recorded_with_its_bytes() {
    let bed = Testbed::shared();
    bed.create_session(
        "s",
        "--allow www.origin.test --allow api.origin.test:8443 --allow api.origin.test:8080",
    );
    for url in [
        "http://www.origin.test",
        "https://www.origin.test",
        "https://api.origin.test:8443",
        "http://api.origin.test:8080",
    ] {
        assert!(
            bed.ssh("s", &format!("curl -sSf {url}"))
                .ok()
                .ends_with(&format!(".origin.test at {ORIGIN}"))
        );
    }
    let both_ways = "head -c 20M /dev/urandom >sent
        for scheme in http https; do
            curl -sSf -T sent $scheme://www.origin.test/files/$scheme && curl -sSf $scheme://www.origin.test/files/$scheme | cmp - sent || exit
        done";
    bed.ssh("s", both_ways).ok();

    bed.event("s", json!({"kind": "dns", "source": "host", "destination": "www.origin.test", "verdict": "allowed"}));
    bed.event(
        "s",
        json!({"kind": "connect", "port": 8443, "rule": "api.origin.test:8443", "address": ORIGIN}),
    );
    let large = |field: &str| {
        bed.events("s")
            .iter()
            .filter(|event| event[field].as_u64() > Some(20 << 20) && event["open"].is_null())
            .count()
    };
    eventually(|| (large("bytes_sent"), large("bytes_received")), |counts| *counts == (2, 2));
}

#[test]
fn lookups_and_everything_but_allowed_tcp_stay_on_the_host() {
    let bed = Testbed::shared();
    bed.create_session("s", "--allow www.origin.test");
    let before = bed.packets_seen();
    let program = quote(include_str!("refusals.py"));
    let said = bed
        .ssh("s", &format!("python3 -c {program} {SITE} {ORIGIN_V6} {GATEWAY} {ORIGIN} {MOVED}"))
        .ok();
    assert_eq!(said, "all refused");

    for query in ["A", "AAAA", "TXT"] {
        let wanted = json!({"kind": "dns", "destination": "secret-data.denied.test", "query": query, "verdict": "denied"});
        let count = || {
            bed.events("s").iter().filter(|event| paddock_tests::matches(event, &wanted)).count()
        };
        eventually(count, |count| *count == 6);
    }
    for (destination, protocol, port) in [
        (ORIGIN_V6, "tcp", 443),
        (ORIGIN_V6, "udp", 53),
        ("www.origin.test", "udp", 443),
        ("www.origin.test", "tcp", 8443),
        (ORIGIN, "tcp", 80),
        (SITE, "tcp", 7420),
    ] {
        bed.event("s", json!({"kind": "connect", "destination": destination, "protocol": protocol, "port": port, "verdict": "denied"}));
    }
    assert_eq!(bed.packets_seen(), before, "{}", bed.internet_log());

    // The counter does count.
    assert_eq!(status(&bed, "s", "http://www.origin.test"), "200");
    assert!(bed.packets_seen() > before);
}

#[test]
fn wildcards_match_whole_labels_in_any_spelling_and_deny_wins() {
    let bed = Testbed::shared();
    bed.create_session(
        "s",
        "--allow '*.a.test' --deny no.a.test --allow Bücher.test --allow xn--mnchen-3ya.test",
    );
    // The refusals come first, since an allowed request's connection can still send a late acknowledgement.
    let before = bed.packets_seen();
    for host in ["a.test", "xa.test", "a.test.b.test", "NO.a.test."] {
        for scheme in ["http", "https"] {
            bed.ssh("s", &format!("curl -sS --fail-with-body {scheme}://{host}"))
                .fails_with(&["403", "does not allow"]);
        }
    }
    bed.event("s", json!({"kind": "connect", "destination": "no.a.test", "verdict": "denied", "rule": "no.a.test"}));
    assert_eq!(bed.packets_seen(), before);
    for host in ["x.a.test", "X.A.test.", "xn--bcher-kva.test", "bücher.test", "münchen.test"] {
        assert_eq!(status(&bed, "s", &format!("http://{host}")), "200", "{host}");
    }
    assert_eq!(status(&bed, "s", "https://x.a.test"), "200");
}

#[test]
fn an_allowed_name_may_move_but_not_into_a_guarded_range() {
    let bed = Testbed::standin();
    bed.create_session("s", "--allow moving.origin.test --allow moving.origin.test:8443 --allow moving.origin.test:7420");
    for address in [ORIGIN, MOVED] {
        bed.set_dns_record("moving.origin.test", address);
        let fetch = || bed.ssh("s", "curl -sSf https://moving.origin.test").ok();
        eventually(fetch, |page| page.ends_with(address));
    }
    for (address, why) in [
        (FORBIDDEN, "forbids"),
        (UNLISTED, "special-purpose"),
        (SITE, "special-purpose"),
        ("127.0.0.1", "special-purpose"),
    ] {
        bed.set_dns_record("moving.origin.test", address);
        let fetch = || bed.ssh("s", "curl -s http://moving.origin.test").ok();
        eventually(fetch, |page| page.contains(address) && page.contains(why));
        for url in [
            "https://moving.origin.test",
            "https://moving.origin.test:8443",
            "http://moving.origin.test:7420",
        ] {
            assert_ne!(status(&bed, "s", url), "200", "{url}");
        }
        assert!(!bed.read("web.log").contains(&format!("{address}:")));
    }
}

#[test]
fn a_denied_name_on_an_allowed_address_stays_denied() {
    let bed = Testbed::shared();
    bed.create_session(
        "s",
        "--allow yes.origin.test --allow yes.origin.test:8443 --allow yes.origin.test:8080",
    );
    let via_allowed = "--connect-to no.origin.test::yes.origin.test:";
    for (arguments, expected) in [
        ("https://no.origin.test".to_owned(), "403"),
        (format!("{via_allowed} https://no.origin.test"), "000"),
        (format!("{via_allowed} https://no.origin.test:8443"), "000"),
        (format!("{via_allowed} http://no.origin.test"), "403"),
        (format!("{via_allowed} http://no.origin.test:8080"), "403"),
        (format!("--resolve yes.origin.test:443:{ORIGIN} https://yes.origin.test"), "000"),
        ("--request-target http://no.origin.test/ http://yes.origin.test".to_owned(), "403"),
        ("-X CONNECT --request-target no.origin.test:443 http://yes.origin.test".to_owned(), "403"),
        (
            "--http2-prior-knowledge -H 'Host: no.origin.test' http://yes.origin.test".to_owned(),
            "000",
        ),
    ] {
        assert_eq!(status(&bed, "s", &arguments), expected, "{arguments}");
    }
    let on_one_connection = "import http.client
link = http.client.HTTPConnection('yes.origin.test')
for host in ['yes.origin.test', 'yes.origin.test', 'no.origin.test']:
    link.request('GET', '/', headers={'Host': host})
    answer = link.getresponse()
    answer.read()
    print(answer.status, end=' ')";
    assert_eq!(python(&bed, "s", on_one_connection), "200 200 403");
    bed.event("s", json!({"kind": "connect", "verdict": "denied", "reason": "TLS asked for \"no.origin.test\" instead"}));
    assert!(!bed.internet_log().contains("no.origin.test"), "{}", bed.internet_log());
}

#[test]
fn raw_tcp_works_whoever_speaks_first_and_a_websocket_is_upgraded() {
    let bed = Testbed::shared();
    bed.write("servers.py", include_str!("servers.py"));
    bed.background("servers", "nsenter --net=internet.ns python3 servers.py");
    bed.wait_for_text("servers.log", "ready");
    bed.create_session("s", "--allow db.test:9000 --allow db.test:9001 --allow db.test:9002");
    let client = r"import socket
def dial(port):
    return socket.create_connection(('db.test', port), timeout=60).makefile('rwb', buffering=0)
greeter, echo, web = dial(9000), dial(9001), dial(9002)
print(greeter.readline().decode(), end='')
echo.write(b'\0binary\n')
print(echo.readline()[1:].decode(), end='')
web.write(b'GET / HTTP/1.1\r\nHost: db.test:9002\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n')
while web.readline().strip():
    pass
web.write(b'frames\n')
print(web.readline().decode(), end='', flush=True)
input()";
    bed.run("mkfifo keys").ok();
    bed.background(
        "client",
        &format!("ssh s@gateway {} <>keys", quote(&format!("python3 -c {}", quote(client)))),
    );
    assert_eq!(bed.wait_for_text("client.log", "frames\n"), "hello\nbinary\nframes\n");
    bed.event("s", json!({"kind": "connect", "port": 9001, "open": true}));
    bed.run("echo >keys").ok();
    bed.event(
        "s",
        json!({"kind": "disconnect", "port": 9001, "bytes_sent": 8, "bytes_received": 8}),
    );
}

#[test]
fn the_egress_process_has_no_privileges_and_a_second_wall() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let egress = bed.pid_on_host("egress-process.json");
    let facts = bed.run(&format!("cat /proc/{egress}/task/*/status | grep -E '^(Uid|CapEff|CapPrm|NoNewPrivs)' | sort -u | xargs")).ok();
    assert_eq!(
        facts,
        "CapEff: 0000000000000000 CapPrm: 0000000000000000 NoNewPrivs: 1 Uid: 2000000000 2000000000 2000000000 2000000000"
    );
    assert_eq!(bed.run(&format!("ls /proc/{egress}/root | xargs")).ok(), "logbooks spool");

    let as_egress = |url: String| {
        bed.run(&format!("setpriv --reuid 2000000000 curl -s -o /dev/null {url}")).status
    };
    assert_eq!(as_egress(format!("http://{ORIGIN}")), 0);
    for url in [
        format!("http://{FORBIDDEN}"),
        format!("http://{UNLISTED}"),
        "http://127.0.0.1:7420".to_owned(),
    ] {
        bed.run(&format!("curl -s -o /dev/null {url}")).ok();
        assert_eq!(as_egress(url), 7, "it should be unable to connect");
    }
}

#[test]
fn nothing_gets_out_while_the_egress_process_is_down_and_addresses_outlive_it() {
    let bed = Testbed::shared();
    let id = bed.create_session("s", "--allow www.origin.test");
    bed.ssh("s", "getent hosts first.test").ok();
    let address =
        bed.ssh("s", "getent ahostsv4 www.origin.test | head -n 1 | cut -d ' ' -f 1").ok();
    // The request goes straight from the guest's network, since SSH needs the supervisor.
    let guest = bed
        .run(&format!(
            "pgrep -P {}",
            bed.pid_on_host(&format!("store/sessions/{id}/run/process.json"))
        ))
        .ok();
    let fetch = || {
        bed.run(&format!("nsenter -t {guest} -n curl -sSf --resolve www.origin.test:80:{address} http://www.origin.test"))
    };

    bed.kill_host_agent();
    fetch().ok();
    let egress = bed.pid_on_host("egress-process.json");
    bed.run(&format!("kill -KILL {egress}; while [ -e /proc/{egress} ]; do sleep 0.02; done")).ok();
    assert_eq!(fetch().status, 7, "it should be unable to connect");
    assert_eq!(bed.read("web.log").lines().count(), 1);

    bed.restart_host_agent();
    eventually(fetch, |outcome| outcome.status == 0).ok();
    bed.run(&format!("kill -KILL {}", bed.pid_on_host("egress-process.json"))).ok();
    eventually(fetch, |outcome| outcome.status == 0).ok();
}

#[test]
fn a_flood_is_slowed_or_counted_and_does_not_reach_a_neighbour() {
    let _turn = heavy();
    let bed = Testbed::shared();
    bed.create_session("loud", "");
    bed.create_session("quiet", "--allow www.origin.test");
    let flood = format!(
        "import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(20000):
    udp.sendto(b'x', ('{ORIGIN}', 9))"
    );
    python(&bed, "loud", &flood);
    assert_eq!(status(&bed, "quiet", "https://www.origin.test"), "200");
    // A loss shows when the next packet does get through.
    let mut sent = 20_000;
    let accounted = || {
        python(&bed, "loud", &flood.replace("20000", "1"));
        sent += 1;
        let events = bed.events("loud");
        let counts = events
            .iter()
            .map(|event| event["lost"].as_u64().unwrap_or((event["kind"] == "connect").into()));
        sent - counts.sum::<u64>()
    };
    eventually(accounted, |missing| *missing <= 1);
}
