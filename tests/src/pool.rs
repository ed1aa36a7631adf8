//! Testbeds that tests borrow in turn, in place of installing Paddock each time.

use std::{collections::BTreeSet, fs, ops::Deref, path::PathBuf, sync::Mutex};

use crate::{
    STARTED_BY_TEST, Testbed, Tier, World,
    turns::{Slot, lock},
};

/// Removes what a borrower may leave in Paddock and on the mock internet.
const CLEAR: &str = r#"
names() { paddock "$@" --json | sed -n "s/^    \"$field\": \"\(.*\)\",\?$/\1/p"; }
field=id names ls | xargs -r paddock rm --force
# A run's snapshot is refused until the run has ended, and the server may then remove it first.
until field=id names snapshot ls | xargs -rn 1 paddock snapshot rm; do sleep 0.1; done
field=name names secret ls | xargs -rn 1 paddock secret rm
find www -mindepth 1 -delete
truncate -s 0 dns.log web.log
"#;

pub struct Pool {
    tier: Tier,
    idle: Mutex<Vec<Member>>,
}

struct Member {
    testbed: Testbed,
    /// What the testbed's folder held before any test had used it.
    files: BTreeSet<PathBuf>,
}

/// One test's sole use of a testbed, which has no sessions, snapshots or secrets at the start.
///
/// The test may make those, write files and start processes. The test must undo any other change
/// itself, such as a daemon that it has killed. The testbed keeps the events and deleted sessions
/// of earlier tests.
pub struct Lease {
    pool: &'static Pool,
    member: Option<Member>,
    _slot: Slot,
}

impl Testbed {
    /// A stand-in testbed that other tests use before and after. [`Lease`] says what a test may do.
    pub fn shared() -> Lease {
        static POOL: Pool = Pool::new(Tier::StandIn);
        POOL.lease()
    }
}

impl Pool {
    pub const fn new(tier: Tier) -> Self {
        Self { tier, idle: Mutex::new(Vec::new()) }
    }

    /// Starts another testbed if all are in use.
    pub fn lease(&'static self) -> Lease {
        let slot = Slot::take();
        let idle = lock(&self.idle).pop();
        let member = idle.unwrap_or_else(|| {
            let mut testbed = Testbed::start(&World::unique_name(), self.tier);
            testbed.set(STARTED_BY_TEST, "1");
            Member { files: files_of(&testbed), testbed }
        });
        Lease { pool: self, member: Some(member), _slot: slot }
    }
}

impl Member {
    fn clear(&self) {
        let kill_processes = format!(
            "unset {STARTED_BY_TEST}; exec sh -c 'while found=$(grep -lsz ^{STARTED_BY_TEST}= /proc/[0-9]*/environ | cut -d / -f 3 | grep -vx $PPID); do
                 kill -KILL $found 2>/dev/null
             done; true'"
        );
        self.testbed.run(&kill_processes).ok();
        self.testbed.run(CLEAR).ok();
        for path in files_of(&self.testbed).difference(&self.files) {
            let removed = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
            removed.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        }
    }
}

impl Deref for Lease {
    type Target = Testbed;

    fn deref(&self) -> &Testbed {
        &self.member.as_ref().expect("only dropping the lease takes its member").testbed
    }
}

impl Drop for Lease {
    /// A failed test's testbed is thrown away, so that one failure does not cause others.
    fn drop(&mut self) {
        if let Some(member) = self.member.take().filter(|_| !std::thread::panicking()) {
            member.clear();
            lock(&self.pool.idle).push(member);
        }
    }
}

fn files_of(world: &World) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(&world.folder).unwrap_or_else(|error| panic!("{error}"));
    entries.flatten().map(|entry| entry.path()).collect()
}
