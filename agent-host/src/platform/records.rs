//! Small JSON files that survive a crash whole, each with a format version.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::files;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    record: T,
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || files::ignore_not_found(fs::read(path))?.map(|bytes| parse(&bytes)).transpose();
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let Versioned { format, record } = serde_json::from_slice(bytes)?;
    ensure!(format <= FORMAT, "a newer Paddock wrote it. Upgrade this one");
    Ok(serde_json::from_value(record)?)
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
            files::sync(folder)?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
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
