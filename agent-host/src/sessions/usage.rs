//! What each VM takes, for plots. The samples are kept in memory here, and the server asks when
//! someone looks.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use chrono::Utc;
use paddock_protocol::api::UsageSample;

use crate::network::TAP;

pub const INTERVAL: Duration = Duration::from_secs(5);
const KEPT: usize = 720;

#[derive(Default)]
pub struct History {
    pub samples: VecDeque<UsageSample>,
    last: Option<Reading>,
}

pub struct Reading {
    at: Instant,
    pid: i32,
    ticks: u64,
    pages: u64,
    sent: u64,
    received: u64,
}

impl Reading {
    pub fn of(pid: i32) -> Option<Self> {
        let process = procfs::process::Process::new(pid).ok()?;
        let stat = process.stat().ok()?;
        let tap = process.dev_status().ok()?.remove(TAP)?;
        Some(Self {
            at: Instant::now(),
            pid,
            ticks: stat.utime + stat.stime,
            pages: stat.rss,
            // The guest sends what the tap receives.
            sent: tap.recv_bytes,
            received: tap.sent_bytes,
        })
    }
}

impl History {
    pub fn add(&mut self, now: Reading) {
        if let Some(before) = self.last.as_ref().filter(|before| before.pid == now.pid) {
            let rate = |count: fn(&Reading) -> u64| {
                count(&now).saturating_sub(count(before)) as f64
                    / (now.at - before.at).as_secs_f64()
            };
            self.samples.push_back(UsageSample {
                time: Utc::now(),
                cpus: rate(|reading| reading.ticks) / procfs::ticks_per_second() as f64,
                memory_bytes: now.pages * procfs::page_size(),
                sent_per_second: rate(|reading| reading.sent) as u64,
                received_per_second: rate(|reading| reading.received) as u64,
            });
            self.samples.drain(..self.samples.len().saturating_sub(KEPT));
        }
        self.last = Some(now);
    }
}
