//! Text that people write, and text that people read.
//!
//! Each program reads a person's files in the same way, and the CLI, the dashboard, pull requests
//! and webhooks put a run or an event in the same words. No program parses those words, so they can
//! change freely. Nothing here opens a file or prints.

pub mod approval;
pub mod config;
mod containment;
pub mod devcontainer;
mod duration;
pub mod encoding;
pub mod event;
mod host;
mod markdown;
mod money;
pub mod otlp;
pub mod process_tree;
pub mod pull_request;
mod quota;
pub mod redact;
mod run;
mod secret;
mod sentence;
pub mod tables;
pub mod tool_calls;
pub mod transcript;
pub mod triage;
mod widening;

pub use self::{
    containment::{quarantine_target, release},
    duration::duration,
    host::{HostText, rounded_size},
    markdown::{code_block, without_closing_keywords},
    money::money,
    quota::QuotaText,
    run::{ReportText, RunText, check_mark},
    secret::grantors,
    sentence::{abridged, abridged_to, first_sentence},
    widening::template_key,
};
