//! The flags that limit a run.

use std::time::Duration;

use chrono::{DateTime, Utc};
use clap::Args;
use paddock_protocol::api::RunLimits;

use crate::values::{parse_duration, parse_until, whole_seconds};

#[derive(Args)]
pub struct Limits {
    /// The most that the run may spend on models, over all its attempts
    #[arg(long, value_name = "USD", value_parser = parse_dollars)]
    budget: Option<f64>,
    /// Stop the run at this time, such as 07:00
    #[arg(long, value_name = "TIME", value_parser = parse_until)]
    until: Option<DateTime<Utc>>,
    /// Stop the run after this long [default: 8h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, conflicts_with = "until")]
    timeout: Option<Duration>,
    /// Stop the run after this long with no output and no model call [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    stall: Option<Duration>,
    /// Stop each check after this long [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    check_timeout: Option<Duration>,
    /// Save the run's work this often [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    save_every: Option<Duration>,
}

impl From<Limits> for RunLimits {
    fn from(flags: Limits) -> Self {
        Self {
            budget_usd: flags.budget,
            until: flags.until,
            timeout_seconds: flags.timeout.map(whole_seconds),
            stall_seconds: flags.stall.map(whole_seconds),
            check_timeout_seconds: flags.check_timeout.map(whole_seconds),
            save_seconds: flags.save_every.map(whole_seconds),
        }
    }
}

fn parse_dollars(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .trim_start_matches('$')
        .parse()
        .ok()
        .filter(|amount: &f64| amount.is_finite())
        .ok_or("write dollars, such as 20 or 2.50")
}
