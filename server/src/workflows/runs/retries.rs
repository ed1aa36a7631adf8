//! Whether a run whose check has failed tries again, and when its agent should wrap up. Everything here is pure.
//!
//! `run` and each `continue` begin a *series* of up to `--attempts` attempts, which share one deadline.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::api::RunOutcome;
use paddock_text::money;
use serde::{Deserialize, Serialize};

/// The agent wraps up with this much of the series' budget left.
const WRAP_UP_BUDGET: f64 = 0.2;
const SHORTEST_WRAP_UP: TimeDelta = TimeDelta::minutes(2);
const LONGEST_WRAP_UP: TimeDelta = TimeDelta::minutes(15);

/// What lasts from one attempt of a series to the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Series {
    /// How many of the series' attempts came before this one.
    pub retries: u32,
    /// How much time the series was given.
    pub seconds: Option<i64>,
    /// What the run had cost before the series.
    pub cost_before_usd: f64,
    /// The agent has been told to wrap up.
    pub is_wrapping_up: bool,
    pub wants_pull_request: bool,
    /// The failing call that the run has been seen to repeat.
    pub looping: Option<String>,
}

impl Series {
    /// Says how little time is left, if the agent should wrap up for that reason. The margin is a tenth of the time.
    pub fn lack_of_time(
        &self,
        deadline: Option<DateTime<Utc>>,
        now: DateTime<Utc>,
    ) -> Option<String> {
        let total = TimeDelta::seconds(self.seconds?);
        let left = deadline? - now;
        let margin = (total / 10).clamp(SHORTEST_WRAP_UP, LONGEST_WRAP_UP).min(total / 3);
        (left > TimeDelta::zero() && left <= margin)
            .then(|| format!("{} s are left until the run's deadline", left.num_seconds()))
    }

    /// Likewise for money.
    pub fn lack_of_money(&self, budget_usd: f64, spent_usd: f64) -> Option<String> {
        let left = (budget_usd - spent_usd).max(0.0);
        (left <= (budget_usd - self.cost_before_usd) * WRAP_UP_BUDGET)
            .then(|| format!("{} is left of the run's budget", money(left)))
    }
}

#[derive(Debug, PartialEq)]
pub enum Retry {
    /// The check has not failed, the attempt went wrong in another way, or only one attempt was asked for.
    NotCalledFor,
    Due,
    /// Holds a sentence that says why.
    GivenUp(String),
}

/// What [`decide`] needs to know of an attempt that has been checked.
pub struct Checked<'a> {
    pub series: &'a Series,
    pub allowed: Option<u32>,
    /// How the agent's own part went.
    pub ending: Option<RunOutcome>,
    pub has_check_failed: bool,
    pub has_changed_result: bool,
    pub is_out_of_time: bool,
}

pub fn decide(attempt: Checked<'_>) -> Retry {
    let allowed = attempt.allowed.unwrap_or(1);
    let number = attempt.series.retries + 1;
    if allowed == 1 || !attempt.has_check_failed || attempt.ending != Some(RunOutcome::Succeeded) {
        Retry::NotCalledFor
    } else if number >= allowed {
        Retry::GivenUp(format!("That was the last of {allowed} attempts"))
    } else if !attempt.has_changed_result {
        Retry::GivenUp(format!("Attempt {number} of {allowed} changed nothing, so it was the last"))
    } else if attempt.is_out_of_time {
        Retry::GivenUp(format!("The deadline had passed after attempt {number} of {allowed}"))
    } else {
        Retry::Due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_wraps_up_with_a_tenth_of_its_time_or_a_fifth_of_its_money_left() {
        let now = DateTime::UNIX_EPOCH;
        for (seconds, margin) in [(60, 20), (600, 120), (3600, 360), (8 * 3600, 900)] {
            let series = Series { seconds: Some(seconds), ..Series::default() };
            let is_due =
                |left| series.lack_of_time(Some(now + TimeDelta::seconds(left)), now).is_some();
            assert_eq!([margin + 1, margin, 0].map(is_due), [false, true, false], "{seconds}");
        }
        let continued = Series { cost_before_usd: 90.0, ..Series::default() };
        assert_eq!(continued.lack_of_money(100.0, 97.0), None);
        assert_eq!(
            continued.lack_of_money(100.0, 98.5).unwrap(),
            "$1.50 is left of the run's budget"
        );
    }
}
