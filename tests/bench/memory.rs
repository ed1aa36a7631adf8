//! The host's memory that guests hold: at rest, and after they have freed some.

use std::{thread::sleep, time::Duration};

use anyhow::Result;
use paddock_tests::{Testbed, Tier};

use crate::{
    bare::{Bare, SETTLE},
    report::{Report, Series, Target},
    vms::{ALL_ANSWER, EIGHT},
};

const SIZE: &str = "--cpus 1 --memory 2G --disk 1G";
const FILL: &str = "sudo mount -t tmpfs -o size=1100M tmpfs /mnt
    sudo dd if=/dev/zero of=/mnt/it bs=1M count=1024 status=none";

pub fn run(report: &mut Report) -> Result<()> {
    let bed = crate::testbed(Tier::Firecracker);
    let bare = Bare::on(&bed);
    freed(report, &bed, &bare)?;
    idle(report, &bed, &bare)
}

fn used(bare: &Bare<'_>) -> Result<f64> {
    bare.measure("").map(|[mib]| mib)
}

fn freed(report: &mut Report, bed: &Testbed, bare: &Bare<'_>) -> Result<()> {
    bed.run(&format!("paddock create s {SIZE}")).ok();
    let before = used(bare)?;
    bed.ssh("s", FILL).ok();
    let filled = used(bare)? - before;
    bed.ssh("s", "sudo umount /mnt").ok();
    sleep(Duration::from_secs(60));
    let figures = [used(bare)? - before, filled].map(Series::from);
    bed.run("paddock rm s").ok();
    let work =
        format!("Host memory a minute after a guest frees 1 GiB, beside before{}", bare.mark());
    report.row(&work, "MiB", &figures, Target::AtMost(0.25));
    Ok(())
}

fn idle(report: &mut Report, bed: &Testbed, bare: &Bare<'_>) -> Result<()> {
    sleep(SETTLE);
    let before = used(bare)?;
    bed.run(&format!("for name in {EIGHT}; do paddock create $name {SIZE}; done; {ALL_ANSWER}"))
        .ok();
    sleep(SETTLE);
    let with_sessions = used(bare)?;
    bed.run(&format!("paddock rm {EIGHT}")).ok();
    sleep(SETTLE);
    let after = used(bare)?;
    report
        .note(format!("{before} {with_sessions} {after} {}", bed.on_host("ls store/spares").ok()));
    let [peer] = bare.measure("memory 2048")?;
    let figures = [(with_sessions - before) / 8.0, peer].map(Series::from);
    let work = format!("Host memory for each idle 2G session{}", bare.mark());
    report.row(&work, "MiB", &figures, Target::MoreByAtMost(2.0));
    Ok(())
}
