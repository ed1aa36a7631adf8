//! End-to-end tests at native speed. A test shares its installation with others unless it
//! changes or breaks that installation.

mod access;
mod answers;
mod audit;
mod background;
mod budgets;
mod dashboard;
mod e2b;
mod egress;
mod evidence;
mod files;
mod fleet;
mod forwarding;
mod input;
mod lifecycle;
mod limits;
mod local;
mod mcp;
mod overwriting;
mod people;
mod policy;
mod processes;
mod project_file;
mod releases;
mod runs;
mod secrets;
mod soak;
mod ssh;
mod state;
mod supervisor;
mod teams;
mod telemetry;
mod templates;
mod trust;
mod upgrades;
mod volumes;
