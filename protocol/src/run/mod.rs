//! What servers, hosts and clients all need to know of runs.

pub mod prices;
pub mod profile;
pub mod report;
mod request;
pub mod saved;
pub mod transcript;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use self::prices::Prices;
pub use self::request::{MAX_TEXT_BYTES, SNAPSHOT_LABEL};

/// What a host enforces for a run, with or without the server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Supervision {
    /// How the names of the run's jobs start. It is new for each attempt.
    pub jobs: String,
    /// `None` while the run is not at work. Its budget holds all the same.
    pub deadline: Option<DateTime<Utc>>,
    pub stall_seconds: Option<u32>,
    /// In millionths of a dollar, for the whole life of the session and its forks together.
    pub budget: Option<u64>,
    pub prices: Prices,
    /// The run has ended, or its work is being saved. Whatever of it still runs reaches nothing.
    pub is_sealed: bool,
}

impl Supervision {
    /// The run has ended, and nobody has resumed the session since. A login wakes it only to look.
    pub fn is_over(&self) -> bool {
        self.is_sealed && self.deadline.is_none()
    }

    pub fn is_late(&self) -> bool {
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

/// With cents, and with more digits where cents would show nothing.
pub fn money(dollars: f64) -> String {
    if dollars > 0.0 && dollars < 0.01 {
        format!("${dollars:.4}")
    } else {
        format!("${dollars:.2}")
    }
}
