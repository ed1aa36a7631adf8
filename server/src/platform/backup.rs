//! The database and the keys, as one tar. The object store is not in a backup.

use std::{fs::File, io::Read, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use url::Url;

use super::{config::Config, keys};

/// The name of the tar's first entry, which carries the format's version.
const DUMP: &str = "paddock-backup-1.dump";
const KEY_FILES: [&str; 8] = [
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
pub fn run_postgres(program: &str, config: &Config, arguments: &[&str], file: &Path) -> Result<()> {
    let mut url = Url::parse(&config.database_url()?)?;
    let mut command = Command::new(program);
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

/// Writes a backup. The server may be running. The keys are read after the dump, so that they open all that
/// the dump holds.
pub fn create(config: &Config, file: &Path) -> Result<()> {
    let folder = std::path::absolute(file)?.with_file_name("");
    let dump = NamedTempFile::new_in(&folder)?;
    run_postgres("pg_dump", config, &["--format=custom", "--file"], dump.path())?;
    ensure!(
        KEY_FILES.iter().any(|name| config.state_dir.join(name).exists()),
        "{} has no server's keys. Give --config",
        config.state_dir.display()
    );
    keys::require_all(config)?;
    let mut tar = tar::Builder::new(NamedTempFile::new_in(&folder)?);
    tar.append_path_with_name(dump.path(), DUMP)?;
    for name in KEY_FILES.into_iter().filter(|name| config.state_dir.join(name).exists()) {
        tar.append_path_with_name(config.state_dir.join(name), name)?;
    }
    let draft = tar.into_inner()?;
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    Ok(File::open(folder)?.sync_all()?)
}

/// Copies a backup's dump to `dump`, and returns the name and the content of each key file.
pub fn read(file: &Path, dump: &mut File) -> Result<Vec<(String, Vec<u8>)>> {
    let mut archive = tar::Archive::new(File::open(file)?);
    let mut keys = Vec::new();
    let mut entries = archive.entries()?;
    let mut first = entries.next().context("it is empty")??;
    ensure!(*first.path_bytes() == *DUMP.as_bytes(), "it does not start with {DUMP}");
    std::io::copy(&mut first, dump)?;
    for entry in entries.take(KEY_FILES.len()) {
        let mut entry = entry?;
        let mut content = Vec::new();
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        entry.by_ref().take(MAX_KEY_BYTES).read_to_end(&mut content)?;
        ensure!(
            KEY_FILES.contains(&name.as_str()) && content.len() as u64 == entry.size(),
            "it holds something other than a whole key"
        );
        keys.push((name, content));
    }
    ensure!(
        keys.last().is_some_and(|(name, _)| Some(&name.as_str()) == KEY_FILES.last()),
        "it is cut short"
    );
    Ok(keys)
}
