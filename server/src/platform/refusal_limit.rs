//! How many refusals a server records in a minute. Strangers and users are counted apart, so that a flood from
//! outside cannot hide what a user tries.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::{clock, peers};

const PER_USER: u32 = 30;
const PER_ADDRESS: u32 = 10;
const FOR_ALL_STRANGERS: u32 = 120;

#[derive(Default)]
pub struct RefusalLimit(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    minute: i64,
    users: HashMap<String, u32>,
    /// Only addresses that have had a refusal recorded, which bounds the map.
    addresses: HashMap<IpAddr, u32>,
    strangers: u32,
    skipped: u64,
}

impl RefusalLimit {
    /// Counts one refusal, and says whether to record it.
    pub fn admit(&self, user: Option<&str>, address: IpAddr) -> bool {
        let minute = clock::now().timestamp() / 60;
        let counts = &mut *self.counts();
        if counts.minute != minute {
            *counts = Counts { minute, skipped: counts.skipped, ..Counts::default() };
        }
        let take = |count: &mut u32, limit| (*count < limit).then(|| *count += 1).is_some();
        let is_admitted = match user {
            Some(user) => take(counts.users.entry(user.to_owned()).or_default(), PER_USER),
            None => {
                counts.strangers < FOR_ALL_STRANGERS
                    && take(
                        counts.addresses.entry(peers::source(address)).or_default(),
                        PER_ADDRESS,
                    )
                    && take(&mut counts.strangers, FOR_ALL_STRANGERS)
            }
        };
        counts.skipped += u64::from(!is_admitted);
        is_admitted
    }

    /// How many refusals were not admitted since the last call.
    pub fn take_skipped(&self) -> u64 {
        std::mem::take(&mut self.counts().skipped)
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
