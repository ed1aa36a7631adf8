//! Async work that may wait for a disk.
//!
//! A file system call blocks its thread, and the runtime's few threads serve every session. So work
//! that mixes such calls with waiting gets a new thread, which ends with the work. Timers, sockets
//! and the tasks that the work spawns stay with the shared runtime.

use std::thread;

use anyhow::{Context, Result, anyhow};
use tokio::{runtime::Handle, sync::oneshot};
use tracing::Instrument;

/// Runs `work` on a new thread. Dropping the returned future cancels `work` at its next `await`.
///
/// Fails if `work` panics, or if no thread can be started.
pub async fn run<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Result<T> {
    let (mut sender, output) = oneshot::channel();
    let runtime = Handle::current();
    let work = Box::pin(work.in_current_span());
    let until_cancelled = async move {
        tokio::select! {
            biased;
            () = sender.closed() => {}
            output = work => drop(sender.send(output)),
        }
    };
    let started = thread::Builder::new().spawn(move || runtime.block_on(until_cancelled));
    started.context("cannot start a thread")?;
    output.await.map_err(|_| anyhow!("a thread of the host agent panicked"))
}

/// Like [`run`], but `work` carries on if the caller is cancelled.
pub async fn run_to_end<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    tokio::spawn(run(work).in_current_span()).await?
}

#[cfg(test)]
mod tests {
    use std::{future::pending, sync::mpsc::sync_channel};

    use super::*;

    #[tokio::test]
    async fn work_that_blocks_leaves_the_runtimes_only_thread_free() {
        let (sender, receiver) = sync_channel(1);
        let blocked = run(async move { receiver.recv().unwrap() });
        let (received, ()) = tokio::join!(biased; blocked, async { sender.send(7).unwrap() });
        assert_eq!(received.unwrap(), 7);
    }

    #[tokio::test]
    async fn a_panic_is_an_error() {
        assert!(run::<()>(async { panic!("on purpose") }).await.is_err());
    }

    #[tokio::test]
    async fn work_is_cancelled_with_its_caller() {
        let (started, has_started) = oneshot::channel();
        let (held, is_dropped) = oneshot::channel::<()>();
        let caller = tokio::spawn(run(async move {
            let _held = held;
            started.send(()).unwrap();
            pending::<()>().await;
        }));
        has_started.await.unwrap();
        caller.abort();
        assert!(is_dropped.await.is_err());
    }
}
