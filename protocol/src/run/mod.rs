//! What servers, hosts and clients all need to know of runs.

mod calls_home;
pub mod model_names;
pub mod prices;
pub mod saved;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

pub use self::calls_home::CallHome;
use self::prices::Prices;

/// The label of the snapshot that a run takes before its agent starts.
pub const SNAPSHOT_LABEL: &str = "before-agent";

/// The name at which a guest can ask its host what is left of its time and money.
pub const LIMITS_HOST: &str = "self.paddock.internal";
/// A request for this path at [`LIMITS_HOST`] is answered only once no call to a model is under way.
pub const BETWEEN_CALLS_PATH: &str = "/between-calls";

/// How a session's calls to models are metered, beside what its run says. Amounts are in millionths of a dollar,
/// for the whole life of the session and its forks together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spending {
    /// For a session that has no prices from a run.
    pub prices: Option<Prices>,
    /// The budget of a session that is no run's.
    pub budget: Option<u64>,
    /// The session's share of its team's monthly cap.
    pub share: Option<u64>,
}

/// What a host enforces for a run, with or without the server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Supervision {
    /// How the names of the run's jobs start. The prefix is new for each attempt.
    pub jobs: String,
    /// `None` while the run is not at work. Its budget holds all the same.
    pub deadline: Option<DateTime<Utc>>,
    pub stall_seconds: Option<u32>,
    /// In millionths of a dollar, for the whole life of the session and its forks together.
    pub budget: Option<u64>,
    pub prices: Prices,
    /// The run has ended, or its work is being saved. Any of its processes that still runs reaches
    /// nothing.
    pub is_sealed: bool,
    /// The time of day that no sleep moves the deadline past.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<DateTime<Utc>>,
    /// What the agent requests of its own accord. No wildcard under `ask` puts the run to sleep for these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls_home: Vec<CallHome>,
}

impl Supervision {
    /// The run has ended, and nobody has resumed the session since. A login wakes the session only
    /// to look.
    pub fn is_over(&self) -> bool {
        self.is_sealed && self.deadline.is_none()
    }

    /// The deadline, once the run has been given back the time that it has slept.
    pub fn deadline_at(
        &self,
        now: DateTime<Utc>,
        asleep_since: Option<DateTime<Utc>>,
    ) -> Option<DateTime<Utc>> {
        let deadline = self.deadline?;
        let later = deadline + (now - asleep_since.unwrap_or(now).min(now));
        Some(self.until.map_or(later, |until| later.min(until.max(deadline))))
    }

    pub fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Utc::now())
    }
}

/// Why a host ended a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cutoff {
    TimedOut,
    Stalled,
    OverBudget,
}

pub fn dollars(millionths: u64) -> f64 {
    millionths as f64 / 1e6
}

pub fn millionths(dollars: f64) -> u64 {
    (dollars * 1e6).round() as u64
}

/// Whether neither a shell nor a program's option parser would give `text` a special meaning.
pub fn is_word(text: &str) -> bool {
    (1..=200).contains(&text.len())
        && !text.starts_with('-')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"@/._-:+".contains(&byte))
}
