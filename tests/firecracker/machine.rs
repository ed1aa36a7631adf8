//! A VM as an ordinary machine.

use crate::testbed;

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn everyday_commands_work_as_on_a_stock_debian_server() {
    let bed = testbed();
    bed.compare_with_stock_debian();
    // The stock server has no kernel of its own, so these have nothing to be compared with.
    for (command, expected) in [
        ("cat /proc/sys/vm/max_map_count", "1048576"),
        ("findmnt -no FSTYPE /dev/mqueue; findmnt -no FSTYPE /sys/fs/cgroup", "mqueue\ncgroup2"),
        ("stat -c %a /dev/fuse /dev/net/tun | xargs", "666 666"),
        ("unshare --user --map-root-user --net id -un", "root"),
        (
            "truncate -s 8M disk; /sbin/mkfs.ext4 -q disk; sudo mount -o loop disk /mnt; ls /mnt",
            "lost+found",
        ),
    ] {
        assert_eq!(bed.ssh("box", command).ok(), expected);
    }
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_run_whose_command_is_killed_for_memory_says_which_flag_to_raise() {
    let bed = testbed();
    bed.start_providers();
    let _ = bed.start_run("one", "-- sh -c 'tail /dev/zero || exit 2'");
    let reason = bed.report("one", "failed")["reason"].to_string();
    assert!(reason.contains("tail") && reason.contains("`--memory 1G`"), "{reason}");
}
