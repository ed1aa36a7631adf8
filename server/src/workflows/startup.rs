//! Opening the database, for a server and for the commands that run beside a server.

use anyhow::Result;
use sqlx::PgPool;

use crate::{
    platform::{
        config::Config,
        database,
        migrations::{self, Backup},
    },
    trail::retention,
};

pub async fn open_database(config: &Config, backup: Backup) -> Result<PgPool> {
    migrations::migrate(config, backup).await?;
    let db = database::pool(config).await?;
    retention::make_partitions(&db).await?;
    Ok(db)
}
