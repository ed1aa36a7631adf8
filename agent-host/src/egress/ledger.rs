//! What a session and its forks have spent on models.
//!
//! A call's worst case is on the disk before the call is sent, and is replaced by its true cost
//! afterwards. So calls that run in parallel, break off or are lost in a crash cannot pass a
//! budget. The file is one small record, which the supervisor reads too.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use paddock_protocol::{host_link::Spec, run::dollars};
use paddock_text::money;
use tokio::{sync::Notify, time::timeout};

use super::error::ProxyError;
use crate::lock;

const FORMAT: u64 = 1;
/// How long a call waits for other calls to settle, if there would then be room.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(150);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Balance {
    /// The amount spent, in millionths of a dollar, with all reservations.
    committed: u64,
    pub answered_calls: u64,
    /// The last budget that had no room for a call.
    pub exhausted: u64,
}

/// The most that a ledger may show, in millionths of a dollar.
#[derive(Clone, Copy)]
pub struct Limit {
    pub amount: u64,
    pub source: LimitSource,
}

#[derive(Clone, Copy)]
pub enum LimitSource {
    Run,
    Session,
    MonthlyCap,
}

impl Limit {
    pub fn of(spec: &Spec) -> Option<Self> {
        let amount = spec.spending_limit()?;
        let source = match &spec.run {
            _ if spec.budget() != Some(amount) => LimitSource::MonthlyCap,
            Some(_) => LimitSource::Run,
            None => LimitSource::Session,
        };
        Some(Self { amount, source })
    }
}

impl LimitSource {
    fn name(self) -> &'static str {
        match self {
            Self::Run => "the run's budget",
            Self::Session => "the session's budget",
            Self::MonthlyCap => "the session's share of its team's monthly cap",
        }
    }

    /// Why a call that cannot be priced is refused.
    pub fn as_cause(self) -> &'static str {
        match self {
            Self::Run => "the run has a budget",
            Self::Session => "the session has a budget",
            Self::MonthlyCap => "the team has a monthly cap",
        }
    }
}

/// What a budget has for one more call, in millionths of a dollar.
#[derive(Clone, Copy)]
pub struct Funds {
    pub budget: u64,
    /// What has not been spent.
    pub left: u64,
    /// What has been neither spent nor reserved. A claim takes no more than this.
    pub free: u64,
}

/// A call does not fit the funds.
#[derive(Debug)]
pub struct Shortfall {
    /// The least that the call would have to reserve.
    pub cost: u64,
    /// What makes this one call so dear. Without such a cause, the budget is used up.
    pub cause: Option<&'static str>,
}

/// One session's hold on an account.
pub struct Ledger(Arc<Account>);

struct Account {
    file: File,
    state: Mutex<State>,
    settled: Notify,
}

struct State {
    balance: Balance,
    /// How much of the balance is for calls that are still under way.
    reserved: u64,
}

/// The open accounts, by inode. Sessions that are given the same file spend from the same account.
#[derive(Default)]
pub struct Ledgers(HashMap<u64, Weak<Account>>);

impl Balance {
    /// A ledger that is missing, empty or cut short is an error, and never a balance of zero.
    pub fn load(path: &Path) -> io::Result<Self> {
        Self::read(&File::open(path)?)
    }

