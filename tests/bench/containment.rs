//! A quarantine and a block of 1,000 sessions on 100 hosts. Each command returns once every host has confirmed.

use anyhow::{Result, ensure};

use crate::{
    report::{Report, milliseconds, rounds},
    scale,
};

const SESSIONS: usize = 1000;
const HOSTS: usize = 100;
const TARGET_MILLISECONDS: f64 = 2000.0;

pub fn run(report: &mut Report) -> Result<()> {
    let bed = scale::simulated_fleet(SESSIONS, HOSTS);
    let count = |state: &str| format!("paddock ls --state {state} --json | grep -c '\"template\"'");
    let [block, quarantine] = rounds(5, || {
        let block = milliseconds(&bed, "paddock block add paste.example")?;
        bed.run("paddock block rm paste.example").ok();
        let quarantine = milliseconds(&bed, "paddock quarantine add --all")?;
        let paused = bed.run(&count("paused")).ok();
        ensure!(paused == SESSIONS.to_string(), "only {paused} sessions are paused");
        bed.run("paddock quarantine rm --all").ok();
        bed.wait_until(&format!("[ $({}) = {SESSIONS} ]", count("running")));
        Ok([block, quarantine])
    })?;
    report.row_without_peer(
        "Blocking a name for 1,000 sessions",
        "ms",
        &block,
        TARGET_MILLISECONDS,
    );
    report.row_without_peer(
        "A quarantine of 1,000 sessions",
        "ms",
        &quarantine,
        TARGET_MILLISECONDS,
    );
    Ok(())
}
