//! The installation's server.

use std::{fs, net::SocketAddr, path::Path, process::Command, time::Duration};

use anyhow::Result;
use paddock_client::{
    api::Client,
    error::problem_code,
    output::{self, Progress},
    saved::{self, Login},
};
use paddock_protocol::api::{ProblemCode, User};
use paddock_server::config::Config;
use rustix::process::Signal;

use crate::{
    installation::{Installation, SERVER_CONFIG},
    postgres,
    settings::Settings,
};

const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Starts the server unless it is running and current. Returns a client that is logged in as the admin.
pub async fn start(installation: &Installation, settings: &Settings) -> Result<Client> {
    let file = installation.path(SERVER_CONFIG);
    let config = configure(installation, settings, &file).await?;
    let text = toml::to_string(&config)?;
    // The file is written first, since a refusal to start suggests commands that read the file.
    saved::write_private(&file, &text)?;
    let fingerprint = paddock_server::tls_fingerprint(&config).await?;
    let scheme = if settings.api().ip().is_loopback() { "http" } else { "https" };
    let url: url::Url = format!("{scheme}://{}", settings.api()).parse()?;
    let connect =
        |token| Client::new(Login { url: url.clone(), token, fingerprint: Some(fingerprint) });
    let token_file = installation.path("server/admin.token");
    let client = connect(fs::read_to_string(&token_file).unwrap_or_default().trim().to_owned())?;

    let mut daemon = installation.daemon("server");
    if daemon.process().is_none() || !daemon.is_current(&text)? {
        let progress = Progress::start("Starting the server");
        // The backup comes before the stop, so that a failed backup leaves the older server running.
        let backup = paddock_server::back_up_if_outdated(&config).await?;
        stop(installation).await?;
        if let Some(backup) = backup {
            output::note(&format!("The database before this upgrade is in {}", backup.display()));
            paddock_server::migrate_without_backup(&config).await?;
        }
        daemon
            .start(Command::new(std::env::current_exe()?).args(["serve", "--config"]).arg(file))?;
        let answers = async || client.get::<serde_json::Value>(&["openapi.json"]).await.is_ok();
        daemon.wait_until(START_TIMEOUT, answers).await?;
        daemon.mark_current(&text)?;
        progress.done();
    }
    match client.get::<User>(&["me"]).await {
        Err(error) if problem_code(&error) == Some(ProblemCode::Unauthenticated) => {
            let token = paddock_server::admin_token(&config).await?;
            saved::write_private(&token_file, &token)?;
            connect(token)
        }
        user => user.map(|_| client),
    }
}

pub async fn stop(installation: &Installation) -> Result<()> {
    installation.daemon("server").stop(Signal::TERM, STOP_TIMEOUT).await
}

/// Starts the private Postgres too, unless the settings name another database.
async fn configure(
    installation: &Installation,
    settings: &Settings,
    file: &Path,
) -> Result<Config> {
    Ok(Config {
        listen: SocketAddr::new(settings.listen, settings.port),
        ssh_listen: SocketAddr::new(settings.listen, settings.ssh_port),
        database_url: Some(match &settings.database_url {
            Some(url) => url.clone(),
            None => postgres::start(installation).await?,
        }),
        state_dir: installation.path("server"),
        defaults: settings.session_size(),
        preview_url: settings.preview_url.clone(),
        public_url: settings.public_url.clone(),
        oidc: settings.oidc.clone(),
        s3: settings.s3.clone(),
        archive_after_seconds: settings.archive_after_seconds,
        audit_quota: settings.audit_quota.unwrap_or_default(),
        audit_retention_days: settings.audit_retention_days,
        run_retention_days: settings.run_retention_days,
        session_retention_days: settings.session_retention_days,
        snapshot_retention_days: settings.snapshot_retention_days,
        permit_ranges: settings.permit_ranges.clone(),
        team_ranges: settings.team_ranges.clone(),
        file: Some(file.to_owned()),
        ..Config::default()
    })
}
