//! The writers of the tables of sessions and snapshots, one module for each table. The operations beside this
//! folder decide what to write, and under which locks.

pub mod copies;
pub mod facts;
pub mod quarantine_pauses;
pub mod restores;
pub mod rows;
pub mod snapshots;
pub mod timers;
pub mod usage;

use serde::{Deserialize, Serialize};

use crate::platform::sql_enum::SqlEnum;

/// How far a host has come with a snapshot or a restore.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum OrderState {
    Pending,
    Done,
    Failed,
}

impl OrderState {
    fn after(error: Option<&str>) -> Self {
        if error.is_some() { Self::Failed } else { Self::Done }
    }
}

impl SqlEnum for OrderState {
    const SQL_TYPE: &str = "order_state";
}
