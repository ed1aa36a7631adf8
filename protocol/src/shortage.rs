//! A guest that has run out of memory or disk. All of this is the guest's own word.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// Where the agent keeps its [`LastShortages`], as JSON. An agent that has had none has no such file.
pub const LAST_SHORTAGES: &str = "/run/paddock/shortages.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shortage {
    OutOfMemory(Victim),
    DiskFull,
}

/// A process that the kernel has killed for lack of memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Victim {
    pub pid: u32,
    pub uid: u32,
    /// The kernel's short name for the process.
    pub name: String,
}

/// The times are by the guest's clock, as is the start of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastShortages {
    pub killed: Option<(DateTime<Utc>, Victim)>,
    /// When the disk was last seen to be full.
    pub disk_full_at: Option<DateTime<Utc>>,
}
