//! Slows a guest that produces events too fast. Making it wait loses nothing; dropping would.

use std::{sync::Mutex, time::Duration};

use tokio::time::{Instant, sleep_until};

use crate::lock;

pub struct Pace {
    per_second: u32,
    /// How far ahead of its rate a guest may get.
    burst: Duration,
    /// When all that was taken so far will have been paid for.
    paid_until: Mutex<Instant>,
}

impl Pace {
    pub fn new(per_second: u32, burst: Duration) -> Self {
        Self { per_second, burst, paid_until: Mutex::new(Instant::now()) }
    }

    pub async fn take(&self, count: usize) {
        let now = Instant::now();
        let debt = {
            let mut paid_until = lock(&self.paid_until);
            let cost = Duration::from_secs_f64(count as f64 / f64::from(self.per_second));
            *paid_until = now.max(*paid_until) + cost;
            *paid_until - now
        };
        if debt > self.burst {
            sleep_until(now + (debt - self.burst)).await;
        }
    }
}
