//! Long work that one server at a time does. If that server dies, another takes it up.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use sqlx::PgPool;
use tokio::time::{Instant, sleep, timeout_at};
use uuid::Uuid;

use crate::error::{Error, Result};

const LEASE: Duration = Duration::from_secs(15);
/// How long work may go on after a renewal was asked for. The rest is a margin for slow writes.
const TRUSTED_FOR: Duration = Duration::from_secs(11);
const RENEWAL_PAUSE: Duration = Duration::from_secs(3);

/// `None` if someone else is at it. The work is dropped before a lease that was not renewed runs out.
pub async fn alone<T>(
    db: &PgPool,
    name: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<Option<T>> {
    let holder = Uuid::new_v4();
    let take = || async {
        let taken = sqlx::query!(
            "insert into leases values ($1, $2, now() + make_interval(secs => $3))
             on conflict (name) do update set holder = $2, until = excluded.until where leases.holder = $2 or leases.until < now()",
            name,
            holder,
            LEASE.as_secs_f64(),
        );
        taken.execute(db).await.map(|taken| taken.rows_affected() > 0)
    };
    let asked_at = Instant::now();
    if !take().await? {
        return Ok(None);
    }
    let renew = || async { matches!(take().await, Ok(true)) };
    let done = while_renewed(asked_at, renew, work).await.unwrap_or_else(|| {
        Err(Error::unavailable("database_unavailable", "the database did not renew a lease"))
    });
    sqlx::query!(
        "delete from leases where (name, holder) = ($1, $2) or until < now()",
        name,
        holder
    )
    .execute(db)
    .await?;
    done.map(Some)
}

/// `None` once the lease may have run out. A process that was suspended finds its work ready before
/// any timer has fired, so the clock is read before each step of the work.
async fn while_renewed<T, R: Future<Output = bool>>(
    mut asked_at: Instant,
    renew: impl Fn() -> R,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = pin!(work);
    loop {
        let deadline = asked_at + TRUSTED_FOR;
        let guarded = poll_fn(|context| match Instant::now() < deadline {
            true => work.as_mut().poll(context).map(Some),
            false => Poll::Ready(None),
        });
        let renewal = async {
            sleep(RENEWAL_PAUSE).await;
            let asked_at = Instant::now();
            (timeout_at(deadline, renew()).await == Ok(true)).then_some(asked_at)
        };
        asked_at = tokio::select! {
            done = guarded => return done,
            renewed = renewal => renewed?,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_takes_no_step_once_its_lease_may_have_run_out() {
        let outcome = |asked_at| while_renewed(asked_at, || async { true }, async { "written" });
        assert_eq!(outcome(Instant::now()).await, Some("written"));
        assert_eq!(outcome(Instant::now() - LEASE).await, None);
    }
}
