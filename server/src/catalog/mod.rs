//! What sessions are made from and placed on: hosts, quotas, policies, secrets, templates and the settings
//! of runs.

pub mod amendment;
pub mod entries;
pub mod hosts;
pub mod lifetimes;
mod ownership;
pub mod policies;
pub mod quotas;
pub mod run_settings;
pub mod secrets;
pub mod templates;