    /// Starts a ledger afresh. The file is rewritten in place, since the egress process may have
    /// the file open.
    pub fn reset(path: &Path, spent: u64) -> io::Result<()> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        Self { committed: spent, ..Self::default() }.write(&file)?;
        file.sync_data()
    }

    fn read(file: &File) -> io::Result<Self> {
        let mut bytes = [0; 32];
        file.read_exact_at(&mut bytes, 0)?;
        match bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect::<Vec<_>>()[..] {
            [FORMAT, committed, answered_calls, exhausted] => {
                Ok(Self { committed, answered_calls, exhausted })
            }
            _ => Err(io::Error::other("the ledger is damaged, or a newer Paddock wrote it")),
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

impl Ledgers {
    /// Only a budget depends on what the file held before.
    pub fn open(&mut self, file: File, has_budget: bool) -> io::Result<Ledger> {
        self.0.retain(|_, account| account.strong_count() > 0);
        let inode = file.metadata()?.ino();
        if let Some(account) = self.0.get(&inode).and_then(Weak::upgrade) {
            return Ok(Ledger(account));
        }
        let balance = match Balance::read(&file) {
            Err(error) if has_budget => return Err(error),
            balance => balance.unwrap_or_default(),
        };
        let account = Arc::new(Account {
            file,
            state: Mutex::new(State { balance, reserved: 0 }),
            settled: Notify::new(),
        });
        self.0.insert(inode, Arc::downgrade(&account));
        Ok(Ledger(account))
    }
}

impl Ledger {
    /// The server's count also has what was spent on other hosts.
    pub fn raise_to(&self, spent: u64) {
        let State { balance, reserved } = &mut *lock(&self.0.state);
        if spent > balance.committed - *reserved {
            balance.committed = spent.saturating_add(*reserved);
            let _ = balance.write(&self.0.file);
        }
    }

    /// What has been spent, without what calls that are under way have reserved.
    pub fn spent(&self) -> u64 {
        let state = lock(&self.0.state);
        state.balance.committed - state.reserved
    }

    /// Reserves what a call claims of the funds, and returns what else the claim has decided.
    /// `estimate` is called for each try, outside the lock, and gives the claim.
    ///
    /// A claim that does not fit waits for the calls that are under way, since those calls mostly
    /// cost far less than they have reserved.
    pub async fn reserve<T, Claim>(
        &self,
        limit: Limit,
        estimate: impl Fn() -> Claim,
    ) -> Result<(u64, T), ProxyError>
    where
        Claim: FnOnce(Funds) -> Result<(u64, T), Shortfall>,
    {
        let reserve = async {
            loop {
                let settled = pin!(self.0.settled.notified());
                if let Some((cost, decided)) = self.try_reserve(limit, estimate())? {
                    return self.sync_reservation(cost).map(|()| (cost, decided));
                }
                settled.await;
            }
        };
        let busy = |_| {
            ProxyError::Failed(format!(
                "calls that are under way hold the rest of {}",
                limit.source.name()
            ))
        };
        timeout(RESERVE_TIMEOUT, reserve).await.map_err(busy)?
    }

    fn try_reserve<T>(
        &self,
        Limit { amount: budget, source }: Limit,
        claim: impl FnOnce(Funds) -> Result<(u64, T), Shortfall>,
    ) -> Result<Option<(u64, T)>, ProxyError> {
        let State { balance, reserved } = &mut *lock(&self.0.state);
        let left = budget.saturating_sub(balance.committed - *reserved);
        let (cost, decided) =
            match claim(Funds { budget, left, free: left.saturating_sub(*reserved) }) {
                Ok(granted) => granted,
                Err(_) if *reserved > 0 => return Ok(None),
                Err(Shortfall { cost, cause }) => {
                    if cause.is_none() {
                        balance.exhausted = budget;
                        let _ = balance.write(&self.0.file);
                    }
                    let left = money(dollars(left));
                    let cost = money(dollars(cost));
                    let cause = cause.map(|cause| format!(", since {cause}")).unwrap_or_default();
                    return Err(ProxyError::Refused(format!(
                        "{} has {left} left, and this call could cost {cost}{cause}",
                        source.name()
                    )));
                }
            };
        let raised = Balance { committed: balance.committed + cost, ..*balance };
        raised.write(&self.0.file).map_err(cannot_record)?;
        *balance = raised;
        *reserved += cost;
        Ok(Some((cost, decided)))
    }

    /// Waits for the disk without the lock, which the supervisor's requests also take.
    fn sync_reservation(&self, cost: u64) -> Result<(), ProxyError> {
        let synced = tokio::task::block_in_place(|| self.0.file.sync_data());
        synced.inspect_err(|_| self.settle(cost, 0, false)).map_err(cannot_record)
    }

    /// If this write is lost, the reservation stands.
    pub fn settle(&self, reservation: u64, cost: u64, was_answered: bool) {
        let State { balance, reserved } = &mut *lock(&self.0.state);
        *reserved -= reservation;
        balance.committed = (balance.committed - reservation).saturating_add(cost);
        balance.answered_calls += u64::from(was_answered);
        let _ = balance.write(&self.0.file);
        self.0.settled.notify_waiters();
    }
}

fn cannot_record(error: io::Error) -> ProxyError {
    ProxyError::Failed(format!("the host cannot record its cost: {error}"))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn open(ledgers: &mut Ledgers, path: &Path) -> io::Result<Ledger> {
        ledgers.open(File::options().read(true).write(true).open(path)?, true)
    }

    async fn reserve(ledger: &Ledger, cost: u64, cause: Option<&'static str>) -> bool {
        let claim = move |funds: Funds| match cost <= funds.free {
            true => Ok((cost, ())),
            false => Err(Shortfall { cost, cause }),
        };
        ledger.reserve(Limit { amount: 100, source: LimitSource::Run }, || claim).await.is_ok()
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_budget_is_used_up_only_by_an_ordinary_call_that_nothing_is_in_the_way_of() {
        let file = tempfile::NamedTempFile::new().unwrap();
        Balance::reset(file.path(), 0).unwrap();
        let ledger = open(&mut Ledgers::default(), file.path()).unwrap();
        let exhausted = || Balance::load(file.path()).unwrap().exhausted;

        assert!(reserve(&ledger, 90, None).await);
        let mut waiting = pin!(reserve(&ledger, 50, None));
        assert!(waiting.as_mut().now_or_never().is_none());
        ledger.settle(90, 10, true);
        assert!(waiting.await);
        ledger.settle(50, 50, true);
        assert!(!reserve(&ledger, 500, Some("it searches")).await);
        assert_eq!(exhausted(), 0);
        assert!(!reserve(&ledger, 41, None).await);
        assert_eq!(exhausted(), 100);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn forks_share_one_budget_that_never_shows_less_than_the_servers_count() {
        let file = tempfile::NamedTempFile::new().unwrap();
        Balance::reset(file.path(), 10).unwrap();
        let mut ledgers = Ledgers::default();
        let run = open(&mut ledgers, file.path()).unwrap();
        let fork = open(&mut ledgers, file.path()).unwrap();

        assert!(reserve(&run, 50, None).await);
        fork.raise_to(30);
        run.settle(50, 50, true);
        fork.raise_to(5);
        assert!(!reserve(&fork, 21, None).await);
        assert!(reserve(&fork, 20, None).await);
    }

    #[test]
    fn a_damaged_ledger_is_never_a_fresh_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for content in [&[][..], &[0; 32], &[7; 32], &FORMAT.to_be_bytes()] {
            fs::write(file.path(), content).unwrap();
            assert!(open(&mut Ledgers::default(), file.path()).is_err(), "{content:?}");
        }
    }
}
