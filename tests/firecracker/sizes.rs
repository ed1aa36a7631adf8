//! VMs of the sizes that people use, and a host that is full or has been upgraded.

use paddock_protocol::firecracker::Version;
use paddock_tests::{STARTED_BY_TEST, Testbed, eventually};
use serde_json::json;

use super::testbed;

const CHECKSUM: &str = "cat /dev/shm/* /proc/sys/kernel/random/boot_id | cksum";

fn firecracker_version(bed: &Testbed) -> Version {
    let hosts = bed.run("paddock host ls --json").json();
    let version = hosts[0]["vmm"].as_str().and_then(|vmm| vmm.split(' ').nth(1)?.parse().ok());
    version.unwrap_or_else(|| panic!("{hosts}"))
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn two_cpus_and_more_than_3g_pause_and_fork_with_their_memory() {
    let bed = testbed();
    // The emulated host has room for only one VM of 4G, so a copy starts after the original has paused.
    for (cpus, memory) in [(2, "2G"), (1, "4G")] {
        bed.run(&format!("paddock create big --cpus {cpus} --memory {memory} --disk 3G")).ok();
        assert_eq!(bed.ssh("big", "nproc").ok(), cpus.to_string());
        // The second snapshot is a diff. A guest takes its pages from above 4 GiB first.
        for name in ["first", "second"] {
            let before = bed
                .ssh("big", &format!("head -c 8M /dev/urandom >/dev/shm/{name}; {CHECKSUM}"))
                .ok();
            bed.run("paddock pause big").ok();
            assert_eq!(bed.ssh("big", CHECKSUM).ok(), before);
        }
        let before = bed.ssh("big", CHECKSUM).ok();
        bed.run("paddock pause big; paddock fork big copy").ok();
        assert_eq!(bed.ssh("copy", CHECKSUM).ok(), before);
        bed.run("paddock rm big copy").ok();
        bed.on_host("rm -r store/templates/*").ok();
    }
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_guest_with_all_its_memory_in_use_is_saved_and_is_then_limited_again() {
    let bed = testbed();
    let id = bed.create_session("full", "");
    let limit = || bed.on_host(&format!("cat /sys/fs/cgroup/paddock/{id}/memory.max")).ok();
    let before = limit();
    // The guest's page cache takes whatever the file in memory leaves.
    bed.ssh("full", "fallocate -l 200M /dev/shm/held; dd if=/dev/zero of=file bs=1M count=300")
        .ok();
    bed.run("paddock snapshot create full whole; paddock snapshot rm whole").ok();
    bed.ssh("full", "test -e /dev/shm/held").ok();
    assert_eq!(limit(), before);

    // A Firecracker that has discard gives the file's room back.
    let used = || {
        bed.on_host(&format!("du -m store/sessions/{id}/disk.ext4 | cut -f 1"))
            .ok()
            .parse::<u32>()
            .unwrap()
    };
    let with_file = used();
    bed.ssh("full", "rm file; sync").ok();
    if firecracker_version(&bed).has_discard() {
        eventually(used, |used| *used < with_file - 250);
    }
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_guests_clock_is_kept_in_time_and_a_stop_is_clean() {
    let bed = testbed();
    bed.create_session("one", "");
    bed.ssh("one", "sudo date --set '-1 hour'").ok();
    let lag =
        || super::time_on_host(&bed) - bed.ssh("one", "date +%s").ok().parse::<i64>().unwrap();
    eventually(lag, |seconds| seconds.abs() < 30);
    bed.run("paddock stop one").ok();
    let stopped = bed.event("one", json!({"kind": "lifecycle", "action": "stopped"}));
    assert!(stopped["detail"].is_null(), "{stopped}");
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn memory_that_a_newer_kernel_refuses_is_explained_and_the_disk_boots() {
    let bed = testbed();
    let id = bed.create_session("one", "");
    bed.ssh("one", "echo kept >work").ok();
    bed.run("paddock pause one").ok();
    let saved = format!("store/sessions/{id}/saved");
    bed.on_host(&format!(
        r#"sed -i "s/$(uname -r)/6.1.0-older/" {saved}/host-kernel.json; : >{saved}/state"#
    ))
    .ok();
    bed.run("paddock resume one").fails_with(&[
        "kernel 6.1.0-older",
        "`paddock stop one`",
        "`paddock start one`",
    ]);
    bed.run("paddock stop one; paddock start one").ok();
    assert_eq!(bed.ssh("one", "cat work").ok(), "kept");
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_shutdown_pauses_what_fits_and_powers_the_rest_off_cleanly() {
    let bed = testbed();
    bed.create_session("large", "");
    bed.run("paddock create small --cpus 1 --memory 256M --disk 1G").ok();
    let before = bed.ssh("small", &format!("touch /dev/shm/a; {CHECKSUM}")).ok();
    bed.ssh("large", "echo unsynced >work").ok();
    bed.on_host("fallocate -l $(($(df --output=avail -BM store | tail -n 1 | tr -d M) - 700))M store/ballast").ok();
    bed.run("paddock down").ok();
    bed.run(&format!(
        "env -u {STARTED_BY_TEST} paddock up --no-install --no-demo --store-size 18G"
    ))
    .ok();
    bed.prioritise_emulator();
    assert_eq!(bed.ssh("small", CHECKSUM).ok(), before);
    assert_eq!(bed.ssh("large", "cat work").ok(), "unsynced");
    bed.wait_until("paddock audit large --kind lifecycle | grep 'could not pause it'");
    bed.on_host(
        "test $(df --output=avail -BM store | tail -n 1 | tr -d M) -gt 2000; rm store/ballast",
    )
    .ok();
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn the_host_gets_back_what_a_guest_frees_and_the_guest_can_use_it_again() {
    let bed = testbed();
    let id =
        bed.run("paddock create lender --json --cpus 1 --memory 1G --disk 2G").json()["id"].take();
    let pid = bed.pid_on_host(&format!("store/sessions/{id}/run/process.json"));
    let held_mib = || {
        let kib = bed.on_host(&format!("awk '/RssAnon/ {{ print $2 }}' /proc/{pid}/status")).ok();
        kib.parse::<u32>().unwrap() / 1024
    };
    let fill = "head -c 450M /dev/zero >/dev/shm/large";
    let before =
        bed.ssh("lender", &format!("head -c 8M /dev/urandom >/dev/shm/kept; {CHECKSUM}")).ok();
    bed.run("paddock snapshot create lender early").ok();
    bed.ssh("lender", fill).ok();
    assert!(held_mib() > 450);
    bed.ssh("lender", "rm /dev/shm/large").ok();
    eventually(held_mib, |held| *held < 200);

    // This snapshot is a diff, and may find the balloon still inflated.
    bed.run("paddock pause lender").ok();
    assert_eq!(bed.ssh("lender", CHECKSUM).ok(), before);
    bed.wait_until("ssh lender@gateway free -m | awk '/Mem:/ { exit $3 > 250 }'");
    bed.run("paddock snapshot rm lender:early; paddock rm lender").ok();
}
