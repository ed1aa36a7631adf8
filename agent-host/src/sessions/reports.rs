//! The latest report on each session. A link sends whatever is newer than what it last sent, so
//! nothing queues up while the server is away.

use std::collections::{BTreeMap, HashMap, VecDeque};

use paddock_protocol::{
    SessionId,
    host_link::{Desired, Observed, Report},
};
use tokio::sync::watch;

use super::facts::Facts;

/// Sessions that have gone are remembered for a while, so that a late intent cannot bring one back.
const REMEMBERED_DELETIONS: usize = 1024;

pub struct Reports(watch::Sender<Board>);

#[derive(Default)]
struct Board {
    last_seq: i64,
    by_seq: BTreeMap<i64, Report>,
    seq_of: HashMap<SessionId, i64>,
    deleted: VecDeque<SessionId>,
}

impl Reports {
    /// `run` counts the supervisor's starts, which keeps the numbering rising across them.
    pub fn new(run: u32) -> Self {
        Self(watch::Sender::new(Board { last_seq: i64::from(run) << 32, ..Board::default() }))
    }

    pub(super) fn publish(
        &self,
        following: &Desired,
        state: Observed,
        facts: &Facts,
        detail: Option<String>,
    ) {
        let Desired { session, revision, .. } = *following;
        let has_run = facts.has_run;
        let outcomes = facts.outcomes_of(&following.orders);
        let is_held = following.fault.is_some()
            || facts.hold(&following.orders).is_some_and(|hold| !hold.is_idle);
        let cutoff = facts.cutoff(following);
        self.0.send_modify(|board| {
            board.forget(session);
            board.deleted.retain(|other| *other != session);
            board.last_seq += 1;
            let seq = board.last_seq;
            board.by_seq.insert(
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
                },
            );
            board.seq_of.insert(session, seq);
            if matches!(state, Observed::Deleted | Observed::Released) {
                board.deleted.push_back(session);
                if board.deleted.len() > REMEMBERED_DELETIONS
                    && let Some(oldest) = board.deleted.pop_front()
                {
                    board.forget(oldest);
                }
            }
        });
    }

    pub fn latest(&self, session: SessionId) -> Option<Report> {
        let board = self.0.borrow();
        board.by_seq.get(board.seq_of.get(&session)?).cloned()
    }

    /// Waits until there are reports after `seq`, and returns them in order.
    pub async fn after(&self, seq: i64) -> Vec<Report> {
        let newer = |board: &Board| board.by_seq.range(seq + 1..).map(|(_, r)| r.clone()).collect();
        let mut changes = self.0.subscribe();
        let board = changes.wait_for(|board| board.by_seq.range(seq + 1..).next().is_some()).await;
        board.map(|board| newer(&board)).unwrap_or_default()
    }
}

impl Board {
    fn forget(&mut self, session: SessionId) {
        if let Some(seq) = self.seq_of.remove(&session) {
            self.by_seq.remove(&seq);
        }
    }
}
