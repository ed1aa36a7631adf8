//! What a session has spent on models.
//!
//! A call's worst case is on the disk before the call is sent, and is replaced by its true cost
//! afterwards. So calls that run in parallel, break off or are lost in a crash cannot pass a budget.
//! The file is one small record, which the supervisor reads too.

use std::{fs::File, io, os::unix::fs::FileExt, pin::pin, sync::Mutex, time::Duration};

use paddock_protocol::run::{dollars, money};
use tokio::{sync::Notify, time::timeout};

use super::stop::Stop;
use crate::lock;

const FORMAT: u64 = 1;
/// For other calls to settle, when there would then be room.
const WAIT_LIMIT: Duration = Duration::from_secs(150);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Balance {
    /// In millionths of a dollar, with all reservations.
    committed: u64,
    pub answered_calls: u64,
    /// The last budget that had no room for a call.
    pub exhausted: u64,
}

pub struct Ledger {
    file: File,
    /// With how much of it is only reserved.
    balance: Mutex<(Balance, u64)>,
    settled: Notify,
}

impl Balance {
    pub fn read(file: &File) -> io::Result<Self> {
        let mut bytes = [0; 32];
        file.read_at(&mut bytes, 0)?;
        match bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect::<Vec<_>>()[..] {
            [0 | FORMAT, committed, answered_calls, exhausted] => {
                Ok(Self { committed, answered_calls, exhausted })
            }
            _ => Err(io::Error::other("a newer Paddock wrote the session's ledger")),
        }
    }

    fn write(self, file: &File) -> io::Result<()> {
        file.write_all_at(
            [FORMAT, self.committed, self.answered_calls, self.exhausted]
                .map(u64::to_be_bytes)
                .as_flattened(),
            0,
        )
    }
}

impl Ledger {
    pub fn open(file: File) -> io::Result<Self> {
        Ok(Self { balance: Mutex::new((Balance::read(&file)?, 0)), file, settled: Notify::new() })
    }

    pub async fn reserve(&self, cost: u64, budget: u64) -> Result<(), Stop> {
        let reserve = async {
            loop {
                let settled = pin!(self.settled.notified());
                if self.try_reserve(cost, budget)? {
                    return Ok(());
                }
                settled.await;
            }
        };
        let busy = |_| {
            Stop::Failed("calls that are under way hold the rest of the run's budget".to_owned())
        };
        timeout(WAIT_LIMIT, reserve).await.map_err(busy)?
    }

    fn try_reserve(&self, cost: u64, budget: u64) -> Result<bool, Stop> {
        let (balance, reserved) = &mut *lock(&self.balance);
        let left = budget.saturating_sub(balance.committed - *reserved);
        if cost > left {
            balance.exhausted = budget;
            let _ = balance.write(&self.file);
            let [left, cost] = [left, cost].map(|amount| money(dollars(amount)));
            return Err(Stop::Refused(format!(
                "the run's budget has {left} left, and this call could cost {cost}"
            )));
        } else if cost > left.saturating_sub(*reserved) {
            return Ok(false);
        }
        let raised = Balance { committed: balance.committed + cost, ..*balance };
        let saved = tokio::task::block_in_place(|| {
            raised.write(&self.file).and_then(|()| self.file.sync_data())
        });
        saved.map_err(|error| Stop::Failed(format!("the host cannot record its cost: {error}")))?;
        (*balance, *reserved) = (raised, *reserved + cost);
        Ok(true)
    }

    /// If this write is lost, the reservation stands.
    pub fn settle(&self, reservation: u64, cost: u64, was_answered: bool) {
        let (balance, reserved) = &mut *lock(&self.balance);
        *reserved -= reservation;
        balance.committed = (balance.committed - reservation).saturating_add(cost);
        balance.answered_calls += u64::from(was_answered);
        let _ = balance.write(&self.file);
        self.settled.notify_waiters();
    }
}
