//! Waiting for a condition, and never for a length of time.

use std::{fmt::Debug, panic::Location, time::Duration};

use tokio::time::{Instant, sleep};

/// For a condition, or for the answer to a request. Only a test that fails waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(30);

/// Returns what `look` sees once `is_expected` accepts that. Fails with the last thing that was seen.
#[track_caller]
pub fn eventually<T: Debug>(
    look: impl AsyncFn() -> T,
    is_expected: impl Fn(&T) -> bool,
) -> impl Future<Output = T> {
    let caller = Location::caller();
    async move {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let seen = look().await;
            if is_expected(&seen) {
                return seen;
            }
            assert!(Instant::now() < deadline, "{caller} waited in vain, and last saw {seen:#?}");
            sleep(POLL_INTERVAL).await;
        }
    }
}
