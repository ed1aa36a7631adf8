//! The bottom layer: the database, the runner and its leases, notifications, the object store, outbound
//! HTTP, keys and settings. Nothing here knows what a session is.

pub mod app;
mod authority;
pub mod backup;
pub mod changes;
pub mod clock;
pub mod config;
pub mod database;
mod database_url;
pub mod job_health;
mod key_files;
pub mod keys;
pub mod leases;
pub mod links;
pub mod metrics;
pub mod migrations;
pub mod objects;
pub mod outbound;
pub mod peers;
pub mod precondition;
pub mod refusal_limit;
pub mod requester;
pub mod runner;
pub mod signing_keys;
pub mod sql_enum;
pub mod vault;
