//! Restoring a backup, and distrusting what may have changed since the backup was made.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::event::Action;
use sqlx::{Connection, PgPool};
use tempfile::NamedTempFile;

use super::startup;
use crate::{
    catalog::hosts::enrolment,
    identity::{bootstrap, restored},
    platform::{
        backup::{postgres, read, restore_objects},
        config::Config,
        migrations::Backup,
        objects::Objects,
    },
    sessions, trail,
};

/// Restores a backup, and overwrites nothing: the database must be empty, and any keys that are there must be
/// the same. Returns a new API key for the user `admin`, since every restored API key is suspended.
pub async fn restore(config: &Config, file: &Path) -> Result<String> {
    let mut db = sqlx::PgConnection::connect(&config.database_url()?)
        .await
        .context("cannot connect to Postgres")?;
    let tables = sqlx::query_scalar!("select count(*) from pg_tables where schemaname = 'public'")
        .fetch_one(&mut db)
        .await?;
    ensure!(
        tables == Some(0),
        "the database is not empty. Stop the servers, and give this an empty one"
    );
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&config.state_dir)?;
    let mut dump = NamedTempFile::new_in(&config.state_dir)?;
    let keys = read(file, dump.as_file_mut())
        .context("it is damaged, or is not a backup that this release can read")?;
    for (name, content) in &keys {
        // Keys for secrets are only ever added.
        let fits =
            fs::read(config.state_dir.join(name)).map_or(true, |there| there.starts_with(content));
        ensure!(fits, "{} has another {name}. Move that away first", config.state_dir.display());
    }
    for (name, content) in keys.iter().filter(|(name, _)| !config.state_dir.join(name).exists()) {
        let mut key = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(config.state_dir.join(name))?;
        key.write_all(content).and(key.sync_all())?;
    }
    // The database comes last, since a restore can be repeated only while the database is empty.
    restore_objects(file, &Objects::beside_server(config)?).await?;
    postgres::run("pg_restore", config, &["--single-transaction"], dump.path()).await?;
    // Hosts have seen later generations than the dump has, and must follow the dump's intents all the same.
    let db = startup::open_database(config, Backup::Skip).await?;
    sqlx::query!(
        "update installation set epoch = greatest(epoch + 1, extract(epoch from now())::bigint)"
    )
    .execute(&db)
    .await?;
    suspend_if_restored(&db).await?;
    Ok(bootstrap::admin_key(&db).await?)
}

/// If the database has been restored since this function last ran, stops trusting what may have changed after
/// the backup. A host's link also calls this function, for a restore by Postgres's own means.
pub(crate) async fn suspend_if_restored(db: &PgPool) -> Result<()> {
    let mut tx = db.begin().await?;
    let raised =
        sqlx::query!("update installation set settled_epoch = epoch where settled_epoch <> epoch");
    if raised.execute(&mut *tx).await?.rows_affected() > 0 {
        restored::suspend(&mut tx).await?;
        enrolment::remove_all_tokens(&mut tx).await?;
        sessions::restored::mark_unconfirmed(&mut tx).await?;
        trail::administration(&mut tx, None, Action::new("console", "backup.restore", None))
            .await?;
        trail::administration_gap(&mut tx, sessions::restored::GAP).await?;
    }
    Ok(tx.commit().await?)
}
