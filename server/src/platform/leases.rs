//! The one lease, under which one server at a time does a piece of long work.
//!
//! ```text
//! free ── take ──> held ── the work ends ──────────────────────> free
//!                  │  ^
//!   no renewal for │  │ renewed
//!    a few seconds v  │
//!                  in doubt ── taken by another server, or ────> lost: the work is dropped
//!          (the work is paused)    not renewed for long
//! ```
//!
//! Each holder has a new [`Fence`], which every write checks. So a server that was suspended finds its
//! writes refused, however sure that server is of its lease.

use std::{
    collections::HashMap,
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::Poll,
    time::Duration,
};

use sqlx::{PgConnection, PgPool, Postgres, Transaction};
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::{clock, database};
use crate::error::{Error, PlatformError, Result};

pub const LENGTH: Duration = Duration::from_secs(8);
pub const RENEWAL_PERIOD: Duration = Duration::from_secs(2);
const TURN_POLL: Duration = Duration::from_millis(250);
/// How long work may go on after a renewal was asked for. The rest of [`LENGTH`] is a margin for slow writes.
const TRUSTED_FOR: Duration = Duration::from_secs(6);
/// How long after a renewal the work is dropped, if no other renewal has come. Postgres restarts in less time.
pub const GIVEN_UP_AFTER: Duration = Duration::from_secs(20);

/// The leases that this server holds, by name.
#[derive(Clone)]
pub struct Leases {
    db: PgPool,
    /// Renewals have a connection of their own, so that they never wait behind the work that they are for.
    renewals: PgPool,
    held: Arc<Mutex<HashMap<String, Held>>>,
}

struct Held {
    fence: Fence,
    renewed_at: watch::Sender<Instant>,
}

/// A lease that this server holds. The lease is renewed until this value is dropped.
pub struct Lease {
    name: String,
    pub fence: Fence,
    renewed_at: watch::Receiver<Instant>,
    leases: Leases,
}

/// The fencing number of one holder of one lease.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fence(i64);

impl Leases {
    pub fn new(db: &PgPool) -> Self {
        let options = db.options().clone().max_connections(1);
        let renewals = options.connect_lazy_with((*db.connect_options()).clone());
        Self { db: db.clone(), renewals, held: Arc::default() }
    }

    /// Takes a lease. Returns `None` if this or another server holds the lease.
    pub async fn take(&self, name: &str) -> Result<Option<Lease>> {
        if self.held().contains_key(name) {
            return Ok(None);
        }
        let mut db = self.db.acquire().await?;
        let asked_at = Instant::now();
        let taken = sqlx::query_scalar!(
            "insert into leases (name, until) select $1, now() + make_interval(secs => $2)
             where not exists (select from leases where name = $1 and until >= now())
             on conflict (name) do update set fence = excluded.fence, until = excluded.until
             where leases.until < now() returning fence",
            name,
            LENGTH.as_secs_f64(),
        );
        let Some(fence) = taken.fetch_optional(&mut *db).await?.map(Fence) else { return Ok(None) };
        let (sender, renewed_at) = watch::channel(asked_at);
        self.held().insert(name.to_owned(), Held { fence, renewed_at: sender });
        Ok(Some(Lease { name: name.to_owned(), fence, renewed_at, leases: self.clone() }))
    }

    /// Like [`Self::take`], and waits up to `limit` for the lease to be free.
    pub async fn take_within(&self, name: &str, limit: Duration) -> Result<Option<Lease>> {
        let take = async {
            loop {
                match self.take(name).await.transpose() {
                    Some(lease) => return lease,
                    None => tokio::time::sleep(TURN_POLL).await,
                }
            }
        };
        clock::timeout(limit, take).await.transpose()
    }

