//! An agent that quits because its provider is out is launched again after a wait, until the run's deadline.
//! Everything here is pure.
//!
//! ```text
//! launch ─> the agent works ─> it exits ─> saving
//!   ^                             │ its main model's last call failed, for a reason that may pass
//!   └───────── a wait <───────────┘
//! ```

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

const FIRST_WAIT: TimeDelta = TimeDelta::seconds(10);
const LONGEST_WAIT: TimeDelta = TimeDelta::minutes(5);
/// An agent that ends well after a failed call may have been cut short, or may have failed only a side call.
const MAX_DOUBTFUL_RELAUNCHES: u32 = 5;
const AGENT_JOB: &str = "agent";

/// What one attempt has had of its provider's outages.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outages {
    pub relaunches: u32,
    doubtful_relaunches: u32,
    /// How often the agent has quit since its model last answered.
    quits_in_a_row: u32,
    pub last_quit_at: Option<DateTime<Utc>>,
    /// When the agent last quit after its model had answered.
    pub last_work_at: Option<DateTime<Utc>>,
    pub wait: Option<Wait>,
    /// Up to when the provider's failures are in the log.
    pub noted_until: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    pub why: String,
    pub until: DateTime<Utc>,
}

/// An agent's exit in an outage.
#[derive(Clone, Debug)]
pub struct Quit {
    pub why: String,
    pub at: DateTime<Utc>,
    /// The main model had answered since the agent was launched.
    pub had_answer: bool,
    /// The agent ended as if all were well.
    pub is_doubtful: bool,
}

impl Outages {
    /// The name of the latest launch's job, after the attempt's prefix.
    pub fn job(&self) -> String {
        match self.relaunches {
            0 => AGENT_JOB.to_owned(),
            number => format!("{number}-{AGENT_JOB}"),
        }
    }

    /// The title of the latest launch in the log.
    pub fn heading(&self) -> &'static str {
        if self.relaunches == 0 { "agent" } else { "agent, resumed" }
    }

    pub fn allows(&self, quit: &Quit) -> bool {
        !quit.is_doubtful || self.doubtful_relaunches < MAX_DOUBTFUL_RELAUNCHES
    }

    pub fn begin_wait(&mut self, quit: Quit) {
        if quit.had_answer {
            self.quits_in_a_row = 0;
            self.last_work_at = Some(quit.at);
        }
        let wait = (FIRST_WAIT * (1 << self.quits_in_a_row.min(10))).min(LONGEST_WAIT);
        self.quits_in_a_row += 1;
        self.doubtful_relaunches += u32::from(quit.is_doubtful);
        self.last_quit_at = Some(quit.at);
        self.wait = Some(Wait { why: quit.why, until: quit.at + wait });
    }

    /// The agent is launched again at once, to be told something.
    pub fn relaunch(&mut self, at: DateTime<Utc>, had_answer: bool) {
        self.last_work_at = had_answer.then_some(at).or(self.last_work_at);
        self.last_quit_at = Some(at);
        self.relaunches += 1;
    }

    pub fn end_wait(&mut self) {
        self.relaunches += u32::from(self.wait.take().is_some());
    }
}

impl Wait {
    pub fn describe(&self) -> String {
        format!("{}. The agent is resumed at {} UTC", self.why, self.until.format("%H:%M:%S"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quit(had_answer: bool, is_doubtful: bool) -> Quit {
        Quit { why: String::new(), at: DateTime::UNIX_EPOCH, had_answer, is_doubtful }
    }

    #[test]
    fn the_wait_doubles_up_to_five_minutes_and_starts_over_after_an_answer() {
        let mut outages = Outages::default();
        let mut seconds_after = |had_answer| {
            outages.begin_wait(quit(had_answer, false));
            let seconds = outages.wait.as_ref().unwrap().until.timestamp();
            outages.end_wait();
            seconds
        };
        assert_eq!([false; 7].map(&mut seconds_after), [10, 20, 40, 80, 160, 300, 300]);
        assert_eq!([false; 100].map(&mut seconds_after), [300; 100]);
        assert_eq!([true, false].map(&mut seconds_after), [10, 20]);
    }

    #[test]
    fn an_agent_that_keeps_ending_well_is_believed_in_the_end() {
        let mut outages = Outages::default();
        for _ in 0..MAX_DOUBTFUL_RELAUNCHES {
            assert!(outages.allows(&quit(true, true)));
            outages.begin_wait(quit(true, true));
        }
        assert!(!outages.allows(&quit(true, true)) && outages.allows(&quit(true, false)));
    }
}
