//! Sending the host's time to a guest, whose clock orders the guest's events among the host's.
//!
//! A guest's clock is behind by as long as the time took to arrive, and the first message after a restore is the
//! slowest. So the time is sent again soon, and then less and less often.

use std::{
    convert::Infallible,
    sync::Mutex,
    time::{Duration, Instant, SystemTime},
};

use paddock_protocol::guest::Request;

use super::guest::Guest;
use crate::lock;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// When the time is next sent. A VM keeps this, since each new intent interrupts the wait.
pub(super) struct ClockSchedule {
    due: Instant,
    pause: Duration,
}

impl ClockSchedule {
    pub fn starting(now: Instant) -> Self {
        Self { due: now + FIRST_PAUSE, pause: FIRST_PAUSE }
    }

    fn advance(&mut self, now: Instant) {
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        self.due = now + self.pause;
    }
}

/// An agent that is too old for this refuses, and gets the time only when its VM is restored.
pub(super) async fn keep_adjusted(guest: &Guest, schedule: &Mutex<ClockSchedule>) -> Infallible {
    loop {
        let due = lock(schedule).due;
        tokio::time::sleep_until(due.into()).await;
        lock(schedule).advance(Instant::now());
        let adjust = guest.call(|| Request::AdjustClock(SystemTime::now()));
        let _ = guest.deadlines.within(5.0, "no answer", adjust).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_is_sent_often_at_first_and_then_each_minute() {
        let start = Instant::now();
        let mut schedule = ClockSchedule::starting(start);
        let seconds = [(); 8].map(|()| {
            let due = schedule.due;
            schedule.advance(due);
            (due - start).as_secs()
        });
        assert_eq!(seconds, [1, 3, 7, 15, 31, 63, 123, 183]);
    }
}
