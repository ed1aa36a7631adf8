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
    platform::{process::Process, programs::last_words},
};
use rustix::process::Signal;

/// A longer log is set aside at the next start, in place of the one before.
const LONG_LOG_BYTES: u64 = 16 << 20;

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
        let (record, stamp) =
            (folder.join(format!("run/{name}.json")), folder.join(format!("run/{name}.stamp")));
        Self { name, record, stamp, log_start: fs::metadata(&log).map_or(0, |log| log.len()), log }
    }

    pub fn process(&self) -> Option<Process> {
        Process::adopt(&self.record)
    }

    /// Whether it was last started from this build, with this configuration.
    pub fn is_current(&self, config: &str) -> Result<bool> {
        Ok(fs::read_to_string(&self.stamp).ok() == Some(stamp(config)?))
    }

    pub fn mark_current(&self, config: &str) -> Result<()> {
        Ok(fs::write(&self.stamp, stamp(config)?)?)
    }

    /// Gets the log ready for another start, and returns its path.
    pub fn new_log(&mut self) -> Result<&Path> {
        // A record from an earlier start would make this one look dead.
        let _ = fs::remove_file(&self.record);
        if self.log_start > LONG_LOG_BYTES {
            fs::rename(&self.log, self.log.with_added_extension("1"))?;
            self.log_start = 0;
        }
        File::options().create(true).append(true).open(&self.log)?;
        Ok(&self.log)
    }

    pub fn start(&mut self, command: &Command) -> Result<()> {
        let log = File::options().append(true).open(self.new_log()?)?;
        Process::spawn(command, log.into(), &self.record).map(drop)
    }

    pub async fn stop(&self, signal: Signal, patience: Duration) -> Result<()> {
        match self.process() {
            Some(process) => process.stop(signal, patience).await,
            None => Ok(()),
        }
    }

    /// Waits for `is_ready`, and fails early, with the log's end, if the daemon does.
    pub async fn wait_until(
        &self,
        limit: Duration,
        mut is_ready: impl AsyncFnMut() -> bool,
    ) -> Result<()> {
        let (started, mut pause) = (Instant::now(), Duration::from_millis(10));
        while !is_ready().await {
            let has_ended = self.record.exists() && self.process().is_none();
            let (name, log, output) = (self.name, self.log.display(), self.output());
            // Our daemons may be behind sudo or inside QEMU, where only their last words show.
            if let Some((_, error)) = output.split_once("\npaddock: ") {
                bail!(
                    "the {name} did not start: {}\nIts log is {log}",
                    error.lines().next().unwrap_or_default()
                );
            }
            if has_ended || started.elapsed() > limit {
                bail!(
                    "the {name} did not start. Its log, {log}, ends with:\n{}",
                    last_words(&output, 8)
                );
            }
            tokio::time::sleep(pause).await;
            pause = pause.mul_f32(1.3).min(Duration::from_millis(500));
        }
        Ok(())
    }

    fn output(&self) -> String {
        let mut bytes = b"\n".to_vec();
        if let Ok(mut log) = File::open(&self.log) {
            let _ = log
                .seek(SeekFrom::Start(self.log_start))
                .and_then(|_| log.take(1 << 20).read_to_end(&mut bytes));
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

fn stamp(config: &str) -> Result<String> {
    let program = std::env::current_exe()?;
    let guest = fs::read(program.with_file_name("paddock-guest")).unwrap_or_default();
    Ok([&fs::read(program)?[..], &guest, config.as_bytes()].map(short_hash).join(" "))
}
