//! How many connections a session has at once, and which connections the guest has given up on.
//!
//! A guest that has closed a connection looks the same as a guest that has only finished sending,
//! and still waits for an answer. So such a connection stays until the guest's kernel has forgotten
//! it, or until the connection is silent while another needs a slot.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use rustix::event::PollFlags;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::egress::{bandwidth::Totals, sockets::state_of};

const CHECK_INTERVAL: Duration = Duration::from_secs(15);
const SILENCE: Duration = Duration::from_millis(250);
/// How long a new connection waits for a slot.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Slots {
    taken: watch::Sender<u32>,
    wanted: Notify,
}

pub struct Slot(Arc<Slots>);

impl Slots {
    pub async fn acquire(self: &Arc<Self>, limit: u32) -> Option<Slot> {
        let try_take = || {
            self.taken.send_if_modified(|taken| {
                let is_free = *taken < limit;
                *taken += u32::from(is_free);
                is_free
            })
        };
        let take = async {
            while !try_take() {
                self.wanted.notify_waiters();
                drop(self.taken.subscribe().wait_for(|taken| *taken < limit).await);
            }
            Slot(self.clone())
        };
        timeout(ACQUIRE_TIMEOUT, take).await.ok()
    }
}

impl Slot {
    /// Returns when the guest is gone from its side of the connection.
    pub async fn until_abandoned(&self, guest: &OwnedFd, totals: &Totals) {
        let moved = || totals.sent.load(Relaxed) + totals.received.load(Relaxed);
        loop {
            let is_wanted = timeout(CHECK_INTERVAL, self.0.wanted.notified()).await.is_ok();
            let before = moved();
            sleep(SILENCE).await;
            let state = state_of(guest);
            let has_finished = state.contains(PollFlags::RDHUP) && moved() == before;
            if state.contains(PollFlags::ERR) || (is_wanted && has_finished) {
                return;
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.taken.send_modify(|taken| *taken -= 1);
    }
}
