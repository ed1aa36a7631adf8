//! Waiting for a condition, and never for a length of time.

use std::{fmt::Debug, panic::Location, time::Duration};

use tokio::time::{Instant, sleep};

/// For the answer to a request, or for any change on the way to a condition. Only a test that fails waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// Ends a wait for something that keeps changing and never gets there.
const LONGEST_WAIT: Duration = Duration::from_secs(240);
const POLL_INTERVAL: Duration = Duration::from_millis(30);

/// Returns what `look` sees once `is_expected` accepts that. Fails with the last thing that was seen.
/// Patience starts over at each change, since how long many steps take depends on the machine and its load.
#[track_caller]
pub fn eventually<T: Debug>(
    look: impl AsyncFn() -> T,
    is_expected: impl Fn(&T) -> bool,
) -> impl Future<Output = T> {
    let caller = Location::caller();
    async move {
        let started_at = Instant::now();
        let mut changed_at = started_at;
        let mut last_seen = String::new();
        loop {
            let seen = look().await;
            if is_expected(&seen) {
                return seen;
            }
            let seen = format!("{seen:#?}");
            if seen != last_seen {
                changed_at = Instant::now();
                last_seen = seen;
            }
            let has_hope = changed_at.elapsed() < PATIENCE && started_at.elapsed() < LONGEST_WAIT;
            assert!(has_hope, "{caller} waited in vain, and last saw {last_seen}");
            sleep(POLL_INTERVAL).await;
        }
    }
}
