//! How large each share is. Everything here is pure, and every amount is in millionths of a dollar.

use uuid::Uuid;

/// How far ahead of its spend an account without a budget is kept.
const SLICE: i64 = 20_000_000;

#[derive(Clone, Debug)]
pub struct Account {
    pub id: Uuid,
    pub spent: i64,
    pub budget: Option<i64>,
    pub activity: Activity,
    pub share: Option<Share>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    /// A session of the account is awake, and can reach a model.
    Spending,
    /// No session needs a share, but calls may be under way or uncounted.
    Stopping,
    /// Every session rests, as its host has confirmed, and every call has been counted.
    Settled,
}

/// Both amounts are totals for the account's whole life.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    /// What hosts are told. A share that is closed has 0.
    pub limit: i64,
    /// The highest limit that a host may still be using.
    pub reserved: i64,
}

impl Account {
    fn unspent_part(&self, share: Option<Share>) -> i64 {
        share.map_or(0, |share| (share.reserved - self.spent).max(0))
    }

    /// An account gets at most half of what is `available`, so that later accounts get something too.
    fn next_share(&self, available: i64) -> Option<Share> {
        let old = self.share.unwrap_or_default();
        match self.activity {
            Activity::Settled if old.limit == 0 => None,
            Activity::Settled | Activity::Stopping => self.share.map(|it| Share { limit: 0, ..it }),
            Activity::Spending => {
                let wanted = self.budget.map_or(SLICE, |budget| budget - self.spent);
                let room = wanted.min(available / 2).max(0);
                let is_running_low = (old.limit - self.spent) < room - room / 10;
                // The cap has been lowered below what was given out.
                let is_too_large = old.limit - self.spent > available.max(0);
                let limit = match is_running_low || is_too_large || old.limit == 0 {
                    true => (self.spent + room).max(1),
                    false => old.limit,
                };
                Some(Share { limit, reserved: old.reserved.max(limit) })
            }
        }
    }
}

/// Each account's new share. `unspent` is what the month's spend has left of the cap.
pub fn apportion(unspent: i64, accounts: &[Account]) -> Vec<Option<Share>> {
    let reserved: i64 = accounts.iter().map(|account| account.unspent_part(account.share)).sum();
    let mut free = unspent - reserved;
    let shares = accounts.iter().map(|account| {
        let available = free + account.unspent_part(account.share);
        let share = account.next_share(available);
        free = available - account.unspent_part(share);
        share
    });
    shares.collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const CAP: i64 = 100_000_000;

    fn account(budget: Option<i64>) -> Account {
        Account { id: Uuid::nil(), spent: 0, budget, activity: Activity::Spending, share: None }
    }

    fn rebalance(cap: i64, accounts: &mut [Account]) -> Vec<Option<i64>> {
        let unspent = cap - accounts.iter().map(|it| it.spent).sum::<i64>();
        let shares = apportion(unspent, accounts);
        accounts.iter_mut().zip(&shares).for_each(|(account, share)| account.share = *share);
        shares.iter().map(|share| share.map(|share| share.limit)).collect()
    }

    #[test]
    fn a_share_is_the_budget_or_a_slice_and_is_free_again_only_once_it_has_settled() {
        let mut accounts = [account(Some(5_000_000)), account(None), account(Some(CAP))];
        assert_eq!(rebalance(CAP, &mut accounts), [5_000_000, SLICE, 37_500_000].map(Some));
        accounts[1].activity = Activity::Settled;
        assert_eq!(rebalance(CAP, &mut accounts), [5_000_000, 0, 37_500_000].map(Some));
        assert_eq!(rebalance(CAP, &mut accounts), [Some(5_000_000), None, Some(47_500_000)]);
        assert_eq!(rebalance(1_000_000, &mut accounts), [Some(1), None, Some(1)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        /// A host spends up to the highest limit that it was ever told, until it has settled.
        #[test]
        fn hosts_that_spend_all_they_may_stay_within_the_cap(steps in vec((0..6usize, 0..5u8), 0..200)) {
            let mut accounts = [None, None, None, Some(1_000_000), Some(CAP), Some(2 * CAP)].map(account);
            for (index, action) in steps {
                let account = &mut accounts[index];
                let reserved = account.share.map_or(0, |share| share.reserved);
                match action {
                    0 => account.activity = Activity::Spending,
                    1 => account.activity = Activity::Stopping,
                    2 => account.activity = Activity::Settled,
                    _ if account.activity == Activity::Settled => {}
                    // No call costs as little as the 1 that stands for an empty share.
                    _ if reserved > 1 => account.spent = account.spent.max(reserved),
                    _ => {}
                }
                rebalance(CAP, &mut accounts);
                prop_assert!(accounts.iter().map(|it| it.spent).sum::<i64>() <= CAP);
            }
        }
    }
}
