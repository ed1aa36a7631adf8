//! A limit on a guest's silence. The limit runs out only if this process was listening throughout,
//! so a host agent that was suspended or starved blames no guest.

use std::{pin::pin, time::Duration};

use tokio::time::{Instant, timeout_at};

/// How often within the limit this process confirms that it is still being scheduled.
const CHECKS: u32 = 24;
/// A check that comes this many intervals after the last shows that this process was stalled.
const STALLED_INTERVALS: u32 = 6;

pub struct Watchdog {
    limit: Duration,
    deadline: Instant,
    last_check: Instant,
}

impl Watchdog {
    pub fn new(limit: Duration) -> Self {
        let now = Instant::now();
        Self { limit, deadline: now + limit, last_check: now }
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.limit);
    }

    /// Returns `None` if the limit runs out first.
    pub async fn wait_for<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let interval = self.limit / CHECKS;
        let mut work = pin!(work);
        loop {
            if self.last_check.elapsed() > interval * STALLED_INTERVALS {
                self.reset();
            }
            self.last_check = Instant::now();
            if self.last_check >= self.deadline {
                return None;
            }
            if let Ok(done) = timeout_at(self.last_check + interval, &mut work).await {
                return Some(done);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    const LIMIT: Duration = Duration::from_millis(480);

    #[tokio::test]
    async fn a_stall_of_this_process_is_not_the_guests_silence() {
        let answer_after_a_stall = async {
            std::thread::sleep(2 * LIMIT);
            tokio::time::sleep(LIMIT / 8).await;
        };
        assert!(Watchdog::new(LIMIT).wait_for(answer_after_a_stall).await.is_some());
    }

    #[tokio::test]
    async fn silence_runs_out_also_across_failed_attempts() {
        let started = Instant::now();
        let mut watchdog = Watchdog::new(LIMIT);
        while watchdog.wait_for(async {}).await.is_some() {
            tokio::time::sleep(LIMIT / CHECKS).await;
        }
        assert!(started.elapsed() >= LIMIT);
        assert!(Watchdog::new(LIMIT).wait_for(pending::<()>()).await.is_none());
    }
}
