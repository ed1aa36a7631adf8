//! Lengths of time, with the same limit whether a flag, a file or the API gives them.

use std::time::Duration;

/// Ten years, as `10y` counts them. Whatever is to last longer needs no limit.
pub const MAX_SECONDS: u32 = 315_576_000;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DurationError {
    #[error("write a duration such as 90s, 30m, 2h or 7d")]
    Malformed,
    #[error("a duration is at most 10 years ({MAX_SECONDS} seconds). Choose a shorter one")]
    TooLong,
}

/// Reads a duration such as `90s` or `1h 30m`.
pub fn parse(text: &str) -> Result<Duration, DurationError> {
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration <= Duration::from_secs(MAX_SECONDS.into()) => Ok(duration),
        Ok(_) | Err(humantime::DurationError::NumberOverflow) => Err(DurationError::TooLong),
        Err(_) => Err(DurationError::Malformed),
    }
}

/// Checks a field of the API that counts seconds. The error names the field.
pub fn check_seconds(field: &str, seconds: Option<u32>) -> Result<(), String> {
    match seconds {
        Some(seconds) if seconds > MAX_SECONDS => {
            Err(format!("`{field}`: {}", DurationError::TooLong))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_and_seconds_have_the_same_limit() {
        assert_eq!(parse(" 10y "), Ok(Duration::from_secs(MAX_SECONDS.into())));
        assert_eq!(check_seconds("ttl_seconds", Some(MAX_SECONDS)), Ok(()));
        for text in ["10y 1s", "4294967296s", "99999999999999d", "99999999999999999999999d"] {
            assert_eq!(parse(text), Err(DurationError::TooLong), "{text}");
        }
        assert!(check_seconds("ttl_seconds", Some(MAX_SECONDS + 1)).is_err());
    }

    #[test]
    fn what_is_no_duration_is_refused() {
        for text in ["", "5", "-1s", "nan", "inf", "1e9s"] {
            assert_eq!(parse(text), Err(DurationError::Malformed), "{text}");
        }
    }
}
