//! What each VM takes, for plots. It is kept in memory here, and the server asks when someone looks.

use std::{
    collections::VecDeque,
    fs,
    time::{Duration, Instant},
};

use chrono::Utc;
use paddock_protocol::api::UsageSample;

use crate::network::TAP;

pub const INTERVAL: Duration = Duration::from_secs(5);
const KEPT: usize = 720;
/// On x86-64.
const TICKS_PER_SECOND: f64 = 100.0;
const PAGE_BYTES: u64 = 4096;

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
        let numbers = |text: &str| {
            text.split_whitespace().map(|field| field.parse().unwrap_or(0)).collect::<Vec<u64>>()
        };
        let process =
            numbers(fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(')')?.1);
        let links = fs::read_to_string(format!("/proc/{pid}/net/dev")).ok()?;
        // What the tap receives, the guest has sent.
        let tap = numbers(links.split_once(&format!("{TAP}:"))?.1);
        let ticks = process.get(11)? + process.get(12)?;
        Some(Self {
            at: Instant::now(),
            pid,
            ticks,
            pages: *process.get(21)?,
            sent: *tap.first()?,
            received: *tap.get(8)?,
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
                cpus: rate(|it| it.ticks) / TICKS_PER_SECOND,
                memory_bytes: now.pages * PAGE_BYTES,
                sent_per_second: rate(|it| it.sent) as u64,
                received_per_second: rate(|it| it.received) as u64,
            });
            self.samples.drain(..self.samples.len().saturating_sub(KEPT));
        }
        self.last = Some(now);
    }
}
