//! The host's memory that guests hold: at rest, and after they have freed some.

use std::{thread::sleep, time::Duration};

use anyhow::Result;
use paddock_tests::{Testbed, Tier};

use crate::{
    bare::{Bare, SETTLE},
    report::{Report, Series, Target, figure},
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

/// The first eight sessions also have the host make its spares, which are a cost of the host and not of a session.
fn idle(report: &mut Report, bed: &Testbed, bare: &Bare<'_>) -> Result<()> {
    let used_after = |script: &str| {
        bed.run(script).ok();
        sleep(SETTLE);
        used(bare)
    };
    let create = format!("for name in {EIGHT}; do paddock create $name {SIZE}; done; {ALL_ANSWER}");
    let remove = format!("paddock rm {EIGHT}");
    let unused = used(bare)?;
    let before = used_after(&format!("{create}; {remove}"))?;
    let spares = bed.on_host("ls store/spares | wc -l").ok();
    report.note(format!(
        "Once eight sessions have come and gone, the host has {spares} spares and holds {} MiB more{}.",
        figure(before - unused),
        bare.mark(),
    ));
    let with_sessions = used_after(&create)?;
    bed.run(&remove).ok();
    let [peer] = bare.measure("memory 2048")?;
    let figures = [(with_sessions - before) / 8.0, peer].map(Series::from);
    let work = format!("Host memory for each idle 2G session{}", bare.mark());
    report.row(&work, "MiB", &figures, Target::MoreByAtMost(2.0));
    Ok(())
}
