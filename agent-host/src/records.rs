//! Small JSON files that survive a crash whole, each with a format version.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    record: T,
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || -> Result<Option<T>> {
        let Some(bytes) = unless_missing(fs::read(path))? else { return Ok(None) };
        let Versioned { format, record } = serde_json::from_slice(&bytes)?;
        ensure!(format <= FORMAT, "a newer Paddock wrote it. Upgrade this one");
        Ok(Some(serde_json::from_value(record)?))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Saves a record that must survive a power cut.
pub fn save(path: &Path, record: &impl Serialize) -> Result<()> {
    write(path, record, true)
}

/// Saves a record that means nothing after a reboot, without waiting for the disk.
pub fn save_until_reboot(path: &Path, record: &impl Serialize) -> Result<()> {
    write(path, record, false)
}

fn write(path: &Path, record: &impl Serialize, durably: bool) -> Result<()> {
    let write = || -> Result<()> {
        let folder = path.parent().context("it is in no folder")?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec(&Versioned { format: FORMAT, record })?)?;
        if durably {
            draft.as_file().sync_all()?;
        }
        draft.persist(path)?;
        if durably {
            File::open(folder)?.sync_all()?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The entries of a folder, sorted by name.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> =
        entries.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}

pub async fn remove_folder(folder: &Path) -> Result<()> {
    unless_missing(tokio::fs::remove_dir_all(folder).await)
        .with_context(|| format!("cannot remove {}", folder.display()))?;
    Ok(())
}

pub fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_from_a_newer_release_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record.json");
        assert_eq!(load::<u32>(&path).unwrap(), None);
        save(&path, &7).unwrap();
        assert_eq!(load::<u32>(&path).unwrap(), Some(7));
        fs::write(&path, r#"{"format":2,"record":{}}"#).unwrap();
        assert!(format!("{:#}", load::<u32>(&path).unwrap_err()).contains("newer Paddock"));
    }
}
