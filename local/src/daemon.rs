//! A process that `up` leaves running, and `down` finds again.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use paddock_agent_host::{
    images::short_hash,
    platform::{process::Process, programs::last_lines},
};
use paddock_client::saved;
use rustix::process::Signal;

/// A longer log is rotated at the next start, and one older log is kept.
const ROTATE_LOG_BYTES: u64 = 16 << 20;

pub struct Daemon {
    name: &'static str,
    record: PathBuf,
    stamp: PathBuf,
    log: PathBuf,
    /// Where the output of this start begins.
    log_start: u64,
}

impl Daemon {
    pub fn new(folder: &Path, name: &'static str) -> Self {
        let log = folder.join(format!("logs/{name}.log"));
        let record = folder.join(format!("run/{name}.json"));
        let stamp = folder.join(format!("run/{name}.stamp"));
        Self { name, record, stamp, log_start: fs::metadata(&log).map_or(0, |log| log.len()), log }
    }

    pub fn process(&self) -> Option<Process> {
        Process::adopt(&self.record)
    }

    /// Whether the daemon was last started from this build, with this configuration.
    pub fn is_current(&self, config: &str) -> Result<bool> {
        Ok(fs::read_to_string(&self.stamp).ok() == Some(stamp(config)?))
    }

    pub fn mark_current(&self, config: &str) -> Result<()> {
        Ok(fs::write(&self.stamp, stamp(config)?)?)
    }

    /// Gets the log ready for another start, and returns its path.
    pub fn prepare_log(&mut self) -> Result<&Path> {
        // A record from an earlier start would make the new daemon look dead.
        let _ = fs::remove_file(&self.record);
        if self.log_start > ROTATE_LOG_BYTES {
            fs::rename(&self.log, self.log.with_added_extension("1"))?;
            self.log_start = 0;
        }
        File::options().create(true).append(true).open(&self.log)?;
        Ok(&self.log)
    }

    pub fn start(&mut self, command: &Command) -> Result<()> {
        let log = File::options().append(true).open(self.prepare_log()?)?;
        Process::spawn(command, log.into(), &self.record).map(drop)
    }

    pub async fn stop(&self, signal: Signal, grace: Duration) -> Result<()> {
        match self.process() {
            Some(process) => process.stop(signal, grace).await,
            None => Ok(()),
        }
    }

    /// Waits for `is_ready`, and fails early, with the end of the log, if the daemon fails.
    pub async fn wait_until(
        &self,
        limit: Duration,
        mut is_ready: impl AsyncFnMut() -> bool,
    ) -> Result<()> {
        let started = Instant::now();
        let mut interval = Duration::from_millis(10);
        while !is_ready().await {
            let has_ended = self.record.exists() && self.process().is_none();
            let name = self.name;
            let log = self.log.display();
            let output = self.output();
            // A daemon behind sudo or inside QEMU gives no exit status, so only its log shows a failure.
            if let Some(error) = fatal_message(&output) {
                bail!(
                    "the {name} did not start: {}\nIts log is {log}",
                    error.lines().next().unwrap_or_default()
                );
            }
            if has_ended || started.elapsed() > limit {
                bail!(
                    "the {name} did not start. Its log, {log}, ends with:\n{}",
                    last_lines(&output, 8)
                );
            }
            tokio::time::sleep(interval).await;
            interval = interval.mul_f32(1.3).min(Duration::from_millis(500));
        }
        Ok(())
    }

    fn output(&self) -> String {
        let mut bytes = Vec::new();
        if let Ok(mut log) = File::open(&self.log) {
            let _ = log
                .seek(SeekFrom::Start(self.log_start))
                .and_then(|_| log.take(1 << 20).read_to_end(&mut bytes));
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// What follows `paddock: ` at the start of a line, which is how the program prints a fatal error.
pub fn fatal_message(output: &str) -> Option<&str> {
    output.strip_prefix("paddock: ").or_else(|| Some(output.split_once("\npaddock: ")?.1))
}

/// The variables for logging, as `NAME=VALUE`. Neither sudo nor the emulated machine passes them on.
pub fn log_variables() -> Vec<String> {
    let assignment = |name| saved::variable(name).map(|value| format!("{name}={value}"));
    ["PADDOCK_LOG", "PADDOCK_LOG_FORMAT"].into_iter().filter_map(assignment).collect()
}

fn stamp(config: &str) -> Result<String> {
    let program = std::env::current_exe()?;
    let guest = fs::read(program.with_file_name("paddock-guest")).unwrap_or_default();
    Ok([&fs::read(program)?[..], &guest, config.as_bytes()].map(short_hash).join(" "))
}
