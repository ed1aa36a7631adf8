//! The server's time. Tests move the clock forward, together with Postgres's `now()`.

use std::time::Duration;

use chrono::{DateTime, Utc};
#[cfg(test)]
pub use movable::*;
#[cfg(not(test))]
pub use tokio::time::sleep;

#[cfg(not(test))]
pub fn now() -> DateTime<Utc> {
    Utc::now()
}

/// Returns `None` if `work` has not ended within `limit`.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        done = work => Some(done),
        () = sleep(limit) => None,
    }
}

/// Each test runs its server on one thread, and so has a clock of its own.
#[cfg(test)]
mod movable {
    use tokio::{sync::watch, time::Instant};

    use super::{DateTime, Duration, Utc};

    thread_local! {
        static OFFSET: watch::Sender<Duration> = watch::Sender::default();
    }

    pub fn advance(by: Duration) {
        OFFSET.with(|offset| offset.send_modify(|offset| *offset += by));
    }

    pub fn now() -> DateTime<Utc> {
        Utc::now() + OFFSET.with(|offset| *offset.borrow())
    }

    pub async fn sleep(length: Duration) {
        let mut offset = OFFSET.with(watch::Sender::subscribe);
        let started = Instant::now();
        let first_offset = *offset.borrow();
        loop {
            let skipped = *offset.borrow_and_update() - first_offset;
            tokio::select! {
                () = tokio::time::sleep_until(started + length.saturating_sub(skipped)) => return,
                Ok(()) = offset.changed() => {}
            }
        }
    }
}
