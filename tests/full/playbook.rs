//! `paddock install` on a fresh Debian machine, whose emulated CPU runs real Firecracker.

use std::{path::PathBuf, process::Command};

use paddock_agent_host::{
    config::DEFAULT_CACHE_DIR,
    images::{BASE, TOOLBOX, firecracker, short_hash},
};
use paddock_local::qemu_with_interrupt_fix;
use paddock_tests::{SITE, Testbed, World, quote, shell_line};
use serde_json::json;

const ON_MACHINE: &str = "ssh -o ConnectTimeout=60 renter@rented";

fn firecracker_folder() -> PathBuf {
    let cache = DEFAULT_CACHE_DIR.as_ref();
    Some(firecracker::official_folder(cache))
        .filter(|folder| folder.exists())
        .unwrap_or(firecracker::fallback_folder(cache))
}

fn machine_image() -> PathBuf {
    let cached = [
        TOOLBOX.folder(DEFAULT_CACHE_DIR.as_ref()),
        BASE.folder(DEFAULT_CACHE_DIR.as_ref()),
        firecracker_folder(),
    ];
    let script = include_str!("machine.sh");
    let folder = PathBuf::from(format!(
        "{}/machine-{}",
        env!("CARGO_TARGET_TMPDIR"),
        short_hash(format!("{script}{cached:?}").as_bytes())
    ));
    if !folder.join("disk").exists() {
        let cleared = Command::new("rm").args(["-rf", "--one-file-system"]).arg(&folder).status();
        assert!(cleared.is_ok_and(|status| status.success()));
        std::fs::create_dir_all(&folder).expect("a folder for the machine");
        let built = Command::new("sh")
            .args(["-c", script, "sh"])
            .args(cached)
            .current_dir(&folder)
            .output()
            .expect("sh");
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    }
    folder
}

fn rent_machine() -> World {
    let image = machine_image().display().to_string();
    let world = World::create(&World::unique_name(), &Testbed::programs(), false).expect("a world");
    let forwards =
        [22, 80, 2222, 7420].map(|port| format!(",hostfwd=tcp:{SITE}:{port}-:{port}")).concat();
    let qemu = qemu_with_interrupt_fix(&world.folder).expect("a library");
    let qemu = shell_line(&qemu);
    world.background(
        "machine",
        &format!(
            "{qemu} -nodefaults -display none -serial stdio -accel tcg,thread=single -smp 1 -cpu EPYC,+svm,+npt,check=off -m 4096 \
             -kernel {image}/vmlinuz -initrd {image}/initrd -append 'root=/dev/vda rw console=ttyS0 quiet mitigations=off net.ifnames=0' \
             -drive file={image}/disk,format=raw,if=virtio,snapshot=on -netdev user,id=net,ipv6=off{forwards} -device virtio-net-pci,netdev=net,romfile="
        ),
    );
    world.write("ssh/config", format!("Host rented\n  HostName {SITE}\n  IdentityFile {image}/key\n  StrictHostKeyChecking accept-new\n"));
    world.wait_until(&format!(
        "{ON_MACHINE} sudo tee /usr/local/share/ca-certificates/testbed.crt <ca.crt"
    ));
    let settings = json!({
        "paddock_server_settings": {"defaults": {"cpus": 1, "memory": "512M", "disk": "2G"}},
        "paddock_host_settings": {
            "emulated": true, "deadline_factor": 10.0, "store_size": "6G", "firecracker_dir": firecracker_folder(),
            "trusted_cas": ["/usr/local/share/ca-certificates/testbed.crt"], "egress": {"permit_ranges": ["198.51.100.8/29"]},
        },
    });
    world.write("settings.json", settings.to_string());
    world
}

#[test]
fn the_playbook_installs_changes_nothing_again_and_survives_a_reboot_and_an_upgrade() {
    let world = rent_machine();
    let there =
        |script: &str| world.run(&format!("{ON_MACHINE} sudo sh -ec {}", quote(&quote(script))));
    // Ansible refuses outputs that do not block.
    let install = |command: &str| {
        world.run(&format!("{command} --timeout 120 2>&1 | tee -a install.log")).ok()
    };
    let theirs = || there("nft list table inet theirs; cat /etc/ssh/sshd_config /etc/fstab").ok();
    let before = theirs();

    install("paddock install renter@rented -- -e @settings.json");
    world.run("paddock create demo --allow www.origin.test; ssh demo@gateway 'setsid -f sleep 86400 </dev/null >/dev/null 2>&1'").ok();
    let is_well =
        || world.run("ssh demo@gateway 'pgrep -x sleep && curl -sSf https://www.origin.test'").ok();
    is_well();
    assert!(world.run("paddock host ls").ok().contains("firecracker 1."));
    assert_eq!(
        there("ps -o uid= -C paddock | grep -cx ' *0'").ok(),
        "1",
        "more than the supervisor is root"
    );
    there("paddock doctor; test -s /usr/share/man/man1/paddock-create.1; bash -n /usr/share/bash-completion/completions/paddock").ok();

    // A second install remembers the settings.
    let again = install("paddock install renter@rented --");
    assert!(again.contains("changed=0 "), "{again}");

    let boot = there(
        "cat /proc/sys/kernel/random/boot_id; systemd-run --quiet --on-active=1 systemctl reboot",
    )
    .ok();
    world.wait_until(&format!("[ $({ON_MACHINE} cat /proc/sys/kernel/random/boot_id) != {boot} ]"));
    world.wait_until("paddock audit demo --kind lifecycle | grep resumed");
    is_well();
    assert_eq!(theirs(), before);

    // A newer build, with a certificate by ACME, and Postgres reached as from another machine.
    let pebble = json!({"pebble": {
        "listenAddress": ":9443", "managementListenAddress": ":9444", "certificate": "origin.crt", "privateKey": "origin.key",
        "httpPort": 80, "tlsPort": 443,
    }});
    world.write("pebble.json", pebble.to_string());
    world.background("pebble", "env PEBBLE_VA_NOSLEEP=1 PEBBLE_WFE_NONCEREJECT=0 nsenter --net=internet.ns pebble -config pebble.json");
    world.set_dns_record("paddock.a.test", SITE);
    world.wait_until("curl -sf https://acme.origin.test:9444/roots/0 >>bundle.crt");
    let vm = there("update-ca-certificates >&2; pgrep -x firecracker").ok();
    let more = json!({"paddock_server_acme_directory": "https://acme.origin.test:9443/dir", "paddock_database_over_tcp": true, "paddock_address": "127.0.0.1"});
    world.run("mkdir newer; cp $(command -v paddock paddock-guest) newer").ok();
    let version = there("dpkg-query -W paddock").ok();
    install(&format!("newer/paddock install renter@rented --domain paddock.a.test -- -e '{more}'"));
    assert_ne!(there("dpkg-query -W paddock").ok(), version);
    assert_eq!(world.run("curl -sS https://paddock.a.test:7420/readyz").ok(), "ok");
    is_well();
    assert_eq!(there("pgrep -x firecracker").ok(), vm, "the upgrade restarted the VM");
    world.run("paddock doctor --fetch www.origin.test").ok();
    there("cd /var/lib/paddock/server; runuser -u paddock -- paddock backup create backup.tar")
        .ok();
}
