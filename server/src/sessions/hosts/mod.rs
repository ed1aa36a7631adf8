//! What hosts are told about sessions, and what hosts report.

pub mod intents;
pub mod reports;
mod skew;
