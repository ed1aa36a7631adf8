//! The flags that limit a run, and the budget that a session can have too.

use std::time::Duration;

use chrono::{DateTime, Utc};
use clap::Args;
use paddock_protocol::api::RunLimits;

use crate::values::{parse_dollars, parse_duration, parse_until, whole_seconds};

#[derive(Args, Default)]
pub struct Budget {
    /// The most that may be spent on models, by all attempts and forks together
    #[arg(long, value_name = "USD", value_parser = parse_dollars)]
    pub budget: Option<f64>,
}

#[derive(Args)]
pub struct Limits {
    /// While the check fails, let the agent go on with the check's output, for this many tries in all
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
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
            attempts: flags.attempts,
            budget_usd: None,
            until: flags.until,
            timeout_seconds: flags.timeout.map(whole_seconds),
            stall_seconds: flags.stall.map(whole_seconds),
            check_timeout_seconds: flags.check_timeout.map(whole_seconds),
            save_seconds: flags.save_every.map(whole_seconds),
        }
    }
}
