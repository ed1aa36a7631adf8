//! Creating, saving and forking real VMs, beside [`crate::bare`] ones on the same host.

use anyhow::Result;
use paddock_tests::{ORIGIN, Testbed, Tier, eventually};

use crate::{
    SMALL,
    bare::{DIRTY_16_MIB, SETTLE},
    report::{Report, Target, medians, milliseconds, number},
    stages::{self, EXEC, Profile},
};

const ROUNDS: usize = 5;
const FORKS: &str = "f1 f2 f3 f4 f5 f6 f7 f8";

pub fn run(report: &mut Report) -> Result<()> {
    let bed = crate::testbed(Tier::Firecracker);
    let (program, mark) = if bed.is_emulated() {
        (prepare_emulated(&bed), ", emulated")
    } else {
        (crate::own_path(), "")
    };
    let bare = |arguments: &str| number(&bed.on_host(&format!("{program} bare {arguments}")).ok());
    let create = format!("paddock create s {SMALL}");
    let all_answer =
        format!("printf '%s\\n' {FORKS} | xargs -P 8 -I NAME paddock exec NAME -- sh -c 'echo up'");

    let mut profile = Profile::of(stages::CREATE);
    let figures = medians(ROUNDS, || {
        let ours = profile.time(&bed, &create, Some(EXEC))?;
        bed.run("paddock rm s").ok();
        Ok([ours, bare("restore 512 1")?])
    })?;
    report.row(&format!("Create to first output{mark}"), "ms", figures, Target::AtMost(1.2));
    report.note(profile.table(&format!("a create{mark}")));

    let mut profile = Profile::of(stages::FROM_POOL);
    let figures = medians(ROUNDS, || {
        bed.run(&format!("paddock pool set base 1 {SMALL}")).ok();
        eventually(|| bed.run("paddock pool ls --json").json(), |pools| pools[0]["ready"] == 1);
        // The pool must not boot its next member on the CPU that is being timed.
        bed.sql("update pools set retry_at = 'infinity'");
        std::thread::sleep(SETTLE / 2);
        let ours = profile.time(&bed, &create, Some(EXEC))?;
        bed.run(&format!("paddock rm s; paddock pool set base 0 {SMALL}")).ok();
        Ok([ours, bare("restore 512 1")?])
    })?;
    report.row(&format!("The same from a warm pool{mark}"), "ms", figures, Target::AtMost(0.3));
    report.note(profile.table(&format!("a create from a warm pool{mark}")));

    bed.run("paddock create large --cpus 1 --memory 1G --disk 2G").ok();
    let mut profile = Profile::of(stages::SNAPSHOT);
    let figures = medians(3, || {
        bed.ssh("large", DIRTY_16_MIB).ok();
        let ours = profile.time(&bed, "paddock snapshot create large it", None)?;
        bed.run("paddock snapshot rm large:it").ok();
        Ok([ours, bare("snapshot 1024 1")?])
    })?;
    report.row(
        &format!("Snapshot of 1 GiB with 16 MiB dirty{mark}"),
        "ms",
        figures,
        Target::AtMost(0.2),
    );
    report.note(profile.table(&format!("a snapshot{mark}")));

    bed.run(&format!("paddock rm large; {create}; {EXEC}")).ok();
    let figures = medians(3, || {
        let ours = milliseconds(&bed, &format!("paddock fork s {FORKS}; {all_answer}"))?;
        bed.run(&format!("paddock rm {FORKS}")).ok();
        Ok([ours, bare("restore 512 8")?])
    })?;
    report.row(&format!("Fork into 8, until all answer{mark}"), "ms", figures, Target::AtMost(1.5));

    bed.run("paddock rm s").ok();
    let before = bare("")?;
    bed.run(&format!("for name in {FORKS}; do paddock create $name {SMALL}; done; {all_answer}"))
        .ok();
    std::thread::sleep(SETTLE);
    let ours = (bare("")? - before) / 8.0;
    bed.run(&format!("paddock rm {FORKS}")).ok();
    std::thread::sleep(SETTLE);
    report.row(
        &format!("Host memory for each idle session{mark}"),
        "MiB",
        [ours, bare("memory 512 8")?],
        Target::MoreByAtMost(2.0),
    );
    Ok(())
}

/// Gives the emulated host this program, and room on its one CPU for a parent and eight forks.
fn prepare_emulated(bed: &Testbed) -> String {
    bed.run(&format!("cp {} www/bench", crate::own_path())).ok();
    bed.on_host(&format!(
        "busybox wget -qO ../bench http://{ORIGIN}/files/bench; chmod +x ../bench"
    ))
    .ok();
    bed.on_host(r"sed -i '/^\[capacity\]/a cpus = 16' /etc/paddock/host.toml").ok();
    bed.kill_host_agent();
    eventually(
        || bed.run("paddock host ls --json").json(),
        |hosts| hosts[0]["capacity"]["cpus"] == 16,
    );
    "../bench".to_owned()
}
