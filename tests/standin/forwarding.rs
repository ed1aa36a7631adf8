//! `ssh -L`, `-D` and `-R`, `paddock port`, and previews.

use paddock_tests::Testbed;
use serde_json::json;

fn serve(bed: &Testbed, session: &str) {
    bed.write("server.py", include_str!("guest_server.py"));
    bed.run(&format!(
        "paddock cp server.py {session}: && paddock exec {session} -b -- python3 server.py"
    ))
    .ok();
    bed.wait_until(&format!("ssh {session}@gateway curl -s localhost:8000"));
}

/// Sends a file through the echo server at a local port, closing only its own half when it is done.
fn echo_through(bed: &Testbed, port: u16) {
    let script = format!(
        "import socket, sys, threading, shutil
s = socket.create_connection(('127.0.0.1', {port}))
threading.Thread(target=lambda: (s.sendfile(open('data', 'rb')), s.shutdown(socket.SHUT_WR))).start()
shutil.copyfileobj(s.makefile('rb'), sys.stdout.buffer)"
    );
    bed.write("echo.py", script);
    bed.run("head -c 32M /dev/urandom >data; python3 echo.py | cmp - data").ok();
}

#[test]
fn forwarded_connections_start_inside_the_guest() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    serve(&bed, "s");
    // The agent resolves `localhost` by itself, whatever modules the image would have it load.
    bed.ssh("s", "echo 'hosts: absent' | sudo tee /etc/nsswitch.conf").ok();
    // VS Code opens its forwards in this way, beside a shell that reads a script.
    bed.run("mkfifo script").ok();
    bed.background("ssh", "ssh -T -D 9100 -L 9101:localhost:7000 s@gateway bash <>script");
    assert_eq!(
        bed.wait_until("curl -sS --socks5 127.0.0.1:9100 127.0.0.1:8000/x"),
        "s /x cookie=None"
    );
    echo_through(&bed, 9101);
    bed.event(
        "s",
        json!({"kind": "ssh", "action": "forward", "detail": "localhost:7000", "actor": "admin"}),
    );

    // The gateway's own ports mean nothing here, and the policy holds.
    bed.run("curl -sS --socks5 127.0.0.1:9100 127.0.0.1:7420/v1/openapi.json").fails_with(&[]);
    bed.run("curl -sSf --socks5-hostname 127.0.0.1:9100 http://denied.origin.test")
        .fails_with(&["403"]);
    assert!(!bed.internet_log().contains("denied"));

    // Nagle's algorithm on any hop would hold a keystroke back until a delayed ACK arrives.
    bed.write("nagle.py", include_str!("nagle.py"));
    let connections = bed.run("python3 nagle.py 9101").ok();
    assert!(connections.lines().all(|line| line.starts_with("1 ")), "{connections}");
    for hop in ["1 2222 ", "1 7420 ", " 7420\n", " 7000\n"] {
        assert!(format!("{connections}\n").contains(hop), "no {hop:?} in {connections}");
    }
}

#[test]
fn reverse_forwarding_needs_the_policy_to_say_so() {
    let bed = Testbed::shared();
    bed.create_session("closed", "");
    bed.create_session("open", "--reverse-forwarding");
    let forward = "-o ExitOnForwardFailure=yes -R 9000:www.origin.test:80";
    bed.run(&format!("ssh {forward} closed@gateway true"))
        .fails_with(&["remote port forwarding failed"]);
    bed.event("closed", json!({"kind": "ssh", "action": "reverse_forward_refused"}));

    bed.run("head -c 16M /dev/urandom >www/data").ok();
    for _ in 0..2 {
        let fetch = "seq 20 | xargs -P 10 -I @ curl -sSfo /dev/null localhost:9000; curl -sS localhost:9000/files/data";
        bed.run(&format!("ssh {forward} open@gateway '{fetch}' | cmp - www/data")).ok();
        bed.wait_until("! ssh open@gateway ss -ltn | grep 9000");
    }
    bed.event(
        "open",
        json!({"kind": "ssh", "action": "reverse_connection", "detail": "port 9000"}),
    );
    let chosen = bed.run("ssh -R 0:www.origin.test:80 open@gateway ss -Hltn");
    let port = chosen.stderr.split(' ').nth(2).unwrap();
    assert!(chosen.stdout.contains(&format!("127.0.0.1:{port}")), "{chosen:#?}");
}

