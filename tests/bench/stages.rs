//! Where the time of a create or a snapshot goes, from the steps that the host logs.

use anyhow::{Context, Result};
use chrono::DateTime;
use paddock_tests::{Testbed, Tier, eventually};

use crate::{
    SMALL,
    report::{Report, Target, figure, numbers, percentile, rounds},
};

/// Each stage, after the step that ends it. The first stage is all that is outside these steps.
type Stages = &'static [(&'static str, &'static str)];

pub const CREATE: Stages = &[
    ("start", "The CLI, the API, placement, the intent and the report"),
    ("disk-created", "The record and the disk, synced"),
    ("network-created", "The namespace, its link and nftables"),
    ("egress-attached", "Handing sockets to the egress process"),
    ("vmm-spawned", "Laying out the jail, and starting its process"),
    ("vm-started", "The jailer, and loading the snapshot"),
    ("guest-identified", "Until the guest has its identity"),
    ("ready", "Saving the facts"),
];
pub const FROM_POOL: Stages = &[
    ("rename", "The CLI, the API, the intent, the new policy and the report"),
    ("renamed", "Until the guest has its identity"),
];
pub const SNAPSHOT: Stages = &[
    ("snapshot", "The CLI, the API, the intent and the report"),
    ("guest-synced", "The guest writing out its disk, and sending the rest of its audit log"),
    ("memory-cloned", "Cloning the last memory file"),
    ("memory-written", "Firecracker writing the dirty pages"),
    ("snapshot-committed", "Cloning memory, state and disk, synced"),
    ("thawed", "Until the guest has its clock back"),
];
pub const EXEC: &str = "paddock exec s -- sh -c 'echo up'";

/// On the stand-in no emulation hides what Paddock adds.
pub fn run(report: &mut Report) -> Result<()> {
    let first_release = Testbed::programs().join("../tmp/0.1.0-optimised").canonicalize()?;
    let mut old = Testbed::without_standin("bench-0.1.0", Tier::StandIn, false);
    old.reinstall_from(&first_release);
    let new = crate::testbed(Tier::StandIn);
    let mut profiles = [Profile::of(CREATE), Profile::of(CREATE)];
    let own_stages = |profile: &mut Profile, bed: &Testbed| {
        let whole = profile.time(bed, &format!("paddock create s {SMALL}"), Some(EXEC))?;
        bed.run("paddock rm s").ok();
        anyhow::Ok(whole - profile.latest("guest-identified")?)
    };
    let figures = rounds(41, || {
        Ok([own_stages(&mut profiles[0], &new)?, own_stages(&mut profiles[1], &old)?])
    })?;
    let work = "Paddock's own stages of a create on the stand-in, beside 0.1.0's";
    report.row(work, "ms", &figures, Target::AtMost(0.333));
    report.note(profiles[0].table("a create on the stand-in"));
    Ok(())
}

pub struct Profile {
    stages: Stages,
    rounds: Vec<Vec<f64>>,
}

impl Profile {
    pub fn of(stages: Stages) -> Self {
        Self { stages, rounds: Vec::new() }
    }

    /// Returns the milliseconds of both commands. Only the first command is split into stages.
    pub fn time(&mut self, bed: &Testbed, command: &str, exec: Option<&str>) -> Result<f64> {
        let now = "echo $EPOCHREALTIME";
        let logged = bed.read("up/logs/host.log").len();
        let script = format!("{now}; {command} >&2; {now}; {} >&2; {now}", exec.unwrap_or(":"));
        let times = numbers(&bed.run(&script).ok())?;
        let steps = || -> Result<Vec<f64>> {
            let log = bed.read("up/logs/host.log");
            self.stages.iter().map(|(step, _)| time_of(step, &log[logged..])).collect()
        };
        let steps = eventually(steps, Result::is_ok)?;
        // An emulated host has a clock of its own, so only differences are compared.
        let inside: Vec<f64> = steps.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let outside = times[1] - times[0] - inside.iter().sum::<f64>();
        let all = [outside].into_iter().chain(inside).chain(exec.map(|_| times[2] - times[1]));
        self.rounds.push(all.map(|seconds| seconds * 1e3).collect());
        Ok((times[2] - times[0]) * 1e3)
    }

    /// The last round's milliseconds in the stage that this step ends.
    fn latest(&self, step: &str) -> Result<f64> {
        let stage = self.stages.iter().position(|(it, _)| *it == step).context("no such step")?;
        Ok(self.rounds.last().context("no round yet")?[stage])
    }

    /// The medians, without the round of warming up.
    pub fn table(&self, title: &str) -> String {
        let names = self.stages.iter().map(|(_, name)| *name);
        let rows = names.chain(["`paddock exec`, until it has ended"]).zip(0..self.rounds[0].len());
        rows.fold(format!("| Stage of {title} | ms |\n|---|---|"), |table, (name, stage)| {
            let median = percentile(self.rounds[1..].iter().map(|round| round[stage]), 50);
            format!("{table}\n| {name} | {} |", figure(median))
        })
    }
}

fn time_of(step: &str, log: &str) -> Result<f64> {
    let line = log.lines().find(|line| line.ends_with(&format!("step=\"{step}\"")));
    let stamp = line.and_then(|line| line.split(' ').next());
    let time = DateTime::parse_from_rfc3339(stamp.with_context(|| format!("no step {step}"))?)?;
    Ok(time.timestamp_micros() as f64 / 1e6)
}
