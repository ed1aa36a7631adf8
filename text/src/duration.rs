//! Lengths of time in words.

use std::time::Duration;

const DAY_SECONDS: u32 = 24 * 3600;

/// As a flag takes it. Whole days stay days, where `humantime` would speak of months of 30.44 days.
pub fn duration(seconds: u32) -> String {
    match seconds.is_multiple_of(DAY_SECONDS) {
        true => format!("{}d", seconds / DAY_SECONDS),
        false => humantime::format_duration(Duration::from_secs(seconds.into())).to_string(),
    }
}
