//! The private Postgres cluster.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use paddock_agent_host::platform::programs::{command, find, run};
use paddock_client::{output::Progress, saved};
use rustix::process::Signal;
use url::form_urlencoded::byte_serialize;

use crate::{installation::Installation, root};

/// What is left of a socket address after the socket's own name.
const MAX_FOLDER_BYTES: usize = 90;

/// The folder with Postgres's programs: of this major version, or else the newest.
pub fn programs(version: Option<u32>) -> Option<PathBuf> {
    // Debian keeps these programs off the PATH, so that versions can live side by side.
    let debian = |version: u32| Some(PathBuf::from(format!("/usr/lib/postgresql/{version}/bin")));
    let versions = version.map_or(13..=40, |version| version..=version);
    let found = versions.rev().filter_map(debian).find(|folder| folder.join("initdb").exists());
    found.or_else(|| Some(find("initdb")?.parent()?.to_owned()))
}

/// Starts Postgres unless it is running, and returns the database's URL.
pub async fn start(installation: &Installation) -> Result<String> {
    let folder = installation.path("postgres");
    ensure!(
        folder.as_os_str().len() <= MAX_FOLDER_BYTES,
        "{} is too long a path for Postgres's socket. Choose a shorter --dir",
        folder.display()
    );
    let mut daemon = installation.daemon("database");
    if daemon.process().is_none() {
        let progress = Progress::start("Starting Postgres");
        let data = folder.join("data");
        let version = fs::read_to_string(data.join("PG_VERSION"))
            .ok()
            .and_then(|text| text.trim().parse().ok());
        let programs = programs(version).with_context(|| {
            format!(
                "the data needs Postgres {0}. Run `apt-get install postgresql-{0}`",
                version.unwrap_or_default()
            )
        })?;
        if version.is_none() {
            create(&programs, &folder).await?;
        }
        let mut postgres = unprivileged(&programs.join("postgres"));
        postgres.arg("-D").arg(data).args(["-h", "", "-p", "5432", "-k"]).arg(&folder);
        daemon.start(&postgres)?;
        let is_ready = async || {
            let mut pg_isready = Command::new(programs.join("pg_isready"));
            run(pg_isready
                .args(["-U", "paddock", "-d", "postgres", "-p", "5432", "-h"])
                .arg(&folder))
            .await
            .is_ok()
        };
        daemon.wait_until(Duration::from_secs(300), is_ready).await?;
        progress.done();
    }
    let socket: String = byte_serialize(folder.as_os_str().as_encoded_bytes()).collect();
    Ok(format!("postgres://paddock@localhost:5432/postgres?sslmode=disable&host={socket}"))
}

pub async fn stop(installation: &Installation) -> Result<()> {
    // For Postgres, SIGINT is the shutdown that does not wait for clients.
    installation.daemon("database").stop(Signal::INT, Duration::from_secs(60)).await
}

/// The folder's mode is the access control, so there is no password.
async fn create(programs: &Path, folder: &Path) -> Result<()> {
    saved::make_private_folder(folder)?;
    if root::is_root() {
        run(command("chown").arg("postgres:").arg(folder)).await?;
        let parent = folder.parent().unwrap_or(folder);
        fs::set_permissions(
            parent,
            fs::Permissions::from_mode(fs::metadata(parent)?.permissions().mode() | 0o001),
        )?;
    }
    let staging = folder.join("draft");
    let _ = fs::remove_dir_all(&staging);
    let mut initdb = unprivileged(&programs.join("initdb"));
    initdb
        .args(["--username=paddock", "--auth=trust", "--encoding=UTF8", "--locale=C", "-D"])
        .arg(&staging);
    run(initdb.current_dir("/")).await.with_context(|| {
        format!(
            "cannot create a database in {}. The user `postgres` must be able to reach it",
            folder.display()
        )
    })?;
    Ok(fs::rename(staging, folder.join("data"))?)
}

/// Postgres refuses to run as root.
fn unprivileged(program: &Path) -> Command {
    if !root::is_root() {
        return Command::new(program);
    }
    let mut setpriv = command("setpriv");
    setpriv.args(["--reuid=postgres", "--regid=postgres", "--init-groups"]).arg(program);
    setpriv
}
