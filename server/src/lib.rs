//! The API, the dashboard, placement, runs and the SSH gateway.
//!
//! All state is in Postgres. A server holds only connections, so it can be killed at any moment, and
//! sessions keep running with no server.

mod catalog;
mod entrances;
mod error;
mod identity;
mod platform;
mod sessions;
#[cfg(test)]
mod tests;
mod trail;
mod workflows;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use futures_util::future::LocalBoxFuture;
use paddock_trust::tls::Fingerprint;
use tokio::net::TcpListener;

pub use self::{
    entrances::router::openapi,
    platform::{backup::Contents as BackupContents, config, keys::replace_lost_key},
};
use self::{
    entrances::{gateway, listener},
    identity::bootstrap,
    platform::{
        app::App,
        backup,
        changes::Changes,
        config::Config,
        database,
        job_health::JobBoard,
        keys::Keys,
        leases::Leases,
        links::Links,
        metrics::Metrics,
        migrations::{self, Backup},
        objects::Objects,
        peers::{self, RateLimit},
        refusal_limit::RefusalLimit,
        vault::Vault,
    },
    sessions::policy::enforcement,
    workflows::{jobs, key_rotation, restoration, startup::open_database},
};

/// Runs the server. An async function is compiled in the crate that polls it, at that crate's level of
/// optimisation. The box keeps the server's code in this crate.
pub fn serve(config: Config) -> LocalBoxFuture<'static, Result<()>> {
    Box::pin(async {
        let api = bind(config.listen, "listen")?;
        let ssh = bind(config.ssh_listen, "ssh_listen")?;
        run(config, api, ssh).await
    })
}

async fn run(config: Config, api: TcpListener, ssh: TcpListener) -> Result<()> {
    let keys = Keys::open(&config).await?;
    let db = open_database(&config, Backup::Take).await?;
    enforcement::update_outdated(&db).await?;
    let changes = Changes::listen(&db).await?;
    tracing::info!(api = %config.listen, ssh = %config.ssh_listen, tls = %keys.fingerprint, "serving");
    let objects = Objects::open(&config).context("cannot open the object store")?;
    let vault = Vault::open(&config.state_dir)?;
    key_rotation::reseal(&db, &vault, key_rotation::Reseal::Clear).await?;
    let app = Arc::new(App {
        id: uuid::Uuid::new_v4(),
        leases: Leases::new(&db),
        jobs: JobBoard::default(),
        vault,
        objects,
        config,
        db,
        keys,
        changes,
        links: Links::default(),
        metrics: Metrics::new()?,
        sign_ins: RateLimit::default(),
        refusals: RefusalLimit::default(),
    });
    // The key is announced before the first request, since announcing also marks the database as used with
    // these keys.
    key_rotation::announce_key(&app).await?;
    let _runner = jobs::start(app.clone());
    tokio::select! { never = listener::serve(app.clone(), api) => match never {}, never = gateway::serve(app, ssh) => match never {}, }
}

/// Makes a new API key for the user `admin`, and on an empty database that user and its team.
/// Whoever can reach the database is already in charge.
pub fn admin_token(config: &Config) -> LocalBoxFuture<'_, Result<String>> {
    Box::pin(async { Ok(bootstrap::admin_key(&open_database(config, Backup::Take).await?).await?) })
}

/// The fingerprint for clients to pin. On a new database, any keys that are missing are made.
pub fn tls_fingerprint(config: &Config) -> LocalBoxFuture<'_, Result<Fingerprint>> {
    Box::pin(async { Ok(Keys::open(config).await?.fingerprint) })
}

/// Takes the backup that a migration needs, if a migration is due, and returns the backup's file. A server
/// may be running.
pub fn back_up_if_outdated(config: &Config) -> LocalBoxFuture<'_, Result<Option<PathBuf>>> {
    Box::pin(async {
        migrations::back_up_if_outdated(config, &mut database::connect(config).await?).await
    })
}

/// Migrates the database, for a caller that has a backup already.
pub fn migrate_without_backup(config: &Config) -> LocalBoxFuture<'_, Result<()>> {
    Box::pin(migrations::migrate(config, Backup::Skip))
}

/// Writes the database, the keys and usually the objects to one tar. The server may be running.
pub fn create_backup<'a>(
    config: &'a Config,
    file: &'a Path,
    contents: BackupContents,
) -> LocalBoxFuture<'a, Result<()>> {
    Box::pin(backup::create(config, file, contents))
}

/// Restores a backup. Returns a new API key for the user `admin`, since every restored key is suspended.
pub fn restore_backup<'a>(
    config: &'a Config,
    file: &'a Path,
) -> LocalBoxFuture<'a, Result<String>> {
    Box::pin(restoration::restore(config, file))
}

fn bind(address: SocketAddr, key: &str) -> Result<TcpListener> {
    peers::listen(address).with_context(|| {
        format!("cannot listen on {address}. Stop what is using it, or change `{key}`")
    })
}
