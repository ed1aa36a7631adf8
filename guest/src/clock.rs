//! Keeps the guest's clock with its host's. A guest can reach no time server.

use std::{
    ops::RangeInclusive,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_settime};

use crate::sys;

/// How far behind the clock may be, in microseconds, and still be slewed. The kernel slews by half a
/// millisecond a second. A request that was delayed makes the clock seem ahead, so far more is allowed that way.
const SLEWED: RangeInclusive<i64> = -60_000_000..=10_000;

/// Steps a clock that is behind the host's `time`. A clock that is ahead is slowed, so that no program sees time go
/// backwards.
pub fn adjust(time: SystemTime) -> Result<()> {
    let micros = |time: SystemTime| anyhow::Ok(time.duration_since(UNIX_EPOCH)?.as_micros() as i64);
    match micros(time)? - micros(SystemTime::now())? {
        behind if SLEWED.contains(&behind) => {
            sys::slew_clock(behind).context("cannot adjust the clock")
        }
        _ => {
            let time = time.duration_since(UNIX_EPOCH)?.try_into()?;
            clock_settime(ClockId::Realtime, time).context("cannot set the clock")
        }
    }
}
