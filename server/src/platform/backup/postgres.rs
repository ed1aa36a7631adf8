//! Postgres's `pg_dump` and `pg_restore`, of a version that suits the server.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use url::Url;

use crate::platform::{config::Config, database};

/// Debian has a folder here for each version that is installed.
const VERSIONS_FOLDER: &str = "/usr/lib/postgresql";

/// Runs one of the programs on `file`, with the password kept off its command line.
pub async fn run(program: &str, config: &Config, arguments: &[&str], file: &Path) -> Result<()> {
    let server = sqlx::query_scalar!(
        r#"select current_setting('server_version_num')::int / 10000 as "major!""#
    );
    let server = server.fetch_one(&mut database::connect(config).await?).await?;
    let on_path = std::env::var_os("PATH").unwrap_or_default();
    let installed = fs::read_dir(VERSIONS_FOLDER).into_iter().flatten().flatten();
    let folders =
        installed.map(|version| version.path().join("bin")).chain(std::env::split_paths(&on_path));
    let mut command = Command::new(find(program, folders, server)?);
    let mut url = Url::parse(&config.database_url()?)?;
    if let Some(password) = url.password() {
        command.env("PGPASSWORD", &*percent_encoding::percent_decode_str(password).decode_utf8()?);
        let _ = url.set_password(None);
    }
    command.args(["--no-owner", "--no-privileges", "--dbname", url.as_str()]);
    let ran = command
        .args(arguments)
        .arg(file)
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr).trim());
    Ok(())
}

/// An older program refuses the server, and a newer one writes settings that the server does not know. So
/// the nearest version that is not older is best.
fn find(program: &str, folders: impl Iterator<Item = PathBuf>, server: i32) -> Result<PathBuf> {
    let found = folders
        .map(|folder| folder.join(program))
        .filter_map(|path| Some((major_version(&path)?, path)));
    let best = found.filter(|(version, _)| *version >= server).min_by_key(|(version, _)| *version);
    best.map(|(_, path)| path).with_context(|| {
        format!("found no {program} for Postgres {server}. Install it with `apt-get install postgresql-client-{server}`")
    })
}

/// The programs print such as `pg_dump (PostgreSQL) 15.8 (Debian 15.8-1)`.
fn major_version(program: &Path) -> Option<i32> {
    let printed =
        String::from_utf8(Command::new(program).arg("--version").output().ok()?.stdout).ok()?;
    printed.split(|c: char| !c.is_ascii_digit()).find_map(|number| number.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_program_that_is_not_older_than_the_server_is_chosen() {
        let root = tempfile::tempdir().unwrap();
        // A shell writes the programs, since one that this process has open for writing cannot run.
        let write = r#"for v in 14.9 18beta1 16.2; do mkdir $v; printf '#!/bin/sh\necho "pg_dump (PostgreSQL) %s"' $v >$v/pg_dump; chmod +x $v/pg_dump; done"#;
        assert!(
            Command::new("sh").args(["-ec", write]).current_dir(&root).status().unwrap().success()
        );
        let folders = ["none", "14.9", "18beta1", "16.2"].map(|name| root.path().join(name));
        let choice = |server| find("pg_dump", folders.clone().into_iter(), server);
        for (server, folder) in [(14, 1), (15, 3), (16, 3), (17, 2)] {
            assert_eq!(choice(server).unwrap(), folders[folder].join("pg_dump"));
        }
        assert!(choice(19).unwrap_err().to_string().contains("postgresql-client-19"));
    }
}
