//! Random use of a fleet while its parts fail. Whatever was acknowledged must be there afterwards.
//!
//! The seed fixes the choices, though not the timing.

mod approvals;
mod races;
mod runs;

use std::collections::{BTreeMap, BTreeSet};

use paddock_tests::{Fleet, HOSTS, SECOND_SERVER, eventually, quote};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use self::races::Race;

const SIZE: &str = "--cpus 1 --memory 256M --disk 1G";
const MAX_SESSIONS: usize = 6;
const STEPS_PER_FAULT: u64 = 6;
/// A user who waits this long gives up, and cannot know whether the request was carried out.
const PATIENCE_SECONDS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    FirstServer,
    SecondServer,
    Database,
    Agent,
    Egress,
    Links,
    FullDisk,
    Drain,
    StalledServer,
    StalledAgent,
    /// These files in a host's state folder are cut short, while its agent is down.
    Damaged(&'static str),
}

const FAULTS: [Fault; 13] = {
    use Fault::*;
    [
        FirstServer,
        SecondServer,
        Database,
        Agent,
        Egress,
        Links,
        FullDisk,
        Drain,
        StalledServer,
        StalledAgent,
        Damaged("sessions/*/intent.json"),
        Damaged("sessions/*/facts.json"),
        Damaged("authority.json egress-settings.json"),
    ]
};

/// What a session has acknowledged.
#[derive(Default)]
struct Acknowledged {
    files: BTreeSet<u64>,
    /// The commands that the session's own trail must have. A fork's files were written in its
    /// parent.
    commands: BTreeSet<u64>,
    denials: BTreeSet<u64>,
}

struct Soak {
    fleet: Fleet,
    random: StdRng,
    sessions: BTreeMap<String, Acknowledged>,
    deleted: BTreeMap<String, Acknowledged>,
    acknowledged: u64,
}

impl Soak {
    fn attempt(&mut self, script: &str) -> bool {
        let server = if self.random.random() { SECOND_SERVER } else { "" };
        let script = quote(&format!("{server} {script}"));
        let worked = self
            .fleet
            .run(&format!("timeout {PATIENCE_SECONDS} bash -euo pipefail -c {script}"))
            .status
            == 0;
        self.acknowledged += u64::from(worked);
        worked
    }

    fn act(&mut self, step: u64) {
        let names: Vec<String> = self.sessions.keys().cloned().collect();
        let name = names.choose(&mut self.random).cloned().unwrap_or_default();
        let new = format!("s{step}");
        let has_room = names.len() < MAX_SESSIONS;
        match if names.len() < 2 { 0 } else { self.random.random_range(0..14) } {
            0 | 1 if has_room => {
                if self.attempt(&format!("paddock create {new} {SIZE} --allow www.origin.test")) {
                    self.sessions.insert(new, Acknowledged::default());
                }
            }
            2 if has_room => {
                if self.attempt(&format!("paddock fork {name} {new}")) {
                    let files = self.sessions[&name].files.clone();
                    self.sessions.insert(new, Acknowledged { files, ..Acknowledged::default() });
                }
            }
            3 => _ = self.attempt(&format!("paddock pause {name}")),
            4 => _ = self.attempt(&format!("paddock snapshot create {name} {new}")),
            5 => {
                self.attempt(&format!("paddock rm {name}"));
                self.deleted.extend(self.sessions.remove_entry(&name));
            }
            6..9 => {
                if self.attempt(&format!(
                    "ssh {name}@gateway curl -s http://denied-{step}.test | grep 'does not allow'"
                )) {
                    self.sessions.entry(name).or_default().denials.insert(step);
                }
            }
            _ => {
                if self.attempt(&format!(
                    "ssh {name}@gateway 'echo {step} >file-{step}.txt && sync file-{step}.txt .'"
                )) {
                    let promises = self.sessions.entry(name).or_default();
                    promises.files.insert(step);
                    promises.commands.insert(step);
                }
            }
        }
    }

    fn signal(&self, signal: &str, record: &str) {
        let process = self.fleet.run(&format!("cat {record}")).json();
        self.fleet.run(&format!("kill -{signal} {}", process["record"]["pid"])).ok();
    }

    fn cause(&self, fault: Fault, host: &str) {
        let fleet = &self.fleet;
        match fault {
            Fault::FirstServer => fleet.signal("server", "KILL"),
            Fault::SecondServer => fleet.kill_second_server(),
            // To Postgres this signal is a crash, which it recovers from at its next start.
            Fault::Database => fleet.signal("database", "QUIT"),
            Fault::Agent => fleet.kill_on(host, "supervisor-process.json"),
            Fault::Egress => fleet.kill_on(host, "egress-process.json"),
            Fault::Links => fleet.cut_links(host),
            Fault::FullDisk => _ = fleet.run(&format!("cd {host}/store; fallocate -l $(($(df --output=avail . | tail -n 1) - 20000))K filler")).ok(),
            Fault::Drain => _ = fleet.wait_until(&format!("paddock host drain {host}")),
            Fault::StalledServer => self.signal("STOP", "up/run/server.json"),
            Fault::StalledAgent => self.signal("STOP", &format!("{host}/supervisor-process.json")),
            Fault::Damaged(files) => {
                fleet.kill_on(host, "supervisor-process.json");
                fleet.run(&format!("cd {host}; shopt -s nullglob; for file in {files}; do truncate -cs 9 $file; done")).ok();
                fleet.start_agent(host);
            }
        }
    }

