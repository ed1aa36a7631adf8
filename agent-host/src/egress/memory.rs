//! Sharing the process's memory among sessions.
//!
//! All that a session's tasks allocate is charged to the session. When the sessions together hold a third
//! of the limit, the session that holds the most loses its connections. The other two thirds are for
//! sudden needs, and for the allocator's fragments.

use std::time::Duration;

use anyhow::{Context, Result};
use paddock_heap::Account;
use paddock_protocol::Mebibytes;
use tokio::{
    runtime::Handle,
    sync::Notify,
    task::{JoinError, JoinHandle, block_in_place, spawn_blocking},
};

pub const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// One session's part of the heap.
pub struct Memory {
    pub account: Account,
    /// Wakes every connection that must end.
    pub reclaimed: Notify,
}

impl Memory {
    pub fn open() -> Result<Self> {
        let account = Account::open().context("the egress process has too many sessions")?;
        Ok(Self { account, reclaimed: Notify::new() })
    }
}

pub fn reclaim_if_short<'a>(sessions: impl Iterator<Item = &'a Memory> + Clone, limit: Mebibytes) {
    let held: usize = sessions.clone().map(|session| session.account.bytes()).sum();
    if held as u64 > limit.bytes() / 3
        && let Some(largest) = sessions.max_by_key(|session| session.account.bytes())
    {
        largest.reclaimed.notify_waiters();
    }
}

/// Spawns a task whose memory is charged to the caller's session.
pub fn spawn<F: Future<Output: Send> + Send + 'static>(task: F) -> JoinHandle<F::Output> {
    tokio::spawn(paddock_heap::inherit(task))
}

/// Does two pieces of work at once, each of which keeps its thread busy. Both are charged to the caller's session,
/// and neither outlasts the call.
pub fn side_by_side<A, B: Send + 'static>(
    first: impl FnOnce() -> A,
    second: impl FnOnce() -> B + Send + 'static,
) -> (A, Result<B, JoinError>) {
    let charged = paddock_heap::inherit(async move { second() });
    let second = spawn_blocking(move || Handle::current().block_on(charged));
    block_in_place(|| (first(), Handle::current().block_on(second)))
}

/// Has hyper use [`spawn`].
#[derive(Clone)]
pub struct Executor;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, task: F) {
        spawn(task);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn only_the_largest_holder_is_cut_and_only_once_memory_is_short() {
        let sessions = [(); 2].map(|()| Memory::open().unwrap());
        let hold = async |mib: usize| spawn(async move { vec![0u8; mib << 20] }).await;
        let _small = sessions[0].account.charge(hold(2)).await;
        let _large = sessions[1].account.charge(hold(3)).await;
        let who_is_cut = |limit| {
            let cuts = sessions.each_ref().map(|session| session.reclaimed.notified());
            reclaim_if_short(sessions.iter(), Mebibytes(limit));
            cuts.map(|cut| cut.now_or_never().is_some())
        };
        assert_eq!(who_is_cut(18), [false, false]);
        assert_eq!(who_is_cut(12), [false, true]);
    }
}
