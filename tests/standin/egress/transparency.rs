//! What ordinary clients and servers do, and must not notice the proxy in.

use paddock_tests::{Testbed, eventually, quote};
use serde_json::json;

use super::{interception::with_quirky_servers, python, status};

/// Each HTTP version on the guest's side, to a server of each version.
const WAYS: [&str; 5] = [
    "--http1.1 http://www.origin.test",
    "--http1.1 https://www.origin.test",
    "--http2 https://www.origin.test",
    "--http1.1 https://www.origin.test:8443",
    "--http2 https://www.origin.test:8443",
];

#[test]
fn odd_targets_large_heads_trailers_and_expectations_pass_in_every_version() {
    let bed = Testbed::shared();
    bed.start_origins();
    bed.create_session("s", "--allow www.origin.test --allow www.origin.test:8443");
    bed.ssh("s", "head -c 2M /dev/urandom >upload").ok();
    for way in WAYS {
        let (version, url) = way.split_once(' ').unwrap();
        let curl = format!("curl -sSf {version}");
        bed.ssh("s", &format!("{curl} -g {url}/ '{url}/app/a?q=a>1&r=\"<b\"'")).ok();
        assert_eq!(bed.last_request()["path"], "/app/a?q=a%3E1&r=%22%3Cb%22", "{way}");

        // In HTTP/1, curl itself takes no trailer above 4 KB.
        let (query, trailer) = if version == "--http2" { ("", 20_000) } else { ("?short", 2000) };
        let heads =
            bed.ssh("s", &format!("{curl} -D - {url}/large-head{query}")).ok().to_lowercase();
        assert_eq!(heads.matches("x-many: ").count(), 150, "{way}");
        for (name, length) in [("x-large", 20_000), ("x-trailer", trailer)] {
            assert!(
                heads.contains(&format!("{name}: {}", "x".repeat(length))),
                "{way} lacks {name}"
            );
        }

        let upload = format!(
            "{curl} -H 'Expect: 100-continue' --expect100-timeout 999 -T upload {url}/files/it"
        );
        bed.ssh("s", &format!("{upload} && {curl} {url}/files/it | cmp - upload")).ok();
    }
}

#[test]
fn an_upgrade_is_carried_only_where_the_whole_destination_is_allowed() {
    let bed = Testbed::shared();
    bed.write("servers.py", include_str!("../servers.py"));
    bed.background("servers", "nsenter --net=internet.ns python3 servers.py");
    bed.wait_for_text("servers.log", "ready");
    bed.run("echo value | paddock secret set key --to bound.test:9002 --to db.test:9000 --to db.test:9001 --env KEY").ok();
    bed.create_session("s", "--allow docker.test:9002 --secret key");
    let attach = |name: &str| {
        let client = format!(
            r"import socket
link = socket.create_connection(('{name}', 9002)).makefile('rwb', buffering=0)
link.write(b'POST /attach HTTP/1.1\r\nHost: {name}\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n')
print(link.readline().decode())
while link.readline().strip():
    pass
link.write(b'raw\n')
print(link.readline().decode())"
        );
        python(&bed, "s", &client)
    };
    assert!(attach("docker.test").ends_with("raw"));
    let refusal = attach("bound.test");
    assert!(refusal.contains("403") && refusal.contains("the secret key"), "{refusal}");

    // A database, whichever side speaks first.
    for (port, first_words) in [(9000, ""), (9001, r"\0\0\0\b")] {
        let client = format!(
            "import socket; s = socket.create_connection(('db.test', {port})); s.send(b'{first_words}'); s.recv(1)"
        );
        bed.ssh("s", &format!("python3 -c {}", quote(&client))).fails_with(&["reset"]);
        let event = bed.event("s", json!({"kind": "connect", "port": port, "verdict": "denied"}));
        assert!(event["reason"].as_str().unwrap().starts_with("the secret key"), "{event}");
    }
}

#[test]
fn a_reset_and_a_closed_port_reach_the_guest_as_resets() {
    let bed = with_quirky_servers();
    bed.create_session("s", "--allow db.test:9100 --allow db.test:9199");
    let client = r"import socket
links = [socket.create_connection(('db.test', 9100)) for _ in range(2)]
for link, opening in zip(links, [b'\0raw', b'GET / HTTP/1.0\r\n\r\n']):
    link.send(opening)
    seen = b''
    while not seen.endswith(b'half'):
        seen += link.recv(99)
print('half', flush=True)
for link in links + [None]:
    try:
        print((link or socket.create_connection(('db.test', 9199))).recv(1))
    except ConnectionError:
        print('reset')
print('done')";
    bed.write("client.py", client);
    bed.background("client", "ssh s@gateway python3 <client.py");
    bed.wait_for_text("client.log", "half");
    bed.write("reset-now", "");
    assert_eq!(bed.wait_for_text("client.log", "done\n"), "half\nreset\nreset\nreset\ndone\n");
}

#[test]
fn abandoned_connections_give_up_their_places() {
    let bed = with_quirky_servers();
    bed.write("p.toml", "allow = ['mute.test:9101', 'www.origin.test']\nlimits.connections = 10");
    bed.create_session("s", "--policy p.toml");
    for opening in [r"\0raw", r"GET / HTTP/1.1\r\nHost: mute.test\r\n\r\n"] {
        let count =
            || bed.events("s").iter().filter(|it| it["port"] == 9101 && it["open"] == true).count();
        let before = count();
        let abandon = format!(
            "import socket\nfor _ in range(10): socket.create_connection(('mute.test', 9101)).send(b'{opening}')"
        );
        python(&bed, "s", &abandon);
        eventually(count, |now| *now == before + 10);
        assert_eq!(status(&bed, "s", "https://www.origin.test"), "200");
    }
}
