//! A command and all that it has started, whichever group, session, user or parent those have by now.
//!
//! The kernel gives each login an audit session, which every descendant inherits and no daemon sheds.
//! Unlike a cgroup, that number needs no clearing up and does not concern systemd or Docker. Parents and
//! sessions are followed too, for a descendant that starts a login of its own.

use std::{collections::BTreeSet, fs};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// A tree that still grows after this many rounds of stopping it is killed as far as it is known.
const MAX_ROUNDS: usize = 16;

#[derive(Clone, Copy)]
pub struct Tree {
    pub leader: Pid,
    /// Tells the leader from a later process with its number.
    started: Option<u64>,
    /// `None` if the leader has none of its own, as a tool of the agent's has not.
    audit_session: Option<u32>,
}

impl Tree {
    /// `leader` must lead a session, and must not have been reaped.
    pub fn of(leader: Pid) -> Self {
        let pid = leader.as_raw_pid();
        let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
        let agents = audit_session(rustix::process::getpid().as_raw_pid());
        Self {
            leader,
            started: stat.ok().map(|stat| stat.starttime),
            audit_session: audit_session(pid).filter(|session| Some(*session) != agents),
        }
    }

    /// Reaches the processes that a key on a terminal would.
    pub fn signal_group(&self, signal: Signal) {
        let _ = kill_process_group(self.leader, signal);
    }

    pub fn terminate(&self) {
        signal_each(&self.members(), Signal::TERM);
    }

    /// Stops the members first, so that none forks a child that the search has missed.
    pub fn kill(&self) {
        let mut stopped = BTreeSet::new();
        for _ in 0..MAX_ROUNDS {
            let found = &self.members() - &stopped;
            if found.is_empty() {
                break;
            }
            signal_each(&found, Signal::STOP);
            stopped.extend(found);
        }
        signal_each(&stopped, Signal::KILL);
    }

    fn members(&self) -> BTreeSet<i32> {
        let processes = procfs::process::all_processes().into_iter().flatten().flatten();
        let all: Vec<_> = processes.filter_map(|process| process.stat().ok()).collect();
        let leader = self.leader.as_raw_pid();
        let is_reused = all.iter().any(|it| it.pid == leader && Some(it.starttime) != self.started);
        let roots = all.iter().filter(|it| match self.audit_session {
            Some(session) => audit_session(it.pid) == Some(session),
            None => it.session == leader && !is_reused,
        });
        let mut members: BTreeSet<i32> = roots.map(|it| it.pid).collect();
        loop {
            let related = |it: &&procfs::process::Stat| {
                !members.contains(&it.pid)
                    && (members.contains(&it.ppid) || members.contains(&it.session))
            };
            let more: Vec<i32> = all.iter().filter(related).map(|it| it.pid).collect();
            if more.is_empty() {
                return members;
            }
            members.extend(more);
        }
    }
}

fn audit_session(pid: i32) -> Option<u32> {
    let session = fs::read_to_string(format!("/proc/{pid}/sessionid")).ok()?.parse().ok()?;
    (session != u32::MAX).then_some(session)
}

fn signal_each(pids: &BTreeSet<i32>, signal: Signal) {
    for pid in pids.iter().filter_map(|pid| Pid::from_raw(*pid)) {
        let _ = kill_process(pid, signal);
    }
}
