//! The long cases, which `make test-full` runs. They need the `dev` template.

mod agents;
mod dev;
mod fleet;
mod gigabyte;
mod playbook;
mod schema;
