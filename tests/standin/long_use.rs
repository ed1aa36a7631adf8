//! What a host needs in order to stay up for months: room that grows and is counted, and a bounded proxy.

use paddock_tests::{ORIGIN, ORIGIN_V6, Testbed, eventually, quote};
use serde_json::{Value, json};

/// Leaves many requests with most of their heads sent, until the proxy cuts them.
const HOG: &str = "
import select, socket
held = []
try:
    for _ in range(1000):
        held.append(socket.create_connection(('www.origin.test', 80)))
        held[-1].sendall(b'GET / HTTP/1.1\\r\\nX: ' + b'x' * 120_000)
    held[0].recv(1)
except ConnectionError:
    print('cut')";
/// Has a request under way for as long as the file `hold` exists.
const NEIGHBOUR: &str = "
import os, socket, time
origin = socket.create_connection(('www.origin.test', 80))
origin.sendall(b'GET / HTTP/1.1\\r\\nHost: www.origin.test\\r\\n')
open('hold', 'w').close()
print('holding', flush=True)
while os.path.exists('hold'): time.sleep(0.05)
origin.sendall(b'\\r\\n')
print(origin.recv(12).decode())";

/// Starts a host whose `host.toml` has been through this script of sed's.
fn with_settings(edit: &str) -> Testbed {
    let bed = Testbed::without_host();
    bed.write("host.toml", bed.host_config("standin", "up/host"));
    bed.make_sparse_store("up/host", "3G");
    bed.run(&format!("sed -i {} host.toml", quote(edit))).ok();
    bed.start_host("");
    bed.wait_for_host();
    bed
}

#[test]
fn a_session_that_fills_the_proxys_memory_loses_its_own_connections_alone() {
    let bed = with_settings("$a memory = '128M'");
    for name in ["hog", "neighbour"] {
        bed.create_session(name, "--allow www.origin.test");
    }
    let egress = bed.pid_on_host("egress-process.json");
    assert_eq!(
        bed.run(&format!("grep -h ^Seccomp: /proc/{egress}/task/*/status | sort -u")).ok(),
        "Seccomp:\t2"
    );
    bed.run(&format!("grep -E '^Max data size +[0-9]+ ' /proc/{egress}/limits")).ok();

    bed.background(
        "neighbour",
        &format!("paddock exec neighbour -- python3 -c {}", quote(NEIGHBOUR)),
    );
    bed.wait_for_text("neighbour.log", "holding");
    assert_eq!(bed.ssh("hog", &format!("python3 -c {}", quote(HOG))).ok(), "cut");
    bed.wait_until("paddock audit hog --kind connect | grep 'short of memory'");
    bed.ssh("neighbour", "rm hold").ok();
    bed.wait_for_text("neighbour.log", "HTTP/1.1 200");
    bed.ssh("hog", "curl -sSf https://www.origin.test").ok();
    assert_eq!(bed.pid_on_host("egress-process.json"), egress);
}

fn store_once(bed: &Testbed, is_good: impl Fn(&dyn Fn(&str) -> u64) -> bool) -> Value {
    let host = || bed.run("paddock host ls --json").json()[0].take();
    eventually(host, |host| is_good(&|part| host["store"][part].as_u64().unwrap_or(0)))
}

#[test]
fn the_store_counts_what_only_a_snapshot_holds_and_grows_under_a_running_session() {
    let bed = with_settings("");
    bed.create_session("s", "");
    let direct_io = "losetup --noheadings --output DIO --associated up/host/store.xfs | xargs";
    assert_eq!(bed.run(direct_io).ok(), "1");

    // The guest writes over the file, so that the old blocks stay with the snapshot alone.
    let write = "dd if=/dev/zero of=file bs=1M count=50 conv=notrunc,fsync";
    bed.ssh("s", write).ok();
    bed.run("paddock snapshot create s old").ok();
    bed.ssh("s", &format!("{write}; touch /dev/shm/alive")).ok();
    let stray = "snapshots/0198c5a2-7b1e-7c3d-9f40-5a6b7c8d9e0f";
    bed.run(&format!("mkdir up/host/store/{stray}; sed -i '1i store_size = \"3500M\"' host.toml"))
        .ok();
    bed.restart_host_agent();
    let host = store_once(&bed, |mib| mib("size_mib") > 3200);
    let snapshots = host["store"]["snapshots_mib"].as_u64().unwrap();
    assert!((50..80).contains(&snapshots), "{host}");
    assert_eq!(host["used"]["disk_mib"], json!(2048 + snapshots));
    assert!(bed.run("paddock host ls").ok().contains(&format!("{snapshots}M snapshots")));
    bed.run(&format!("paddock host show standin | grep -E '^{snapshots}M .* s:old$'")).ok();
    bed.ssh("s", "ls /dev/shm/alive").ok();

    assert_eq!(
        bed.run("paddock orphan ls --json").json()[0]["name"],
        format!("hosts/standin/{stray}")
    );
    bed.run(&format!("paddock orphan rm hosts/standin/{stray}; test ! -e up/host/store/{stray}"))
        .ok();
    assert_eq!(bed.run("paddock orphan ls --json").ok(), "[]");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_host_with_only_ipv6_dials_by_it_and_looks_names_up_from_the_systems_ports() {
    let bed = Testbed::without_host();
    bed.run(&format!(
        "ip -6 route add default via {ORIGIN_V6}; echo 45000 45999 >/proc/sys/net/ipv4/ip_local_port_range
         echo '{ORIGIN} both.test\n{ORIGIN_V6} both.test' >names; kill -HUP $(cat dns.pid)
         nft 'add table inet stateless; add chain inet stateless in {{ type filter hook input priority 0; }}
              add rule inet stateless in iifname uplink udp dport != 45000-45999 drop'"
    ))
    .ok();
    bed.write(
        "host.toml",
        bed.host_config("standin", "up/host").replace("198.51.100.8/29", "2001:db8::/64"),
    );
    bed.make_sparse_store("up/host", "3G");
    bed.start_host("");
    bed.run("paddock up --no-host --no-demo --listen ::").ok();
    bed.wait_for_host();
    bed.create_session("s", "--allow both.test");
    assert_eq!(
        bed.ssh("s", "curl -sSf http://both.test").ok(),
        format!("both.test at {ORIGIN_V6}")
    );
    bed.run("ssh -o HostName=2001:db8::1 s@gateway true; curl -ksSf 'https://[2001:db8::1]:7420/readyz'").ok();
}
