//! The long cases, which the parts of `make test-full` run.

mod agents;
mod containers;
mod dev;
mod first_runs;
mod fleet;
mod gigabyte;
mod old_agent;
mod old_host;
mod playbook;
mod projects;
mod rented;
mod schema;
mod tools;
