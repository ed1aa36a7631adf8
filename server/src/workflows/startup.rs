//! Opening the database, for a server and for the commands that run beside one.

use std::time::Duration;

use anyhow::{Context, Result};
use sqlx::{Connection, Executor, PgPool, postgres::PgPoolOptions};

use crate::{
    platform::{
        config::Config,
        database_url,
        migrations::{self, Backup},
    },
    trail::retention,
};

/// Compiling a query takes longer than running any of ours. The default cost of a page is that of a
/// spinning disk, and has Postgres read all sessions to find a hundred.
const PLANNER: &str = "set jit = off; set random_page_cost = 1.1";

pub async fn open_database(config: &Config, backup: Backup) -> Result<PgPool> {
    migrations::migrate(config, backup).await?;
    let db = PgPoolOptions::new()
        .max_connections(16)
        .acquire_timeout(Duration::from_secs(15))
        // One that has only just been used is alive, and asking would double most queries' time.
        .test_before_acquire(false)
        .before_acquire(|db, state| {
            Box::pin(async move {
                if state.idle_for > Duration::from_millis(100) {
                    db.ping().await?;
                }
                Ok(true)
            })
        })
        .after_connect(|db, _| Box::pin(async { db.execute(PLANNER).await.map(drop) }))
        .connect(&config.database_url()?)
        .await
        .context(database_url::ADVICE)?;
    retention::make_partitions(&db).await?;
    Ok(db)
}
