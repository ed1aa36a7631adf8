//! A session as an ordinary machine: the comparison with Debian, names, and running out of disk.

use paddock_tests::{Testbed, heavy, quote};
use serde_json::json;

#[test]
fn everyday_commands_work_as_on_a_stock_debian_server() {
    let _turn = heavy();
    Testbed::shared().compare_with_stock_debian();
}

#[test]
fn records_are_looked_up_only_for_names_that_a_rule_spells_out() {
    let bed = Testbed::shared();
    bed.create_session("exact", "--allow db.origin.test:27017 --allow '*.db.origin.test'");
    bed.write("observe.toml", "mode = 'observe'");
    bed.create_session("wide", "--allow '*.origin.test' --policy observe.toml");
    let cluster = "dig +short _mongodb._tcp.db.origin.test SRV db.origin.test TXT | wc -l";
    let made_up = "dig +short smuggled.db.origin.test TXT _smuggled._tcp.db.origin.test SRV \
                   _mongodb._tcp.smuggled.db.origin.test SRV smuggled.test MX";
    let before = bed.packets_seen();
    assert_eq!(bed.ssh("wide", &format!("{cluster}; {made_up}")).ok(), "0");
    assert_eq!(bed.ssh("exact", made_up).ok(), "");
    assert_eq!(bed.packets_seen(), before);

    assert_eq!(bed.ssh("exact", cluster).ok(), "41");
    bed.event(
        "exact",
        json!({"kind": "dns", "query": "SRV", "verdict": "allowed", "rule": "db.origin.test:27017"}),
    );
    bed.run("paddock deny exact db.origin.test").ok();
    assert_eq!(bed.ssh("exact", cluster).ok(), "0");
}

#[test]
fn names_below_localhost_are_loopback() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let found = "getent ahosts App.localhost a.b.localhost. | cut -d ' ' -f 1 | sort -u | xargs";
    assert_eq!(bed.ssh("s", found).ok(), "127.0.0.1 ::1");
    let others = "dig +short localhost.test notlocalhost | cut -d . -f -2 | xargs";
    assert_eq!(bed.ssh("s", others).ok(), "198.18 198.18");
}

#[test]
fn a_host_can_give_names_addresses_of_another_range_and_old_ones_keep_working() {
    let bed = Testbed::standin();
    bed.create_session("s", "--allow www.origin.test");
    let old = bed.ssh("s", "dig +short www.origin.test").ok();
    // Python does not take this range for private.
    bed.run("echo 'name_range = \"100.64.0.0/16\"' >>host.toml").ok();
    bed.start_host("");
    let guard = "import ipaddress, socket
assert not ipaddress.ip_address(socket.gethostbyname('www.origin.test')).is_private";
    bed.wait_until(&format!("ssh s@gateway {}", quote(&format!("python3 -c {}", quote(guard)))));
    for flags in [String::new(), format!("--resolve www.origin.test:443:{old}")] {
        let page = bed.ssh("s", &format!("curl -sS {flags} https://www.origin.test")).ok();
        assert!(page.starts_with("www.origin.test at"), "{page}");
    }
}

#[test]
fn a_full_disk_is_an_event_and_the_reason_of_a_run_that_fails() {
    let bed = Testbed::shared();
    bed.start_providers();
    // The filler leaves no word of its failure.
    let fill = "for size in 256M 16M 1M; do while fallocate -l $size $(mktemp); do :; done; done 2>/dev/null; false";
    let fill = quote(fill);
    for (name, flags) in [
        ("setup", format!("--setup {fill} -- true")),
        ("command", format!("-- sh -c {fill}")),
        ("check", format!("--check {fill} -- true")),
    ] {
        let _ = bed.start_run(name, &format!("--disk 2G {flags}"));
        let reason = bed.report(name, "failed")["reason"].to_string();
        assert!(
            reason.contains("disk of 2G was full") && reason.contains("`--disk 4G`"),
            "{reason}"
        );
    }
    bed.event("command", json!({"kind": "system", "op": "disk_full", "source": "guest"}));
}