    /// Renews all of this server's leases, and lets go of the leases that another server has taken.
    pub async fn renew(&self) -> Result<()> {
        let fences = Vec::from_iter(self.held().values().map(|held| held.fence.0));
        if fences.is_empty() {
            return Ok(());
        }
        let asked_at = Instant::now();
        let renewed = sqlx::query_scalar!(
            "update leases set until = now() + make_interval(secs => $2) where fence = any($1) returning fence",
            &fences,
            LENGTH.as_secs_f64(),
        );
        let renewed = renewed.fetch_all(&self.renewals).await?;
        self.held().retain(|_, held| {
            let is_renewed = renewed.contains(&held.fence.0);
            if is_renewed {
                held.renewed_at.send_replace(asked_at);
            }
            is_renewed || !fences.contains(&held.fence.0)
        });
        Ok(())
    }

    /// Removes the rows that dead servers have left.
    pub async fn prune(&self) -> Result<()> {
        sqlx::query!("delete from leases where until < now() - interval '1 day'")
            .execute(&self.db)
            .await?;
        Ok(())
    }

    fn held(&self) -> MutexGuard<'_, HashMap<String, Held>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lease {
    /// Does `work`, and then frees the lease. The work is dropped if the lease is lost.
    pub async fn hold<T>(mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let done =
            while_renewed(&mut self.renewed_at, work).await.ok_or_else(|| self.fence.lost())?;
        let release = sqlx::query!("delete from leases where fence = $1", self.fence.0);
        if let Err(error) = release.execute(&self.leases.db).await {
            tracing::warn!(lease = self.name, "the lease is left to run out: {error}");
        }
        done
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.held().retain(|_, held| held.fence != self.fence);
    }
}

impl Fence {
    /// Fails if the lease has been lost. Otherwise no other server can take the lease until `tx` ends.
    pub async fn check(self, tx: &mut PgConnection) -> Result<()> {
        let held = sqlx::query!("select fence from leases where fence = $1 for key share", self.0);
        held.fetch_optional(tx).await?.map(drop).ok_or_else(|| self.lost())
    }

    /// Begins a transaction that has passed [`Self::check`].
    pub async fn begin(self, db: &PgPool) -> Result<Transaction<'static, Postgres>> {
        let mut tx = database::begin_with_idle_limit(db).await?;
        self.check(&mut tx).await?;
        Ok(tx)
    }

    fn lost(self) -> Error {
        tracing::info!(fence = self.0, "a lease has gone to another server, or was not renewed");
        PlatformError::LeaseLost.into()
    }
}

/// Runs `work`, and returns `None` once the lease is lost. A process that was suspended finds its work
/// ready before any timer has fired, so the clock is read before each step of the work.
async fn while_renewed<T>(
    renewals: &mut watch::Receiver<Instant>,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = pin!(work);
    loop {
        let renewed_at = *renewals.borrow_and_update();
        let guarded = poll_fn(|context| match renewed_at.elapsed() < TRUSTED_FOR {
            true => work.as_mut().poll(context),
            false => Poll::Pending,
        });
        tokio::select! {
            done = guarded => return Some(done),
            renewed = timeout_at(renewed_at + GIVEN_UP_AFTER, renewals.changed()) => renewed.ok()?.ok()?,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn work_takes_no_step_while_its_lease_may_have_run_out() {
        let (renewal, mut renewals) = watch::channel(Instant::now() - LENGTH);
        let mut held = pin!(while_renewed(&mut renewals, async { "written" }));
        assert_eq!(held.as_mut().now_or_never(), None);
        renewal.send_replace(Instant::now());
        assert_eq!(held.await, Some("written"));
    }

    #[tokio::test]
    async fn work_is_dropped_once_its_lease_is_taken_or_long_overdue() {
        let (renewal, mut renewals) = watch::channel(Instant::now() - GIVEN_UP_AFTER);
        assert_eq!(while_renewed(&mut renewals, async { "written" }).await, None);
        renewal.send_replace(Instant::now() - LENGTH);
        drop(renewal);
        assert_eq!(while_renewed(&mut renewals, async { "written" }).await, None);
    }
}
