//! Runs that start by themselves.

use chrono::{DateTime, NaiveTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::StartRun;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSchedule {
    /// Five fields: minute, hour, day of the month, month and day of the week.
    pub cron: String,
    /// An IANA name, such as Europe/Berlin. Defaults to UTC.
    pub time_zone: Option<String>,
    /// The time of day, in that zone, at which each run is stopped.
    #[schema(value_type = Option<String>, example = "07:00:00")]
    pub until: Option<NaiveTime>,
    /// Has no name, no `upload` and no `until` of its own.
    pub run: StartRun,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Schedule {
    pub name: String,
    pub team: String,
    pub owner: String,
    pub cron: String,
    pub time_zone: String,
    #[schema(value_type = Option<String>)]
    pub until: Option<NaiveTime>,
    /// The values of the session's variables are left empty.
    pub run: StartRun,
    /// Null if the schedule has stopped.
    pub next_at: Option<DateTime<Utc>>,
    /// The name of the latest run.
    pub last_run: Option<String>,
    /// Why the schedule has stopped, or why its latest turn started no run.
    pub problem: Option<String>,
}
