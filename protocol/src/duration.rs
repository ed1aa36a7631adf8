//! Lengths of time. Their limit is the same whether a flag, a file or the API gives them.

use std::time::Duration;

use chrono::{DateTime, Utc};

/// Ten years, as `10y` counts them. Whatever is to last longer needs no limit.
pub const MAX_SECONDS: u32 = 315_576_000;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a duration is at most 10 years ({MAX_SECONDS} seconds). Choose a shorter one")]
pub struct TooLong;

/// Checks a field of the API that counts seconds. The error names the field.
pub fn check_seconds(field: &str, seconds: Option<u32>) -> Result<(), String> {
    match seconds {
        Some(seconds) if seconds > MAX_SECONDS => Err(format!("`{field}`: {TooLong}")),
        _ => Ok(()),
    }
}

/// Reads HTTP's `Retry-After`, which is a number of seconds or a date.
pub fn retry_after(value: &str, now: DateTime<Utc>) -> Option<Duration> {
    let until_date = || {
        let date = DateTime::parse_from_rfc2822(value).ok()?;
        Some((date.to_utc() - now).to_std().unwrap_or_default())
    };
    value.trim().parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = "2026-03-01T12:00:00Z".parse().unwrap();
        let seconds = |value| retry_after(value, now).map(|pause| pause.as_secs());
        assert_eq!(seconds("7"), Some(7));
        assert_eq!(seconds("Sun, 01 Mar 2026 12:01:00 GMT"), Some(60));
        assert_eq!(seconds("Sun, 01 Mar 2026 11:00:00 GMT"), Some(0));
        assert_eq!(seconds("soon"), None);
    }
}
