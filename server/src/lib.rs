//! The API, the dashboard, placement, runs and the SSH gateway.
//!
//! All state is in Postgres. A server holds only connections, so it can be killed at any moment,
//! and sessions keep running without it.

mod api;
mod auth;
mod authority;
pub mod backup;
mod changes;
mod clock;
pub mod config;
mod dashboard;
mod database_url;
mod departures;
mod endpoint;
mod error;
mod events;
mod fleet;
mod gateway;
mod hosts;
mod job_failures;
mod keys;
mod leases;
mod listener;
mod metrics;
mod objects;
mod outbound;
mod policies;
mod precondition;
mod previews;
mod quotas;
mod runs;
mod secrets;
mod sessions;
mod shell;
mod snapshots;
mod templates;
mod upgrade;
mod volumes;
mod webhooks;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::LocalBoxFuture;
use paddock_trust::tls::Fingerprint;
use sqlx::{Connection, Executor, PgPool, postgres::PgPoolOptions};
use tokio::net::TcpListener;

pub use self::{api::openapi, keys::replace_lost_key};
use self::{
    auth::{browser::Attempts, credentials},
    changes::Changes,
    config::Config,
    events::retention,
    hosts::Links,
    keys::Keys,
    metrics::Metrics,
    objects::Objects,
    policies::access,
    secrets::{Vault, env},
    sessions::timers,
    upgrade::Backup,
};

/// Compiling a query takes longer than running any of ours. The default cost of a page is that of a
/// spinning disk, and has Postgres read all sessions to find a hundred.
const PLANNER: &str = "set jit = off; set random_page_cost = 1.1";

/// What every request shares.
pub(crate) struct App {
    /// Of this process.
    id: uuid::Uuid,
    config: Config,
    db: PgPool,
    keys: Keys,
    changes: Changes,
    links: Links,
    objects: Objects,
    vault: Vault,
    metrics: Metrics,
    sign_ins: Attempts,
}

/// An async function is compiled in the crate that polls it, at that crate's level of optimisation.
/// The box keeps the server's code in this crate.
pub fn serve(config: Config) -> LocalBoxFuture<'static, Result<()>> {
    Box::pin(async {
        let api = bind(config.listen, "listen").await?;
        let ssh = bind(config.ssh_listen, "ssh_listen").await?;
        run(config, api, ssh).await
    })
}

async fn run(config: Config, api: TcpListener, ssh: TcpListener) -> Result<()> {
    let keys = Keys::open(&config).await?;
    let db = open_database(&config, Backup::Take).await?;
    access::update_outdated(&db).await?;
    let changes = Changes::listen(&db).await?;
    tracing::info!(api = %config.listen, ssh = %config.ssh_listen, tls = %keys.fingerprint, "serving");
    let objects = Objects::open(&config).context("cannot open the object store")?;
    let vault = Vault::open(&config.state_dir)?;
    env::reseal(&db, &vault, env::Reseal::Clear).await?;
    let app = Arc::new(App {
        id: uuid::Uuid::new_v4(),
        vault,
        objects,
        config,
        db,
        keys,
        changes,
        links: Links::default(),
        metrics: Metrics::new()?,
        sign_ins: Attempts::default(),
    });
    // Before the first request, since this also marks the database as used with these keys.
    secrets::announce_key(&app).await?;
    tokio::select! {
        never = listener::serve(app.clone(), api) => match never {},
        never = timers::run(app.clone()) => match never {},
        never = runs::tend(app.clone()) => match never {},
        never = fleet::tend(app.clone()) => match never {},
        never = webhooks::deliver(app.clone()) => match never {},
        never = gateway::serve(app, ssh) => match never {},
    }
}

/// Makes a new API key for the user `admin`, and on an empty database that user and its team.
/// Whoever can reach the database is already in charge.
pub fn admin_token(config: &Config) -> LocalBoxFuture<'_, Result<String>> {
    Box::pin(async {
        Ok(credentials::for_first_admin(&open_database(config, Backup::Take).await?).await?)
    })
}

/// The fingerprint for clients to pin. On a new database, any keys that are missing are made.
pub fn tls_fingerprint(config: &Config) -> LocalBoxFuture<'_, Result<Fingerprint>> {
    Box::pin(async { Ok(Keys::open(config).await?.fingerprint) })
}

/// Takes the backup that a migration needs, if one is due, and returns its file. A server may be running.
pub fn back_up_if_outdated(config: &Config) -> LocalBoxFuture<'_, Result<Option<PathBuf>>> {
    Box::pin(async {
        upgrade::back_up_if_outdated(config, &mut upgrade::connect(config).await?).await
    })
}

/// For a caller that has a backup already.
pub fn migrate_without_backup(config: &Config) -> LocalBoxFuture<'_, Result<()>> {
    Box::pin(upgrade::migrate(config, Backup::Skip))
}

async fn bind(address: SocketAddr, key: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| {
        format!("cannot listen on {address}. Stop what is using it, or change `{key}`")
    })
}

async fn open_database(config: &Config, backup: Backup) -> Result<PgPool> {
    upgrade::migrate(config, backup).await?;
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