#[test]
fn a_port_is_forwarded_to_the_laptop() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.background("web", "paddock port s 8000 --local 9200");
    bed.wait_for_text("web.log", "Forwarding");
    bed.run("curl -sS localhost:9200").fails_with(&[]);
    bed.wait_for_text("web.log", "cannot connect to localhost:8000");
    serve(&bed, "s");
    assert_eq!(bed.run("curl -sS localhost:9200").ok(), "s / cookie=None");
    bed.background("echo", "paddock port s 7000");
    bed.wait_for_text("echo.log", "127.0.0.1:7000");
    echo_through(&bed, 7000);
    bed.run("paddock port s 7000").fails_with(&["cannot listen", "--local"]);
}

#[test]
fn a_preview_is_an_origin_of_its_own_that_needs_a_pass() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    bed.run("paddock port s 8000 --preview").fails_with(&["no `preview_url`"]);
    bed.run("cat origin.crt origin.key >up/server/preview.pem; paddock up --no-host --preview-url 'https://*.origin.test:7420'").ok();
    bed.wait_for_host();
    serve(&bed, "s");
    let (_, as_member) = bed.add_user("member", "default", "member");
    let link = bed.run(&format!("{as_member} paddock port s 8000 --preview")).ok();
    let origin = link.split("/.paddock").next().unwrap();
    let curl = |arguments: &str| {
        bed.run(&format!("curl -sS --fail-with-body --connect-to ::127.0.0.1: {arguments}"))
    };

    curl(origin).fails_with(&["401", "paddock port"]);
    curl(&format!("-H \"Authorization: Bearer $PADDOCK_TOKEN\" {origin}/v1/me"))
        .fails_with(&["401"]);
    assert_eq!(curl(&format!("-L -c jar '{link}'")).ok(), "s / cookie=None");
    assert_eq!(curl(&format!("-b jar {origin}/v1/me")).ok(), "s /v1/me cookie=own=1");
    assert!(!bed.read("jar").contains("tossed"));
    curl(&format!("'{}'", link.replace("//8000-", "//7000-"))).fails_with(&["401"]);
    assert_eq!(bed.api(link.split('?').nth(1).unwrap(), "GET", "/v1/me", "").0, 401);
    for header in ["Origin: https://other.origin.test:7420", "Sec-Fetch-Site: same-site"] {
        curl(&format!("-b jar -H '{header}' {origin}")).fails_with(&["403", "other origins"]);
    }

    assert_eq!(curl(&format!("-Lb jar {origin}/dev/")).ok(), "s /app cookie=own=1");
    let host = origin.trim_start_matches("https://");
    let pass = link.split('?').nth(1).unwrap();
    let upgrade = format!(
        r#"exec 3<>/dev/tcp/127.0.0.1/7420
        printf 'GET /dev/ HTTP/1.1\r\nHost: {host}\r\nOrigin: {origin}\r\nCookie: __Host-paddock-preview={pass}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n' >&3
        while read -r line <&3 && [ "$line" != $'\r' ]; do :; done; echo ping >&3; cat <&3"#
    );
    assert_eq!(bed.run(&upgrade).ok(), "PING");

    // The stand-in keeps no memory, so the server is gone when the session has woken.
    bed.run("paddock pause s").ok();
    curl(&format!("-b jar {origin}")).fails_with(&["cannot connect"]);
    assert_eq!(bed.state("s"), "running");
    bed.run("paddock user rm member").ok();
    curl(&format!("-b jar {origin}")).fails_with(&["401"]);
}
