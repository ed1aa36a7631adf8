//! Work that takes many steps, or that time brings on. Workflows drive sessions through the operations of
//! the layer below, and run under the runner.

mod approvals;
mod archiving;
pub mod belongings;
pub mod builds;
mod deletion_by_age;
mod departures;
pub mod fencing;
mod garbage;
pub mod gauges;
pub mod git_identity;
pub mod jobs;
pub mod key_rotation;
pub mod orphans;
pub mod people;
pub mod pools;
pub mod release;
mod remedies;
mod renewal;
pub mod restoration;
pub mod runs;
pub mod schedules;
pub mod shell;
pub mod startup;
mod timers;
pub mod uploads;
