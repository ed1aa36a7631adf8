//! The latest report on each session. A link sends whatever is newer than the last report that it
//! sent, so nothing queues up while the server is away.

use std::collections::{BTreeMap, HashMap, VecDeque};

use paddock_protocol::{
    SessionId,
    approval::Logbook,
    host_link::{Desired, Observed, Report},
};
use tokio::sync::watch;

use super::facts::Facts;

/// Sessions that have gone are remembered for a while, so that a late intent cannot bring a session
/// back.
const REMEMBERED_DELETIONS: usize = 1024;

pub struct Reports(watch::Sender<Table>);

#[derive(Default)]
struct Table {
    last_seq: i64,
    by_seq: BTreeMap<i64, Report>,
    seq_of: HashMap<SessionId, i64>,
    deleted: VecDeque<SessionId>,
}

impl Reports {
    /// `start` counts the supervisor's starts, which keeps the numbering rising across restarts.
    pub fn new(start: u32) -> Self {
        Self(watch::Sender::new(Table { last_seq: i64::from(start) << 32, ..Table::default() }))
    }

    pub(super) fn publish(
        &self,
        desired: &Desired,
        state: Observed,
        facts: &Facts,
        detail: Option<String>,
        approvals: Option<Logbook>,
    ) {
        let Desired { session, revision, .. } = *desired;
        let has_run = facts.has_run;
        let outcomes = facts.outcomes_of(&desired.orders);
        let is_held = desired.fault.is_some()
            || facts.hold(&desired.orders).is_some_and(|hold| !hold.is_idle);
        let cutoff = facts.cutoff(desired);
        let asleep_since = facts.hold(&desired.orders).and_then(|hold| hold.asleep_since);
        let is_at_rest = matches!(state, Observed::Paused | Observed::Stopped);
        let disk_used = facts.disk_used.filter(|_| is_at_rest);
        self.0.send_modify(|table| {
            table.forget(session);
            table.deleted.retain(|other| *other != session);
            table.last_seq += 1;
            let seq = table.last_seq;
            table.by_seq.insert(
                seq,
                Report {
                    session,
                    revision,
                    seq,
                    state,
                    has_run,
                    is_held,
                    cutoff,
                    outcomes,
                    detail,
                    disk_used,
                    approvals,
                    asleep_since,
                },
            );
            table.seq_of.insert(session, seq);
            if matches!(state, Observed::Deleted | Observed::Released) {
                table.deleted.push_back(session);
                if table.deleted.len() > REMEMBERED_DELETIONS
                    && let Some(oldest) = table.deleted.pop_front()
                {
                    table.forget(oldest);
                }
            }
        });
    }

    pub fn latest(&self, session: SessionId) -> Option<Report> {
        let table = self.0.borrow();
        table.by_seq.get(table.seq_of.get(&session)?).cloned()
    }

    /// Waits until there are reports after `seq`, and returns them in order.
    pub async fn after(&self, seq: i64) -> Vec<Report> {
        let newer = |table: &Table| table.by_seq.range(seq + 1..).map(|(_, r)| r.clone()).collect();
        let mut changes = self.0.subscribe();
        let table = changes.wait_for(|table| table.by_seq.range(seq + 1..).next().is_some()).await;
        table.map(|table| newer(&table)).unwrap_or_default()
    }
}

impl Table {
    fn forget(&mut self, session: SessionId) {
        if let Some(seq) = self.seq_of.remove(&session) {
            self.by_seq.remove(&seq);
        }
    }
}
