//! One line of the report of `paddock doctor` or `paddock host check`.

use std::time::Instant;

use anyhow::Result;
use paddock_protocol::api::wire_name;
use serde::Serialize;

use crate::output::{self, Format};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Warning,
    Failed,
}

#[derive(Clone, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    /// How long the step took, for a check that works a VM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
}

impl Check {
    /// `severity` is the status if the check does not pass.
    pub fn new(name: &'static str, severity: Status, outcome: Result<String>) -> Self {
        match outcome {
            Ok(detail) => Self::with_status(name, Status::Ok, detail),
            Err(error) => {
                Self::with_status(name, severity, format!("{error:#}").replace('\n', " "))
            }
        }
    }

    pub fn with_status(name: &'static str, status: Status, detail: String) -> Self {
        Self { name, status, detail, seconds: None }
    }

    /// A check that must pass, of a step that began at `started`.
    pub fn timed(name: &'static str, started: Instant, outcome: Result<String>) -> Self {
        let seconds = Some(started.elapsed().as_millis() as f64 / 1000.0);
        Self { seconds, ..Self::new(name, Status::Failed, outcome) }
    }

    pub fn row(&self) -> [String; 3] {
        let time = self.seconds.map(|seconds| format!(" ({seconds:.2} s)")).unwrap_or_default();
        [wire_name(&self.status), self.name.to_owned(), format!("{}{time}", self.detail)]
    }
}

pub fn all_pass(checks: &[Check]) -> bool {
    checks.iter().all(|check| check.status != Status::Failed)
}

/// Prints the checks, and returns the command's exit status.
pub fn show(checks: &[Check], format: Format) -> Result<u8> {
    format.show(checks, |checks| output::table(checks.iter().map(Check::row)))?;
    Ok((!all_pass(checks)).into())
}
