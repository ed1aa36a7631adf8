//! `paddock sync --watch` on a tree of 20,000 files.

use anyhow::Result;
use paddock_tests::{Tier, work::SMALL};

use crate::report::{Report, figure, milliseconds, numbers, percentile};

const TREE: &str = r"git init -q; printf 'node_modules/\n*.o\n*.log\n/dist\n.env*\n' >.gitignore
    for folder in src/{1..40}/{1..25}; do
        mkdir -p $folder; for file in $folder/{1..20}.txt; do echo $file >$file; done
    done
    git add .; git -c user.name=bench -c user.email=bench -c gc.auto=0 commit -qm tree";
const EDITS: usize = 15;
const IDLE_SECONDS: f64 = 10.0;

pub fn run(report: &mut Report) -> Result<()> {
    let bed = crate::testbed(Tier::StandIn);
    bed.in_folder("tree", TREE).ok();
    let first =
        milliseconds(&bed, &format!("env -C tree paddock work --detach {SMALL} >/dev/null 2>&1"))?;
    let again = milliseconds(&bed, "env -C tree paddock sync tree >/dev/null 2>&1")?;
    bed.background("watch", "env -C tree paddock sync tree --watch");
    bed.wait_for_text("watch.log", "Watching");

    // Both sides share this machine's clock. Each file holds the time of its writing, and the other side
    // prints how much later it saw that.
    let file = "src/7/7/$n.txt";
    let write = format!(
        "for n in {{1..{EDITS}}}; do sleep 1.$((n * 37 % 100)); echo at $EPOCHREALTIME >{file}; done"
    );
    let read = format!(
        "for n in {{1..{EDITS}}}; do until read -r word time <{file} && [ $word = at ]; do sleep 0.02; done
         echo $(((${{EPOCHREALTIME/./}} - ${{time/./}}) / 1000)); done"
    );
    let in_guest = |script: &str| {
        let script = format!("cd /workspace/repo; {script}");
        format!("paddock exec tree -- bash -c {} </dev/null", paddock_tests::quote(&script))
    };
    let up = format!("({write}) & {}; wait", in_guest(&read));
    let down = format!("{} & {read}; wait", in_guest(&write)).replace("src/7/7", "src/8/8");
    for (way, script) in [("to the session", up), ("to the laptop", down)] {
        let delays = numbers(&bed.in_folder("tree", &script).ok())?;
        let [median, slowest] = [50, 99].map(|percent| percentile(delays.iter().copied(), percent));
        let work =
            format!("One file of 20,000 {way}, slowest of {EDITS} (median {} ms)", figure(median));
        report.row_without_peer(&work, "ms", &slowest.into(), 2000.0);
    }

    let ticks = "awk '{ print $14 + $15 }' /proc/$(cat watch.pid)/stat";
    let used = numbers(&bed.run(&format!("sleep 2; {ticks}; sleep {IDLE_SECONDS}; {ticks}")).ok())?;
    report.note(format!(
        "On that tree, `paddock work --detach` takes {} ms, and a sync with no change {} ms. An idle watch \
         takes {}% of one of the laptop's cores.",
        figure(first),
        figure(again),
        figure((used[1] - used[0]) / IDLE_SECONDS),
    ));
    Ok(())
}
