//! Unpacks a tar that a hostile guest wrote. Nothing is written outside the folder, or through a link.

use std::{
    cell::Cell,
    fs::{self, File},
    io::{self, BufReader, Read},
    os::unix::fs::{OpenOptionsExt, symlink},
    path::{Component, Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};
use paddock_protocol::text::quoted;
use tar::{Entry, EntryType};

/// For the name and headers of one entry, which the library holds in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

pub fn unpack(input: impl Read, folder: &Path) -> Result<()> {
    // An earlier copy may have left a link in its place.
    ensure!(!folder.is_symlink(), "it is a link");
    fs::create_dir_all(folder)?;
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive =
        tar::Archive::new(Rationed(BufReader::with_capacity(1 << 16, input), &allowance));
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        let name = entry.path()?.into_owned();
        write(&mut entry, folder, &name)
            .with_context(|| format!("the session sent {}", quoted(&name.to_string_lossy())))?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    // The sender is still writing the tar's end.
    Ok(io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)?)
}

fn write(entry: &mut Entry<'_, impl Read>, folder: &Path, name: &Path) -> Result<()> {
    let (path, kind) = (inside(folder, name)?, entry.header().entry_type());
    let is_folder = path.symlink_metadata().map(|old| old.is_dir()).ok();
    if kind.is_dir() && is_folder == Some(true) {
        return Ok(());
    } else if is_folder.is_some() {
        fs::remove_file(&path)?;
    }
    match kind {
        EntryType::Directory => fs::create_dir(path)?,
        EntryType::Symlink => symlink(entry.link_name()?.context("a link to nothing")?, path)?,
        EntryType::Regular => {
            let mut file = File::options()
                .write(true)
                .create_new(true)
                .mode(entry.header().mode()? & 0o777)
                .open(path)?;
            ensure!(io::copy(entry, &mut file)? == entry.size(), "it was cut short");
            let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?));
            file.set_modified(modified.unwrap_or(UNIX_EPOCH))?;
        }
        _ => bail!("it is not a file, a folder or a symbolic link"),
    }
    Ok(())
}

/// Everything above it must be a real folder.
fn inside(folder: &Path, name: &Path) -> Result<PathBuf> {
    let mut path = folder.to_owned();
    for part in name.components() {
        ensure!(
            path == folder || path.symlink_metadata().is_ok_and(|above| above.is_dir()),
            "it is not in a folder of the copy"
        );
        match part {
            Component::Normal(part) => path.push(part),
            Component::CurDir => {}
            _ => bail!("it leads out of the target"),
        }
    }
    Ok(path)
}

struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("the session sent an endless header"))?);
        Ok(length)
    }
}
