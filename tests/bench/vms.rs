//! Creating, saving and forking real VMs, beside [`crate::bare`] ones on the same host.

use anyhow::Result;
use paddock_tests::{Testbed, Tier, eventually};

use crate::{
    SMALL,
    bare::{Bare, DIRTY_16_MIB, SETTLE},
    report::{Report, Target, figure, milliseconds, rounds},
    stages::{self, EXEC, Profile},
};

pub const EIGHT: &str = "f1 f2 f3 f4 f5 f6 f7 f8";
pub const ALL_ANSWER: &str =
    "printf '%s\\n' f{1..8} | xargs -P 8 -I NAME paddock exec NAME -- sh -c 'echo up'";

pub fn run(report: &mut Report) -> Result<()> {
    let bed = crate::testbed(Tier::Firecracker);
    let bare = Bare::on(&bed);
    create(report, &bed, &bare)?;
    create_from_pool(report, &bed, &bare)?;
    snapshot(report, &bed, &bare)?;
    fork(report, &bed, &bare)
}

fn create(report: &mut Report, bed: &Testbed, bare: &Bare<'_>) -> Result<()> {
    let mut profile = Profile::of(stages::CREATE);
    let [ours, printed, ended] = rounds(15, || {
        bare.until_host_is_idle();
        let ours = profile.time(bed, &format!("paddock create s {SMALL}"), Some(EXEC))?;
        bed.run("paddock rm s").ok();
        let [printed, ended, _] = bare.measure("restore 512")?;
        Ok([ours, printed, ended])
    })?;
    let mark = bare.mark();
    let work = format!("Create to first output{mark}");
    report.row(&work, "ms", &[ours.clone(), printed], Target::AtMost(1.15));
    let work = format!("The same, where the peer also waits for its command to end{mark}");
    report.row(&work, "ms", &[ours, ended], Target::AtMost(1.15));
    report.note(profile.table(&format!("a create{mark}")));
    Ok(())
}

fn create_from_pool(report: &mut Report, bed: &Testbed, bare: &Bare<'_>) -> Result<()> {
    let mut profile = Profile::of(stages::FROM_POOL);
    let [ours, printed, floor] = rounds(7, || {
        bed.run(&format!("paddock pool set base 1 {SMALL}")).ok();
        eventually(|| bed.run("paddock pool ls --json").json(), |pools| pools[0]["ready"] == 1);
        // The pool must not boot its next member on the CPU that is being timed.
        bed.sql("update pools set retry_at = 'infinity'");
        std::thread::sleep(SETTLE / 2);
        bare.until_host_is_idle();
        let ours = profile.time(bed, &format!("paddock create s {SMALL}"), Some(EXEC))?;
        bed.run(&format!("paddock rm s; paddock pool set base 0 {SMALL}")).ok();
        let [printed, _, second_command] = bare.measure("restore 512")?;
        Ok([ours, printed, second_command])
    })?;
    let mark = bare.mark();
    let work = format!("Create to first output from a warm pool{mark}");
    report.row(&work, "ms", &[ours, printed], Target::AtMost(0.2));
    let floor = figure(floor.median());
    report.note(format!("A second command in a bare VM prints after {floor} ms{mark}."));
    report.note(profile.table(&format!("a create from a warm pool{mark}")));
    Ok(())
}

fn snapshot(report: &mut Report, bed: &Testbed, bare: &Bare<'_>) -> Result<()> {
    bed.run("paddock create large --cpus 1 --memory 1G --disk 2G").ok();
    let mut profile = Profile::of(stages::SNAPSHOT);
    let [ours, full, diff] = rounds(5, || {
        bed.ssh("large", DIRTY_16_MIB).ok();
        bare.until_host_is_idle();
        let ours = profile.time(bed, "paddock snapshot create large it", None)?;
        bed.run("paddock snapshot rm large:it").ok();
        let [full] = bare.measure("snapshot 1024")?;
        let [diff] = bare.measure("diff 1024")?;
        Ok([ours, full, diff])
    })?;
    bed.run("paddock rm large").ok();
    let mark = bare.mark();
    let work = format!("Snapshot of 1 GiB with 16 MiB dirty, beside a full one{mark}");
    report.row(&work, "ms", &[ours.clone(), full], Target::AtMost(0.25));
    let work = format!("The same, beside a bare diff that is synced{mark}");
    report.row(&work, "ms", &[ours, diff], Target::AtMost(1.3));
    report.note(profile.table(&format!("a snapshot{mark}")));
    Ok(())
}

fn fork(report: &mut Report, bed: &Testbed, bare: &Bare<'_>) -> Result<()> {
    bed.run(&format!("paddock create s {SMALL}; {EXEC}")).ok();
    let [ours, restored, forked] = rounds(5, || {
        bare.until_host_is_idle();
        let ours = milliseconds(bed, &format!("paddock fork s {EIGHT}; {ALL_ANSWER}"))?;
        bed.run(&format!("paddock rm {EIGHT}")).ok();
        let [restored] = bare.measure("eight 512")?;
        let [forked] = bare.measure("fork 512")?;
        Ok([ours, restored, forked])
    })?;
    let mark = bare.mark();
    let work = format!("Fork into 8, until all answer{mark}");
    report.row(&work, "ms", &[ours.clone(), restored], Target::AtMost(1.1));
    let work = format!("The same, where the peer also saves its parent{mark}");
    report.row(&work, "ms", &[ours, forked], Target::AtMost(1.1));
    Ok(())
}
