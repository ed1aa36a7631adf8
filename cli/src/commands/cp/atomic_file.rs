//! A file that takes its place only when it is whole.

use std::{
    fs::{File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use tempfile::TempPath;

const PREFIX: &str = ".paddock-download-";

pub struct AtomicFile {
    pub file: File,
    target: PathBuf,
    /// Linux can make a file with no name, of which even a killed copy leaves nothing.
    name: Option<TempPath>,
}

impl AtomicFile {
    /// The umask applies to `mode`.
    pub fn create(target: &Path, mode: u32) -> io::Result<Self> {
        let folder = folder_of(target);
        let target = target.to_owned();
        if let Some(file) = unnamed::create(folder, mode) {
            return Ok(Self { file, target, name: None });
        }
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).permissions(Permissions::from_mode(mode));
        let (file, name) = builder.tempfile_in(folder)?.into_parts();
        Ok(Self { file, target, name: Some(name) })
    }

    pub fn commit(self) -> io::Result<()> {
        match self.name {
            Some(name) => Ok(name.persist(&self.target)?),
            None => replace(&self.target, |path| unnamed::link(&self.file, path)),
        }
    }
}

/// Has `create` make `target`. If `target` exists, `create` makes another name, which is renamed
/// over it.
pub fn replace(target: &Path, create: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    match create(target) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            let made =
                tempfile::Builder::new().prefix(PREFIX).make_in(folder_of(target), create)?;
            Ok(made.into_temp_path().persist(target)?)
        }
        created => created,
    }
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::{fs::File, io, os::fd::AsRawFd, path::Path};

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    const DESCRIPTORS: &str = "/proc/self/fd";

    /// `None` where the filesystem cannot, or where there is no `/proc` to name the file by later.
    pub fn create(folder: &Path, mode: u32) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::open(folder, flags, Mode::from_raw_mode(mode)).ok()?;
        Path::new(DESCRIPTORS).exists().then(|| file.into())
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        let descriptor = format!("{DESCRIPTORS}/{}", file.as_raw_fd());
        Ok(rustix::fs::linkat(CWD, descriptor, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::{fs::File, io, path::Path};

    pub fn create(_: &Path, _: u32) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
