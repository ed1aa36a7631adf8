//! Which server drives which run. A lease lasts as long as its server renews it, and has a fencing
//! number that rises when another server takes it. A server that was suspended therefore finds each of
//! its writes refused, however sure it is of its lease.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use paddock_protocol::RunId;
use sqlx::PgPool;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{driver, queue};
use crate::{
    error::Result,
    platform::{app::App, changes::Change, job_failures},
};

const TICK: Duration = Duration::from_secs(2);
const LEASE_SECONDS: f64 = 8.0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lease {
    pub run: RunId,
    pub fence: i64,
}

/// Drives the runs that this server has the lease of, and admits more from the queue.
pub async fn tend(app: Arc<App>) -> Infallible {
    tokio::select! {
        never = drive_leased(&app) => never,
        never = admit_queued(&app) => never,
    }
}

async fn drive_leased(app: &Arc<App>) -> Infallible {
    let server = Uuid::new_v4();
    let mut changes = app.changes.subscribe(|change| matches!(change, Change::Run(_)));
    let mut drivers: HashMap<Lease, AbortOnDropHandle<()>> = HashMap::new();
    loop {
        if let Ok(leases) = renew(&app.db, server).await {
            drivers.retain(|lease, task| leases.contains(lease) && !task.is_finished());
            for lease in leases {
                drivers.entry(lease).or_insert_with(|| {
                    AbortOnDropHandle::new(tokio::spawn(driver::drive(app.clone(), lease)))
                });
            }
        }
        let _ = timeout(TICK, changes.next()).await;
    }
}

async fn admit_queued(app: &App) -> Infallible {
    let mut changes = app.changes.subscribe(|change| matches!(change, Change::Run(_)));
    loop {
        let admitted = queue::admit(app).await;
        job_failures::record(&app.db, queue::JOB, job_failures::WHOLE_JOB, &admitted).await;
        let _ = timeout(TICK, changes.next()).await;
    }
}

/// Renews this server's leases, takes those that have run out, and returns all that it has. A row that
/// is locked holds up no other, and is renewed the next time.
async fn renew(db: &PgPool, server: Uuid) -> Result<Vec<Lease>> {
    sqlx::query!(
        "update runs set driver = $1, lease_until = now() + make_interval(secs => $2), fence = fence + (driver is distinct from $1)::int
         where id in (select id from runs where state not in ('queued', 'ended') and (driver = $1 or lease_until < now())
                      for no key update skip locked)",
        server,
        LEASE_SECONDS,
    )
    .execute(db)
    .await?;
    let held = sqlx::query!(
        "select id, fence from runs where driver = $1 and state not in ('queued', 'ended')",
        server
    );
    let held = held.fetch_all(db).await?;
    Ok(held.into_iter().map(|row| Lease { run: row.id.into(), fence: row.fence }).collect())
}
