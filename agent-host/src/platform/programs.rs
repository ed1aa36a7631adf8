//! Running other programs, with a time limit and an error that quotes their output.

use std::{
    ffi::OsStr,
    io::ErrorKind,
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::{io::AsyncWriteExt, process::Child, time::timeout};

/// Debian leaves these folders out of an ordinary user's `PATH`.
const SYSTEM_FOLDERS: &[&str] = &["/usr/sbin", "/sbin"];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(SYSTEM_FOLDERS.iter().map(PathBuf::from));
    folders.map(|folder| folder.join(program)).find(|candidate| candidate.is_file())
}

pub fn command(program: &str) -> Command {
    Command::new(find(program).unwrap_or_else(|| program.into()))
}

/// Runs a command to its end, and returns the command's standard output.
pub async fn run(command: &mut Command) -> Result<String> {
    Started::new(command)?.finish(b"", DEFAULT_TIMEOUT).await
}

/// A program that is killed if this handle is dropped first.
pub struct Started {
    name: String,
    child: Child,
}

impl Started {
    pub fn new(command: &mut Command) -> Result<Self> {
        let program = PathBuf::from(command.get_program());
        let name = program.file_name().unwrap_or(OsStr::new("")).display().to_string();
        let child = tokio::process::Command::from(std::mem::replace(command, Command::new("")))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| match error.kind() {
                ErrorKind::NotFound => {
                    anyhow!("{name} is not installed. `paddock doctor` names its package")
                }
                _ => anyhow!("cannot start {name}: {error}"),
            })?;
        Ok(Self { name, child })
    }

    pub async fn finish(self, input: &[u8], limit: Duration) -> Result<String> {
        let Self { name, mut child } = self;
        let mut stdin = child.stdin.take().context("no input pipe")?;
        // A program that stops reading explains itself better than a broken pipe does.
        let feed = async move { stdin.write_all(input).await.ok() };
        let (_, output) = timeout(limit, async { tokio::join!(feed, child.wait_with_output()) })
            .await
            .with_context(|| format!("{name} did not finish within {} s", limit.as_secs()))?;
        let output = output?;
        let message = last_lines(&String::from_utf8_lossy(&output.stderr), 10).replace('\n', " | ");
        ensure!(output.status.success(), "{name} failed ({}): {message}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// The last lines of some output. If a kernel panicked, the cause is just before its register dump.
pub fn last_lines(text: &str, count: usize) -> String {
    let text = text.split("Kernel panic").next().unwrap_or_default();
    let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}
