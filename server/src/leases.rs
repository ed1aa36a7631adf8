//! Long work that one server at a time does. If that server dies, another takes it up.

use std::time::Duration;

use sqlx::PgPool;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use crate::error::{Error, Result};

const LEASE: Duration = Duration::from_secs(15);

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
    if !take().await? {
        return Ok(None);
    }
    let keep = async {
        sleep(LEASE / 5).await;
        while let Ok(Ok(true)) = timeout(LEASE / 2, take()).await {
            sleep(LEASE / 5).await;
        }
    };
    let done = tokio::select! {
        done = work => done,
        () = keep => Err(Error::unavailable("database_unavailable", "the database did not renew a lease")),
    };
    sqlx::query!(
        "delete from leases where (name, holder) = ($1, $2) or until < now()",
        name,
        holder
    )
    .execute(db)
    .await?;
    done.map(Some)
}
