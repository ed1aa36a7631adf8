//! Keeps the guest's clock with its host's. A guest can reach no time server.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_settime};

use crate::sys;

/// The kernel slews by half a millisecond a second, so it would take minutes to make up more than this.
const LARGEST_SLEW_MICROS: i64 = 500_000;

pub fn set(time: SystemTime) -> Result<()> {
    let time = time.duration_since(UNIX_EPOCH)?.try_into()?;
    clock_settime(ClockId::Realtime, time).context("cannot set the clock")
}

/// Makes up for drift gradually, so that no program sees time go backwards.
pub fn adjust(time: SystemTime) -> Result<()> {
    let micros = |time: SystemTime| anyhow::Ok(time.duration_since(UNIX_EPOCH)?.as_micros() as i64);
    match micros(time)? - micros(SystemTime::now())? {
        behind if behind.abs() > LARGEST_SLEW_MICROS => set(time),
        behind => sys::slew_clock(behind).context("cannot adjust the clock"),
    }
}
