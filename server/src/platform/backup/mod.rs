//! A backup is one tar: the database's dump, any objects under `objects/`, and then the keys.
//!
//! The first entry's name carries the format's version. Version 1 has no objects, and every release reads it.

pub mod postgres;

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use futures_util::{TryStreamExt, stream};
use object_store::path::Path as Key;
use tar::{Archive, Builder, Header};
use tempfile::NamedTempFile;

use super::{config::Config, keys, objects::Objects};
use crate::error::unless_missing;

const DUMP: &str = "paddock-backup-1.dump";
const DUMP_BEFORE_OBJECTS: &str = "paddock-backup-2.dump";
const OBJECTS: &str = "objects/";
/// Every server has the last of these, so a backup that ends otherwise is cut short.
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
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Contents {
    Everything,
    WithoutObjects,
}

/// Writes a backup. The server may be running. The objects and the keys are read after the dump, so that
/// they cover all that the dump refers to.
pub async fn create(config: &Config, file: &Path, contents: Contents) -> Result<()> {
    ensure!(!file.is_dir(), "it is a folder. Give a file's name");
    let folder = std::path::absolute(file)?.with_file_name("");
    let dump = NamedTempFile::new_in(&folder)?;
    postgres::run("pg_dump", config, &["--format=custom", "--file"], dump.path()).await?;
    ensure!(
        KEY_FILES.iter().any(|name| config.state_dir.join(name).exists()),
        "{} has no server's keys. Give --config",
        config.state_dir.display()
    );
    keys::require_all(config)?;
    let mut tar = Builder::new(NamedTempFile::new_in(&folder)?);
    match contents {
        Contents::WithoutObjects => tar.append_path_with_name(dump.path(), DUMP)?,
        Contents::Everything => {
            tar.append_path_with_name(dump.path(), DUMP_BEFORE_OBJECTS)?;
            append_objects(&mut tar, &Objects::beside_server(config)?).await?;
        }
    }
    for name in KEY_FILES.into_iter().filter(|name| config.state_dir.join(name).exists()) {
        tar.append_path_with_name(config.state_dir.join(name), name)?;
    }
    let draft = tar.into_inner()?;
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    Ok(File::open(folder)?.sync_all()?)
}

async fn append_objects(tar: &mut Builder<NamedTempFile>, objects: &Objects) -> Result<()> {
    let mut listed = objects.list();
    while let Some(object) = listed.try_next().await? {
        let key = object.location;
        // The server may have removed the object since it was listed.
        let Some(mut content) = unless_missing(objects.read_compressed(&key).await)? else {
            continue;
        };
        let mut header = Header::new_gnu();
        header.set_mode(0o600);
        header.set_mtime(object.last_modified.timestamp().unsigned_abs());
        let mut entry = tar.append_writer(&mut header, format!("{OBJECTS}{key}"))?;
        while let Some(bytes) = content.try_next().await? {
            entry.write_all(&bytes)?;
        }
        entry.finish()?;
    }
    Ok(())
}

/// Checks that a backup is whole, copies its dump to `dump`, and returns the name and the content of each
/// key file.
pub fn read(file: &Path, dump: &mut File) -> Result<Vec<(String, Vec<u8>)>> {
    let mut archive = Archive::new(File::open(file)?);
    let mut keys = Vec::new();
    let mut entries = archive.entries_with_seek()?;
    let mut first = entries.next().context("it is empty")??;
    ensure!(
        [DUMP, DUMP_BEFORE_OBJECTS].contains(&name_of(&first).as_str()),
        "it does not start with {DUMP}"
    );
    std::io::copy(&mut first, dump)?;
    let is_object = |entry: &std::io::Result<_>| {
        entry.as_ref().is_ok_and(|it| name_of(it).starts_with(OBJECTS))
    };
    for entry in entries.skip_while(is_object).take(KEY_FILES.len()) {
        let mut entry = entry?;
        let mut content = Vec::new();
        let name = name_of(&entry);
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

/// Gives the store those of a backup's objects that the store lacks.
pub async fn restore_objects(file: &Path, objects: &Objects) -> Result<()> {
    for entry in Archive::new(File::open(file)?).entries_with_seek()? {
        let mut entry = entry?;
        // Parsing refuses a key that would lead out of the store.
        let Some(key) = name_of(&entry).strip_prefix(OBJECTS).map(Key::parse).transpose()? else {
            continue;
        };
        if objects.exists(&key).await? {
            continue;
        }
        let chunks = std::iter::from_fn(|| {
            let mut chunk = Vec::new();
            match entry.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk) {
                Ok(0) => None,
                read => Some(read.map(|_| chunk.into()).map_err(Into::into)),
            }
        });
        objects.put_compressed(&key, stream::iter(chunks)).await?;
    }
    Ok(())
}

fn name_of(entry: &tar::Entry<'_, File>) -> String {
    String::from_utf8_lossy(&entry.path_bytes()).into_owned()
}
