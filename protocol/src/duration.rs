//! The limit on lengths of time, which is the same whether a flag, a file or the API gives them.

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
