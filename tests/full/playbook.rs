//! `paddock install` on a rented server, with the client and the package that `make dist` has built.

use paddock_tests::SITE;
use serde_json::json;

use super::rented::{FIRST_RELEASE, Rented, SSH, cached_firecracker, newest_firecracker};

const SMALL: &str = "--cpus 1 --memory 512M --disk 2G";
const WITH_SETTINGS: &str = "-- -e @settings.json";

fn start_sleeper(machine: &Rented, name: &str) {
    machine.run(&format!("paddock create {name} {SMALL} --allow www.origin.test")).ok();
    machine
        .run(&format!("ssh {name}@gateway 'setsid -f sleep 86400 </dev/null >/dev/null 2>&1'"))
        .ok();
}

fn assert_sleeps_on(machine: &Rented, name: &str) {
    machine
        .run(&format!("ssh {name}@gateway 'pgrep -x sleep && curl -sSf https://www.origin.test'"))
        .ok();
}

#[test]
fn a_fresh_machine_is_checked_installed_accepted_and_survives_a_reboot() {
    let machine = Rented::boot();
    machine.write_settings(&newest_firecracker(), &[]);
    let theirs =
        || machine.as_root("nft list table inet theirs; cat /etc/ssh/sshd_config /etc/fstab").ok();
    let everything = || {
        machine.as_root("dpkg-query -W; ls -A /etc /var/lib /var/cache; ls /var/tmp | grep -c paddock || true").ok()
    };
    let before = theirs();

    let untouched = everything();
    machine.as_root("rmmod kvm_amd kvm").ok();
    machine.install(WITH_SETTINGS).fails_with(&[
        "failed",
        "modprobe kvm_amd",
        "Nothing was changed",
    ]);
    assert_eq!(everything(), untouched);
    machine.as_root("modprobe kvm_amd").ok();

    let said = machine.install(WITH_SETTINGS).ok();
    for words in ["a probe guest ran", "one of 2 CPU, 2G memory, 10G disk", "was denied"] {
        assert!(said.contains(words), "{said}");
    }
    let report = machine.as_root("paddock doctor --full --fetch www.origin.test --report /tmp/report >&2; cat /tmp/report").ok();
    println!("{report}");
    assert!(
        report.contains("fork") && !report.contains("rented") && !report.contains("pdk_"),
        "{report}"
    );
    let roots = machine.as_root("ps -o uid= -C paddock | grep -cx ' *0'").ok();
    assert_eq!(roots, "1", "more than the supervisor is root");
    machine.as_root("test -s /usr/share/man/man1/paddock-create.1; bash -n /usr/share/bash-completion/completions/paddock").ok();
    machine.as_root("losetup --noheadings --output DIO | grep 1; bash -c ': </dev/tcp/::1/7420 </dev/tcp/::1/2222'").ok();

    start_sleeper(&machine, "demo");
    let boot = machine.as_root("cat /proc/sys/kernel/random/boot_id; systemd-run --quiet --on-active=1 systemctl reboot").ok();
    machine.wait_until(&format!("[ $({SSH} cat /proc/sys/kernel/random/boot_id) != {boot} ]"));
    machine.wait_until("paddock audit demo --kind lifecycle | grep resumed");
    assert_sleeps_on(&machine, "demo");

    // A second install remembers the settings.
    let again = machine.install("").ok();
    assert!(again.contains("changed=0 "), "{again}");
    assert_eq!(theirs(), before);
}

#[test]
fn sessions_a_snapshot_and_a_run_carry_on_through_an_upgrade_from_the_first_release() {
    let machine = Rented::boot();
    machine.write_settings(&cached_firecracker(), &[("store_size", "24G")]);
    // Ansible refuses outputs that do not block.
    machine.run(&format!("{FIRST_RELEASE}/paddock install renter@rented {WITH_SETTINGS} --timeout 120 2>&1 | tee install.log")).ok();
    machine.run(&format!("mv bin/paddock client; ln -s {FIRST_RELEASE}/paddock bin")).ok();
    machine.start_providers();
    start_sleeper(&machine, "running");
    machine.run("paddock fork running paused; paddock pause paused; paddock snapshot create running before").ok();
    let agent = "sh -c 'until [ -e /tmp/done ]; do sleep 1; done; echo new >notes.txt'";
    machine.run(&format!("paddock run night --repo github.com/acme/web {SMALL} --check 'grep new notes.txt' -- {agent}")).ok();
    let vms = machine.as_root("cat /sys/fs/cgroup/paddock/*/cgroup.procs").ok();

    // The upgrade also brings another Firecracker, if the test has one, and a larger store.
    machine.run("mv client bin/paddock").ok();
    machine.write_settings(&newest_firecracker(), &[("store_size", "28G")]);
    machine.install(WITH_SETTINGS).ok();
    assert_eq!(
        machine.as_root("cat /sys/fs/cgroup/paddock/*/cgroup.procs").ok(),
        vms,
        "the upgrade restarted a VM"
    );
    println!(
        "{}",
        machine.wait_until("paddock host ls --json | grep '\"size_mib\": 28'; paddock host ls")
    );
    machine.run("paddock create restored --from running:before --allow www.origin.test").ok();
    for name in ["running", "paused", "restored"] {
        assert_sleeps_on(&machine, name);
    }
    machine.run("ssh night@gateway touch /tmp/done; paddock wait night || { paddock report night; false; }").ok();
    machine.run("paddock pause running; paddock resume running").ok();
    assert_sleeps_on(&machine, "running");
}

/// The new machine also gets a certificate by ACME, and reaches Postgres as from another machine.
#[test]
fn a_backup_brings_the_users_and_a_runs_work_to_a_new_machine() {
    let old = paddock_tests::Testbed::standin();
    old.start_providers();
    old.start_run("night", "-- sh -c 'echo new >notes.txt'").ok();
    old.report("night", "succeeded");
    old.run("paddock backup create saved.tar").ok();

    let machine = Rented::boot();
    std::fs::copy(old.folder.join("saved.tar"), machine.folder.join("saved.tar")).unwrap();
    drop(old);
    let pebble = json!({"pebble": {
        "listenAddress": ":9443", "managementListenAddress": ":9444", "certificate": "origin.crt", "privateKey": "origin.key",
        "httpPort": 80, "tlsPort": 443,
    }});
    machine.write("pebble.json", pebble.to_string());
    machine.background("pebble", "env PEBBLE_VA_NOSLEEP=1 PEBBLE_WFE_NONCEREJECT=0 nsenter --net=internet.ns pebble -config pebble.json");
    machine.set_dns_record("paddock.a.test", SITE);
    machine.wait_until("curl -sf https://acme.origin.test:9444/roots/0 >>bundle.crt");
    let more = json!({"paddock_server_acme_directory": "https://acme.origin.test:9443/dir", "paddock_database_over_tcp": true, "paddock_address": "127.0.0.1"});
    machine.write_settings(&newest_firecracker(), &[]);
    machine
        .install(&format!(
            "--restore saved.tar --domain paddock.a.test {WITH_SETTINGS} -e '{more}'"
        ))
        .ok();
    assert_eq!(machine.run("curl -sS https://paddock.a.test:7420/readyz").ok(), "ok");
    assert!(machine.run("paddock diff night").ok().contains("+new"));
    machine.as_root("systemctl is-enabled certbot.timer; cd /var/lib/paddock/server; runuser -u paddock -- paddock backup create backup.tar").ok();
}
