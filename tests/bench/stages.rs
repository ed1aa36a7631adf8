//! What each stage of a create adds on the stand-in, where no emulation hides it. The host logs its steps.

use anyhow::{Context, Result};
use chrono::DateTime;
use paddock_tests::Tier;

use crate::{
    SMALL,
    report::{Report, figure, medians, numbers},
};

/// The step that ends each stage.
const STAGES: [(&str, &str); 7] = [
    ("start", "The CLI, the API, placement and the link"),
    ("disk-created", "The record and the disk, synced"),
    ("network-created", "The namespace, its link and nftables"),
    ("egress-attached", "Handing sockets to the egress process"),
    ("vmm-spawned", "Starting the VMM's process"),
    ("guest-identified", "The stand-in's own boot, and the guest's identity"),
    ("ready", "Saving the facts"),
];

pub fn run(report: &mut Report) -> Result<()> {
    let bed = crate::testbed(Tier::StandIn);
    let now = "echo $EPOCHREALTIME";
    let figures: [f64; STAGES.len() + 2] = medians(21, || {
        let times = numbers(
            &bed.run(&format!(
                "{now}; paddock create s {SMALL} >&2; {now}; paddock exec s -- echo >&2; {now}"
            ))
            .ok(),
        )?;
        let log = bed.read("up/logs/host.log");
        bed.run("paddock rm s").ok();
        let mut ends = vec![times[0]];
        for (step, _) in STAGES {
            let line = log
                .lines()
                .rfind(|line| line.ends_with(&format!("step=\"{step}\"")))
                .with_context(|| format!("no step {step}"))?;
            ends.push(
                DateTime::parse_from_rfc3339(line.split(' ').next().unwrap_or_default())?
                    .timestamp_micros() as f64
                    / 1e6,
            );
        }
        ends.extend(&times[1..]);
        Ok(std::array::from_fn(|stage| (ends[stage + 1] - ends[stage]) * 1e3))
    })?;
    let names = STAGES
        .into_iter()
        .map(|(_, name)| name)
        .chain(["The report, back to the CLI", "`paddock exec`, until it has ended"]);
    let rows: String =
        names.zip(figures).map(|(name, time)| format!("\n| {name} | {} |", figure(time))).collect();
    report.note(format!("| Stage of a create on the stand-in | ms |\n|---|---|{rows}"));
    Ok(())
}
