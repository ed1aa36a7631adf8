//! Slows a guest that sends events or bytes too fast. Waiting loses nothing, where dropping would.

use std::{
    num::NonZero,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use crate::lock;

/// A leaky bucket. A caller takes what it needs at once, and then waits off any debt.
pub struct RateLimiter {
    /// 0 for no limit.
    per_second: AtomicU64,
    /// How far ahead of the rate a caller may get.
    burst: Duration,
    /// When all that was taken so far will have been paid for.
    paid_until: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(per_second: u64, burst: Duration) -> Self {
        Self { per_second: per_second.into(), burst, paid_until: Mutex::new(Instant::now()) }
    }

    pub fn set_rate(&self, per_second: u64) {
        self.per_second.store(per_second, Relaxed);
    }

    pub async fn acquire(&self, count: usize) {
        if let Some(until) = self.charge(count) {
            sleep_until(until).await;
        }
    }

    /// Returns until when the caller must wait, if at all.
    pub fn charge(&self, count: usize) -> Option<Instant> {
        let rate = NonZero::new(self.per_second.load(Relaxed))?;
        let cost = Duration::from_secs_f64(count as f64 / rate.get() as f64);
        let now = Instant::now();
        let mut paid_until = lock(&self.paid_until);
        *paid_until = now.max(*paid_until) + cost;
        (*paid_until > now + self.burst).then(|| *paid_until - self.burst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_free_and_the_rest_waits_for_the_rate() {
        let before = Instant::now();
        let limiter = RateLimiter::new(1, Duration::from_secs(1000));
        assert_eq!(limiter.charge(1000), None);
        assert!(limiter.charge(500).unwrap() >= before + Duration::from_secs(500));
        limiter.set_rate(0);
        assert_eq!(limiter.charge(500), None);
    }
}
