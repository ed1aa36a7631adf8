//! Parsers for the values that several commands take as arguments.

use std::time::Duration;

use chrono::{DateTime, Local, NaiveDate, NaiveTime, TimeDelta, Utc};
use paddock_protocol::{
    api::from_wire_name,
    duration::{MAX_SECONDS, TooLong},
};
use serde::de::DeserializeOwned;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DurationError {
    #[error("write a duration such as 90s, 30m, 2h or 7d")]
    Malformed,
    #[error("{TooLong}")]
    TooLong,
}

/// Reads a duration such as `90s` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration <= Duration::from_secs(MAX_SECONDS.into()) => Ok(duration),
        Ok(_) | Err(humantime::DurationError::NumberOverflow) => Err(DurationError::TooLong),
        Err(_) => Err(DurationError::Malformed),
    }
}

/// One of an enum's names on the wire, in any case.
pub fn parse_variant<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    from_wire_name(&text.trim().to_ascii_lowercase().replace('-', "_"))
}

pub fn parse_pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

pub fn parse_dollars(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .trim_start_matches('$')
        .parse()
        .ok()
        .filter(|amount: &f64| amount.is_finite())
        .ok_or("write dollars, such as 20 or 2.50")
}

/// Rounds up. Whatever [`parse_duration`] returns fits, and the server refuses `u32::MAX`.
pub fn whole_seconds(duration: Duration) -> u32 {
    u32::try_from(duration.as_millis().div_ceil(1000)).unwrap_or(u32::MAX)
}

/// A time of day is the last one that has passed, in the client's time zone.
pub fn parse_since(text: &str) -> Result<DateTime<Utc>, String> {
    let text = text.trim();
    let now = Local::now();
    let ago =
        || now.checked_sub_signed(TimeDelta::from_std(humantime::parse_duration(text).ok()?).ok()?);
    let local = |date: NaiveDate, time| date.and_time(time).and_local_timezone(Local).earliest();
    let clock = || {
        let time = text.parse::<NaiveTime>().ok()?;
        local(if time > now.time() { now.date_naive().pred_opt()? } else { now.date_naive() }, time)
    };
    let since = ago()
        .or_else(clock)
        .or_else(|| local(text.parse().ok()?, NaiveTime::MIN))
        .or_else(|| text.parse().ok());
    let since = since
        .ok_or("write a duration such as 2h, a time such as 18:00, or a date such as 2026-03-01")?;
    Ok(since.to_utc().max(DateTime::UNIX_EPOCH))
}

/// A time of day is the next one to come, in the client's time zone.
pub fn parse_until(text: &str) -> Result<DateTime<Utc>, &'static str> {
    let text = text.trim();
    let now = Local::now();
    let clock = || {
        let time = text.parse::<NaiveTime>().ok()?;
        let naive =
            if time > now.time() { now.date_naive() } else { now.date_naive().succ_opt()? }
                .and_time(time);
        // That hour may not exist, on the night when the clocks go forward.
        [naive, naive + TimeDelta::hours(1)]
            .iter()
            .find_map(|naive| naive.and_local_timezone(Local).earliest())
    };
    clock()
        .or_else(|| text.parse().ok())
        .map(|until| until.to_utc())
        .ok_or("write a time such as 07:00, or one in RFC 3339")
}

#[cfg(test)]
mod tests {
    use paddock_protocol::duration::check_seconds;

    use super::*;

    #[test]
    fn text_and_seconds_have_the_same_limit() {
        assert_eq!(parse_duration(" 10y "), Ok(Duration::from_secs(MAX_SECONDS.into())));
        assert_eq!(check_seconds("ttl_seconds", Some(MAX_SECONDS)), Ok(()));
        for text in ["10y 1s", "4294967296s", "99999999999999d", "99999999999999999999999d"] {
            assert_eq!(parse_duration(text), Err(DurationError::TooLong), "{text}");
        }
        assert!(check_seconds("ttl_seconds", Some(MAX_SECONDS + 1)).is_err());
    }

    #[test]
    fn what_is_no_duration_is_refused() {
        for text in ["", "5", "-1s", "nan", "inf", "1e9s"] {
            assert_eq!(parse_duration(text), Err(DurationError::Malformed), "{text}");
        }
    }

    #[test]
    fn since_is_always_in_the_past_or_refused() {
        let ago = |text| parse_since(text).map(|since| Utc::now() - since).unwrap();
        assert_eq!(ago("2h").num_minutes(), 120);
        assert!(["00:00", "23:59"].map(ago).iter().all(|ago| (0..25).contains(&ago.num_hours())));
        assert_eq!(parse_since("2020-01-02T03:04:05Z").unwrap().timestamp(), 1_577_934_245);
        assert!(parse_since("01/02/2024").is_err());
    }
}
