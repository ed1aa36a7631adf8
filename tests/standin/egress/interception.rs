//! Every web request is read, and what cannot be read is still usable.

use paddock_tests::{Lease, ORIGIN, Testbed, eventually};
use serde_json::json;

use super::{python, status};

/// Ports 9100 to 9103 reset, stay mute, echo over TLS, and want a client's certificate.
pub(super) fn with_quirky_servers() -> Lease {
    let bed = Testbed::shared();
    bed.write("quirks.py", include_str!("quirks.py"));
    bed.background("quirks", "nsenter --net=internet.ns python3 quirks.py");
    bed.wait_for_text("quirks.log", "ready");
    bed
}

fn issuer(bed: &Testbed, address: &str) -> String {
    let connect =
        format!("openssl s_client -connect {address} </dev/null 2>/dev/null | grep ^issuer");
    bed.ssh("s", &connect).ok()
}

#[test]
fn an_allowed_name_fronts_for_no_other_and_each_request_is_in_the_trail() {
    let bed = Testbed::shared();
    bed.create_session("s", "--allow yes.origin.test --allow yes.origin.test:8443");
    for flags in ["--http1.1", "--http2", "--no-alpn"] {
        for port in [443, 8443] {
            let url = format!("{flags} https://yes.origin.test:{port}/page");
            assert_eq!(status(&bed, "s", &url), "200", "{url}");
            assert_eq!(
                status(&bed, "s", &format!("-H 'Host: no.origin.test' {url}")),
                "403",
                "{url}"
            );
        }
    }
    bed.event("s", json!({"kind": "http", "port": 8443, "path": "/page", "status": 200}));
    bed.event("s", json!({"kind": "http", "reason": "HTTP asked for \"no.origin.test\" instead"}));
    assert!(!bed.internet_log().contains("no.origin.test"), "{}", bed.internet_log());
}

#[test]
fn a_client_that_rejects_our_certificate_is_told_how_to_pass_through() {
    let bed = with_quirky_servers();
    bed.run("echo value | paddock secret set key --to bound.origin.test --env KEY").ok();
    bed.create_session("s", "--secret key --allow '*.origin.test' --allow db.origin.test:9103");
    bed.run("scp ca.crt s@gateway:").ok();
    let pinned = |name: &str| {
        bed.ssh("s", &format!("curl -sS --capath /none --cacert ca.crt https://{name}"))
    };
    pinned("vault.origin.test").fails_with(&["certificate"]);
    pinned("bound.origin.test").fails_with(&["certificate"]);
    // This client looks at the certificate only after the handshake, and then just leaves.
    bed.ssh("s", "curl -sS --pinnedpubkey sha256//AAAA https://pin.origin.test")
        .fails_with(&["pinned"]);
    let listed = eventually(
        || bed.run("paddock denials s").ok(),
        |it| it.matches("Paddock's CA").count() == 3,
    );
    let commands: Vec<&str> =
        listed.lines().filter_map(|line| line.split_once(": paddock ")).map(|it| it.1).collect();
    assert_eq!(
        commands,
        ["allow s pin.origin.test --passthrough", "allow s vault.origin.test --passthrough"]
    );

    bed.run(&format!("paddock {}", commands[1])).ok();
    assert_eq!(pinned("vault.origin.test").ok(), format!("vault.origin.test at {ORIGIN}"));
    bed.ssh("s", "curl -sS --fail-with-body https://db.origin.test:9103")
        .fails_with(&["client certificate", "paddock allow s db.origin.test:9103 --passthrough"]);
    bed.run("paddock allow s bound.origin.test --passthrough").fails_with(&["the secret key"]);
    bed.run("paddock create --preset github --passthrough github.com")
        .fails_with(&["the preset github"]);
    bed.run("paddock allow s '*.origin.test' --passthrough").ok();
    assert!(issuer(&bed, "any.origin.test:443").contains("testbed"));
    assert!(!issuer(&bed, "bound.origin.test:443").contains("testbed"));
}

#[test]
fn an_encrypted_hello_is_answered_by_the_proxy_and_never_passed_on() {
    let bed = Testbed::shared();
    bed.create_session("s", "--allow yes.origin.test --passthrough passed.origin.test");
    let before = bed.packets_seen();
    let hellos = r"import socket, ssl
for name in ['yes.origin.test', 'passed.origin.test']:
    out = ssl.MemoryBIO()
    try:
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        hello = out.read()
    # The decoy that Chromium sends, added as the last extension.
    decoy = b'\xfe\x0d\0\x2b' + b'\0\0\1\0\1\7\0\x20' + bytes(32) + b'\0\1x'
    lengths = [3, 7, 43 + 1 + hello[43]]
    lengths[2] += 2 + int.from_bytes(hello[lengths[2]:][:2]) + 2
    grown = bytearray(hello + decoy)
    for at in lengths:
        grown[at:at + 2] = (int.from_bytes(hello[at:at + 2]) + len(decoy)).to_bytes(2)
    link = socket.create_connection((name, 443))
    link.send(grown)
    print(link.recv(1).hex())";
    assert_eq!(python(&bed, "s", hellos), "16\n16");
    assert_eq!(bed.packets_seen(), before);
}

#[test]
fn another_protocol_over_tls_is_carried_even_without_a_name() {
    let bed = with_quirky_servers();
    bed.create_session("s", "--allow db.origin.test:9102 --allow db.origin.test");
    let client = "import socket, ssl
context = ssl.create_default_context()
context.check_hostname = False
link = context.wrap_socket(socket.create_connection(('db.origin.test', 9102)))
link.send(b'*1 PING')
print(link.recv(9).decode(), link.getpeercert()['issuer'][0][0][1])";
    assert_eq!(python(&bed, "s", client), "*1 PING Paddock testbed");
    bed.ssh("s", &format!("python3 -c {}", paddock_tests::quote(&client.replace("9102", "443"))))
        .fails_with(&["access denied"]);
}

#[test]
fn a_denied_address_is_denied_by_any_name_and_on_connections_that_are_open() {
    let bed = Testbed::shared();
    bed.start_origins();
    bed.create_session("s", "--allow a.origin.test --passthrough b.origin.test");
    for name in ["a", "b"] {
        bed.background(
            name,
            &format!("ssh s@gateway 'curl -sN https://{name}.origin.test/app/events; echo ended'"),
        );
        bed.wait_for_text(&format!("{name}.log"), "data: ");
    }
    assert_eq!(status(&bed, "s", "https://a.origin.test"), "200");
    bed.run(&format!("paddock deny s {ORIGIN}")).ok();
    for name in ["a", "b"] {
        bed.wait_for_text(&format!("{name}.log"), "ended");
        for scheme in ["http", "https"] {
            bed.ssh("s", &format!("curl -sS --fail-with-body {scheme}://{name}.origin.test"))
                .fails_with(&["403", &format!("deny = {ORIGIN}")]);
        }
    }
}
