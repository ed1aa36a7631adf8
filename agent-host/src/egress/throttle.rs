//! Slows a session that is past its daily quota of events. Traffic waits before it passes, so every
//! event is still recorded.
//!
//! The process keeps a count of its own, so that the quota holds with the server away. That count
//! ends with the VM or the process, and the server's count then takes its place.

use std::{sync::Mutex, time::Duration};

use chrono::{DateTime, NaiveDate, Utc};
use paddock_protocol::host_link::EventQuota;
use tokio::time::{Instant, sleep_until};

use crate::{lock, platform::rate_limit::RateLimiter};

/// Enough for a few ordinary events, so that an agent still reaches its model.
const SLOW_BYTES_PER_SECOND: u64 = 4096;
const SLOW_BURST: Duration = Duration::from_secs(10);
/// How soon waiting traffic notices a new day, or a quota that was raised.
const RECHECK: Duration = Duration::from_secs(1);

pub struct Throttle {
    usage: Mutex<Usage>,
    slow_rate: RateLimiter,
    /// Waiters leave one at a time, and one that is cancelled leaves no debt.
    queue: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Usage {
    quota: Option<EventQuota>,
    day: NaiveDate,
    bytes: u64,
}

impl Usage {
    fn add(&mut self, cost: u64, now: DateTime<Utc>) {
        if self.day != now.date_naive() {
            self.day = now.date_naive();
            self.bytes = 0;
        }
        self.bytes += cost;
    }

    fn is_past_quota(&self, now: DateTime<Utc>) -> bool {
        let today = if self.day == now.date_naive() { self.bytes } else { 0 };
        self.quota.is_some_and(|quota| today >= quota.bytes_per_day || quota.slows_at(now))
    }
}

impl Throttle {
    pub fn new(quota: Option<EventQuota>) -> Self {
        Self {
            usage: Mutex::new(Usage { quota, ..Usage::default() }),
            slow_rate: RateLimiter::new(SLOW_BYTES_PER_SECOND, SLOW_BURST),
            queue: tokio::sync::Mutex::default(),
        }
    }

    pub fn set_quota(&self, quota: Option<EventQuota>) {
        lock(&self.usage).quota = quota;
    }

    /// Counts an event that has been recorded.
    pub fn charge(&self, cost: u64) {
        if self.is_past_quota() {
            self.slow_rate.charge(cost as usize);
        }
        lock(&self.usage).add(cost, Utc::now());
    }

    /// Waits until the events so far are paid for.
    pub async fn acquire(&self) {
        if !self.is_past_quota() {
            return;
        }
        let _turn = self.queue.lock().await;
        while let Some(until) = self.slow_rate.charge(0) {
            if !self.is_past_quota() {
                return;
            }
            sleep_until(until.min(Instant::now() + RECHECK)).await;
        }
        // An event is charged only once its traffic has passed, by when the whole queue could have left.
        self.slow_rate.charge(EventQuota::ROW_BYTES as usize);
    }

    fn is_past_quota(&self) -> bool {
        lock(&self.usage).is_past_quota(Utc::now())
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use chrono::TimeDelta;
    use futures_util::FutureExt;
    use tokio::time::timeout;

    use super::*;

    const QUOTA: EventQuota =
        EventQuota { bytes_per_day: 1000, slowed_until: None, claims_dropped_until: None };

    #[test]
    fn the_hosts_own_count_and_the_servers_word_both_end_at_midnight() {
        let midnight: DateTime<Utc> = "2030-01-02T00:00:00Z".parse().unwrap();
        let evening = midnight - TimeDelta::seconds(1);
        let mut usage = Usage { quota: Some(QUOTA), ..Usage::default() };
        usage.add(999, evening);
        assert!(!usage.is_past_quota(evening));
        usage.add(1, evening);
        assert!(usage.is_past_quota(evening) && !usage.is_past_quota(midnight));
        usage.add(999, midnight);
        assert!(!usage.is_past_quota(midnight));

        let quota = Some(EventQuota { slowed_until: Some(midnight), ..QUOTA });
        let told = Usage { quota, ..Usage::default() };
        assert!(told.is_past_quota(evening) && !told.is_past_quota(midnight));
    }

    #[tokio::test]
    async fn traffic_waits_for_the_bytes_of_its_events_until_the_quota_is_raised() {
        let slowed_until = Some(DateTime::<Utc>::MAX_UTC);
        let throttle = Throttle::new(Some(EventQuota { slowed_until, ..QUOTA }));
        assert!(throttle.acquire().now_or_never().is_some());
        throttle.charge(3600 * SLOW_BYTES_PER_SECOND);
        let mut waiting = pin!(throttle.acquire());
        assert!(waiting.as_mut().now_or_never().is_none());

        throttle.set_quota(Some(EventQuota { bytes_per_day: u64::MAX, ..QUOTA }));
        timeout(30 * RECHECK, waiting).await.unwrap();
    }
}
