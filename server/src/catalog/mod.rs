//! What sessions are made from and placed on: hosts, quotas, policies, secrets, templates and the settings
//! of runs.

pub mod hosts;
pub mod policies;
pub mod quotas;
pub mod run_settings;
pub mod secrets;
pub mod templates;
