//! The database and the keys, as one tar. The object store is not in it.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::event::Action;
use sqlx::{Connection, PgPool};
use tempfile::NamedTempFile;
use url::Url;

use crate::{
    auth::{credentials, restored},
    config::Config,
    events, keys, sessions,
    upgrade::Backup,
};

/// The first entry's name, which carries the format's version.
const DUMP: &str = "paddock-backup-1.dump";
const KEYS: [&str; 8] = [
    "audit.key",
    "ca.pem",
    "jwt.key",
    "preview.pem",
    "public.pem",
    "secrets.keys",
    "ssh_host_ed25519_key",
    "tls.pem",
];
const MAX_KEY_BYTES: u64 = 1 << 20;

/// Runs one of Postgres's programs, with the password kept off its command line.
fn postgres(program: &str, config: &Config, arguments: &[&str], file: &Path) -> Result<()> {
    let (mut url, mut command) = (Url::parse(&config.database_url()?)?, Command::new(program));
    if let Some(password) = url.password() {
        command.env("PGPASSWORD", &*percent_encoding::percent_decode_str(password).decode_utf8()?);
        let _ = url.set_password(None);
    }
    let ran = command
        .args(["--no-owner", "--no-privileges", "--dbname", url.as_str()])
        .args(arguments)
        .arg(file)
        .output();
    let ran =
        ran.with_context(|| format!("cannot run {program}. On Debian it is in postgresql-client"))?;
    ensure!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr).trim());
    Ok(())
}

/// The server may be running. The keys come second, so that they open all that the dump holds.
pub fn create(config: &Config, file: &Path) -> Result<()> {
    let folder = std::path::absolute(file)?.with_file_name("");
    let dump = NamedTempFile::new_in(&folder)?;
    postgres("pg_dump", config, &["--format=custom", "--file"], dump.path())?;
    ensure!(
        KEYS.iter().any(|name| config.state_dir.join(name).exists()),
        "{} has no server's keys. Give --config",
        config.state_dir.display()
    );
    keys::require_all(config)?;
    let mut tar = tar::Builder::new(NamedTempFile::new_in(&folder)?);
    tar.append_path_with_name(dump.path(), DUMP)?;
    for name in KEYS.into_iter().filter(|name| config.state_dir.join(name).exists()) {
        tar.append_path_with_name(config.state_dir.join(name), name)?;
    }
    let draft = tar.into_inner()?;
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    Ok(File::open(folder)?.sync_all()?)
}

/// It overwrites nothing: the database must be empty, and any keys that are there must be the same.
/// Returns a new API key for the user `admin`, since every restored one is suspended.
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
    postgres("pg_restore", config, &["--single-transaction"], dump.path())?;
    // Hosts have seen later generations than the dump has, and must follow these all the same.
    let db = crate::open_database(config, Backup::Skip).await?;
    sqlx::query!(
        "update installation set epoch = greatest(epoch + 1, extract(epoch from now())::bigint)"
    )
    .execute(&db)
    .await?;
    settle(&db).await?;
    Ok(credentials::for_first_admin(&db).await?)
}

/// If the database has been restored since this last ran, stops trusting what may have changed after
/// the backup. A host's link also calls this, for a restore by Postgres's own means.
pub(crate) async fn settle(db: &PgPool) -> Result<()> {
    let mut tx = db.begin().await?;
    let raised =
        sqlx::query!("update installation set settled_epoch = epoch where settled_epoch <> epoch");
    if raised.execute(&mut *tx).await?.rows_affected() > 0 {
        restored::suspend(&mut tx).await?;
        sessions::restored::doubt_all(&mut tx).await?;
        events::administration(&mut tx, None, Action::new("console", "backup.restore", None))
            .await?;
        events::administration_gap(&mut tx, sessions::restored::GAP).await?;
    }
    Ok(tx.commit().await?)
}

fn read(file: &Path, dump: &mut File) -> Result<Vec<(String, Vec<u8>)>> {
    let (mut archive, mut keys) = (tar::Archive::new(File::open(file)?), Vec::new());
    let mut entries = archive.entries()?;
    let mut first = entries.next().context("it is empty")??;
    ensure!(*first.path_bytes() == *DUMP.as_bytes(), "it does not start with {DUMP}");
    std::io::copy(&mut first, dump)?;
    for entry in entries.take(KEYS.len()) {
        let (mut entry, mut content) = (entry?, Vec::new());
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        entry.by_ref().take(MAX_KEY_BYTES).read_to_end(&mut content)?;
        ensure!(
            KEYS.contains(&name.as_str()) && content.len() as u64 == entry.size(),
            "it holds something other than a whole key"
        );
        keys.push((name, content));
    }
    ensure!(
        keys.last().is_some_and(|(name, _)| Some(&name.as_str()) == KEYS.last()),
        "it is cut short"
    );
    Ok(keys)
}
