//! Brings the database up to date, after a backup, since a migration cannot be undone.

use std::{fs, os::unix::fs::DirBuilderExt, path::PathBuf};

use anyhow::{Context, Result};
use sqlx::{Connection, PgConnection, migrate::Migrator};

use super::{
    backup::{self, Contents},
    config::Config,
    database::{connect, is_used},
    keys,
};

static MIGRATIONS: Migrator = sqlx::migrate!("../migrations");

/// The advisory lock's key: "upgrade" in ASCII.
const LOCK_KEY: i64 = 0x0075_7067_7261_6465;

#[derive(Clone, Copy, PartialEq)]
pub enum Backup {
    Take,
    Skip,
}

pub async fn migrate(config: &Config, backup: Backup) -> Result<()> {
    let mut db = connect(config).await?;
    // Of servers that start together, one server takes the backup, and no other migrates meanwhile.
    sqlx::query!("select pg_advisory_lock($1)", LOCK_KEY).execute(&mut db).await?;
    if backup == Backup::Take
        && let Some(file) = back_up_if_outdated(config, &mut db).await?
    {
        tracing::info!("the database is backed up in {}, and is now migrated", file.display());
    }
    MIGRATIONS.run(&mut db).await.context("cannot bring the database up to date")?;
    Ok(db.close().await?)
}

/// Returns the backup's file, if a backup was needed.
pub async fn back_up_if_outdated(
    config: &Config,
    db: &mut PgConnection,
) -> Result<Option<PathBuf>> {
    if !is_used(db).await? {
        return Ok(None);
    }
    // The table is sqlx's own, and the database that checks queries at build time may lack it.
    let applied: Vec<i64> =
        sqlx::query_scalar("select version from _sqlx_migrations").fetch_all(db).await?;
    let Some(next) = MIGRATIONS.iter().find(|it| !applied.contains(&it.version)) else {
        return Ok(None);
    };
    keys::require_all(config)?;
    // With this name, an upgrade that fails halfway and is tried again leaves the first backup alone.
    let folder = config.state_dir.join("backups");
    let file = folder.join(format!("before-migration-{:04}.tar", next.version));
    // A migration changes no object, and the older release must be able to read the backup.
    let back_up = async || {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        backup::create(config, &file, Contents::WithoutObjects).await
    };
    back_up().await.with_context(|| {
        format!(
            "the database was not migrated, since its backup failed. Mend the cause and try again, \
             or back it up yourself and run `{} --migrate-without-backup`. Cannot write {}",
            config.serve_command(),
            file.display()
        )
    })?;
    Ok(Some(file))
}
