//! What calls to models have cost.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SpendBy {
    #[default]
    User,
    Model,
    /// A session that is no run's has a row of its own.
    Run,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Spend {
    pub since: DateTime<Utc>,
    pub by: SpendBy,
    /// Also counts the rows that `items` has no room for.
    pub total_usd: f64,
    /// The dearest first, and at most 1,000.
    pub items: Vec<SpendItem>,
    /// The teams among these that have a monthly cap.
    pub caps: Vec<MonthlyCap>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SpendItem {
    /// A user, a model, or a run or session. Private sessions that the caller cannot see are `(private)`.
    pub name: String,
    pub team: String,
    pub cost_usd: f64,
    pub calls: i64,
    /// The calls that `cost_usd` leaves out, since their models have no price.
    pub unpriced_calls: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MonthlyCap {
    pub team: String,
    pub cap_usd: f64,
    /// Since the month began, in UTC.
    pub spent_usd: f64,
    /// What sessions have been given as their shares, and have not spent yet.
    pub reserved_usd: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetBudget {
    /// A total, which includes what has been spent.
    pub budget_usd: f64,
}
