//! Commands, in the foreground and in the background.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Problem;
use crate::{
    Name,
    guest::SIGKILL,
    guest::{Exit, Pixels, TerminalSize},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    /// The program and its arguments. No shell reads them.
    pub argv: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Defaults to `/workspace`.
    pub cwd: Option<String>,
    /// Defaults to `agent`.
    pub user: Option<String>,
    /// Sent before any streamed input.
    pub stdin: Option<String>,
    /// The command is killed after this long. Defaults to 60 without streaming, and to no limit
    /// with streaming.
    pub timeout_seconds: Option<u32>,
    /// Runs the command on a terminal of this size.
    #[serde(default, deserialize_with = "only_known_size")]
    pub terminal: Option<TerminalSize>,
}

/// [`TerminalSize`] itself skips unknown fields, since guests' agents of other releases read it.
fn only_known_size<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<TerminalSize>, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Size {
        columns: u16,
        rows: u16,
        pixels: Option<Pixels>,
    }
    let size = Option::<Size>::deserialize(deserializer)?;
    Ok(size.map(|Size { columns, rows, pixels }| TerminalSize { columns, rows, pixels }))
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ExecResult {
    #[serde(flatten)]
    pub ending: ExecEnding,
    /// Bytes that are not UTF-8 become U+FFFD. The streaming route is exact.
    pub stdout: String,
    pub stderr: String,
    /// Output past 4 MiB was dropped.
    pub truncated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ExecEnding {
    /// As a shell reports it: 128 plus the number, after a signal.
    pub exit_code: u8,
    pub signal: Option<u8>,
    pub timed_out: bool,
}

impl From<Exit> for ExecEnding {
    fn from(exit: Exit) -> Self {
        let (exit_code, signal) = match exit {
            Exit::Code(code) => (code, None),
            Exit::Signal { number, .. } => (number.saturating_add(128), Some(number)),
            Exit::TimedOut => (128 + SIGKILL, Some(SIGKILL)),
        };
        Self { exit_code, signal, timed_out: exit == Exit::TimedOut }
    }
}

/// A text message from the client of a streaming exec. Binary messages are standard input.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ExecInput {
    Start(ExecRequest),
    Eof,
    Resize(TerminalSize),
    Signal { number: u8 },
}

/// A text message from the server of a streaming exec. Binary messages are output, after one byte
/// that is 1 for standard output or 2 for standard error.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ExecOutcome {
    Exit(ExecEnding),
    Error(Problem),
    /// This much output is no longer kept, and the stream goes on after it.
    Cut {
        bytes: u64,
    },
    /// The other side of a port has finished sending.
    Eof,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StartProcess {
    /// Generated when absent. The new process replaces an ended one of the same name.
    pub name: Option<Name>,
    /// With `stdin`, the process's input ends after that. Without, its input stays open.
    pub command: ExecRequest,
}

/// A background process or a terminal, in the guest's own words.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub name: Name,
    /// The command's first 200 characters.
    pub command: String,
    /// Who started the job.
    pub owner: String,
    pub pid: Option<u32>,
    pub terminal: bool,
    pub attached: bool,
    pub started_at: DateTime<Utc>,
    /// How much the job has written to both outputs together, which is what offsets count.
    pub output_bytes: u64,
    /// Null while the job runs.
    pub ending: Option<ExecEnding>,
    /// For a command of an E2B SDK, what the SDK asked for.
    pub note: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    pub number: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    /// Opening this link signs a browser in to this one port. Keep it to yourself.
    pub url: String,
    pub expires_at: DateTime<Utc>,
}