    fn repair(&self, fault: Fault, host: &str) {
        let fleet = &self.fleet;
        match fault {
            Fault::FirstServer | Fault::Database => fleet.up(),
            Fault::SecondServer => fleet.start_second_server(),
            Fault::Agent => fleet.start_agent(host),
            Fault::Egress | Fault::Damaged(_) => {}
            Fault::StalledServer => self.signal("CONT", "up/run/server.json"),
            Fault::StalledAgent => self.signal("CONT", &format!("{host}/supervisor-process.json")),
            Fault::Links => fleet.restore_links(host),
            Fault::FullDisk => _ = fleet.run(&format!("rm {host}/store/filler")).ok(),
            Fault::Drain => _ = fleet.wait_until(&format!("paddock host undrain {host}")),
        }
        fleet.wait_until_healthy();
    }

    /// Returns how many files and events were found.
    fn check_acknowledged(&self) -> (usize, usize) {
        let fleet = &self.fleet;
        let mut files = 0;
        let mut events = 0;
        for (name, promises) in &self.sessions {
            // A start that met a full disk has failed, and says so.
            let found = fleet.wait_until(&format!(
                "paddock start {name} >&2; ssh {name}@gateway 'cat /dev/null $(ls)'"
            ));
            let lost: Vec<_> = promises
                .files
                .iter()
                .filter(|step| !found.lines().any(|line| line == step.to_string()))
                .collect();
            assert!(lost.is_empty(), "{name} has lost the files {lost:?}");
            files += promises.files.len();
        }
        for (name, promises) in self.sessions.iter().chain(&self.deleted) {
            let commands = promises.commands.iter().map(|step| format!(">file-{step}.txt"));
            let expected: Vec<_> = commands
                .chain(promises.denials.iter().map(|step| format!("DENIED  denied-{step}.test:80")))
                .collect();
            let missing = || {
                let trail =
                    fleet.run(&format!("paddock audit {name} --kind ssh --kind connect")).ok();
                expected
                    .iter()
                    .filter(|words| trail.matches(*words).count() != 1)
                    .collect::<Vec<_>>()
            };
            eventually(missing, Vec::is_empty);
            fleet.run(&format!("paddock audit {name} --export bundle; paddock verify bundle")).ok();
            events += expected.len();
        }
        assert!(!fleet.internet_log().contains("denied-"), "a denied name got out");
        (files, events)
    }

    fn check_that_nothing_is_left(&self) {
        self.fleet.wait_until(
            r#"paddock ls --json | sed -n 's/^    "id": "\(.*\)",/\1/p' | xargs -r paddock rm
               paddock snapshot ls --json | sed -n 's/^    "id": "\(.*\)",/\1/p' | xargs -rn 1 paddock snapshot rm
               left=$(find ?/sessions ?/store/{sessions,snapshots,builds} -mindepth 1 -maxdepth 1
                      find up/server/objects -path '*/snapshots/*.zst'; pgrep -af 'paddock-gues[t] init' || true)
               echo "$left"; [ -z "$left" ]"#,
        );
    }
}

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().expect("a setting is a number"))
}

#[test]
#[ignore = "`make soak` runs it"]
fn nothing_acknowledged_is_lost_and_nothing_leaks_or_gets_out() {
    let steps = setting("SOAK_STEPS", 78);
    let seed = setting("SOAK_SEED", 1);
    let random = StdRng::seed_from_u64(seed);
    let fleet = Fleet::start("archive_after_seconds = 5");
    let mut soak = Soak {
        fleet,
        random,
        sessions: BTreeMap::new(),
        deleted: BTreeMap::new(),
        acknowledged: 0,
    };
    let mut due = Vec::new();
    let mut definite_answers = 0;
    for round in 0..steps / STEPS_PER_FAULT {
        if due.is_empty() {
            due = FAULTS.to_vec();
        }
        let fault = due.swap_remove(soak.random.random_range(0..due.len()));
        let host = HOSTS[soak.random.random_range(0..HOSTS.len())];
        let mut race = Race::prepare(&soak.fleet, &mut soak.random, format!("race{round}"));
        let race_step = soak.random.random_range(0..STEPS_PER_FAULT);
        for step in 0..STEPS_PER_FAULT {
            if step == STEPS_PER_FAULT / 2 {
                soak.cause(fault, host);
            }
            if step == race_step {
                race.run(&soak.fleet, &mut soak.random);
            }
            soak.act(round * STEPS_PER_FAULT + step);
        }
        soak.repair(fault, host);
        definite_answers += race.check(&soak.fleet);
    }
    let (files, events) = soak.check_acknowledged();
    soak.check_that_nothing_is_left();
    let used = "select sum(sessions), sum(cpus), sum(memory_mib), sum(disk_mib) from usage";
    eventually(|| soak.fleet.sql(used), |sums| sums == "0|0|0|0");
    let acknowledged = soak.acknowledged;
    let sessions = soak.sessions.len();
    assert!(files > 0 && events > 0 && definite_answers > 0, "it was promised nothing");
    println!(
        "seed {seed}: {steps} actions, {acknowledged} acknowledged, {} faults. Found all {sessions} sessions, {files} files and {events} events. All {definite_answers} definite answers in races were true",
        steps / STEPS_PER_FAULT
    );
}
