//! In-process tests of the whole server. [`harness`] says how they reach it.

mod budgets;
mod connections;
mod crowds;
mod environments;
mod event_quotas;
mod harness;
mod host_link;
mod input;
mod installs;
mod jobs;
mod long_use;
mod outages;
mod outcomes;
mod placement;
mod providers;
mod purging;
mod queue;
mod quotas;
mod reports;
mod restores;
mod roles;
mod routes;
mod timers;
mod webhooks;
