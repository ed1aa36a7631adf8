//! `make bench`: each piece of work beside its peer, taking turns in one run.
//!
//! `docs/performance.md` has the method. A command that fails ends the run, so no figure stands for
//! work that was not done.

mod bare;
mod containment;
mod downloads;
mod flood;
mod memory;
mod metering;
mod parser;
mod proxy;
mod report;
mod runs;
mod scale;
mod simulated;
mod site;
mod ssh;
mod stages;
mod sync;
mod vms;

use std::time::Instant;

use anyhow::{Result, ensure};
use paddock_tests::{Testbed, Tier};

use self::report::Report;

type Group = fn(&mut Report) -> Result<()>;

const GROUPS: [(&str, Group); 13] = [
    ("vms", vms::run),
    ("memory", memory::run),
    ("stages", stages::run),
    ("proxy", proxy::run),
    ("downloads", downloads::run),
    ("metering", metering::run),
    ("flood", flood::run),
    ("runs", runs::run),
    ("ssh", ssh::run),
    ("sync", sync::run),
    ("parser", parser::run),
    ("scale", scale::run),
    ("containment", containment::run),
];
/// The smallest session that every tier is comfortable with.
const SMALL: &str = "--cpus 1 --memory 512M --disk 1G";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["bare", rest @ ..] => bare::run(rest),
        ["simulate", hosts] => simulated::run(hosts.parse()?),
        only => {
            let names = GROUPS.map(|(name, _)| name);
            ensure!(
                only.iter().all(|name| names.contains(name)),
                "the groups are {}",
                names.join(", ")
            );
            let mut report = Report::start();
            for (name, group) in
                GROUPS.iter().filter(|(name, _)| only.is_empty() || only.contains(name))
            {
                let started = Instant::now();
                group(&mut report)?;
                eprintln!("The group {name} took {} s.", started.elapsed().as_secs());
            }
            report.finish();
            Ok(())
        }
    }
}

fn testbed(tier: Tier) -> Testbed {
    Testbed::start("bench", tier)
}

/// The path of this program, parts of which run inside a testbed.
fn own_path() -> String {
    Testbed::programs().join("examples/bench").display().to_string()
}
