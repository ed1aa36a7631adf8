//! Reading and changing the files of a folder. No link is ever followed, and no file is replaced
//! unless it holds what the caller expects.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, ErrorKind, Read},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    time::{Duration, SystemTime},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use crate::{
    path::{Bytes, DRAFT_PREFIX, MAX_BYTES, MAX_DEPTH, RelPath},
    tree::{Change, Content, Entry, MAX_FILE_BYTES, Skip},
};

const NO_FOLLOW: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
const SECOND: i128 = 1_000_000_000;

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    /// The next round sees the newer version.
    #[error("it changed during the sync")]
    Changed,
    #[error("{0}")]
    Other(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        io::Error::from(error).into()
    }
}

/// What changes whenever a file does. The times are in nanoseconds.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stat {
    pub inode: u64,
    size: i64,
    modified: i128,
    changed: i128,
}

impl From<fs::Stat> for Stat {
    fn from(stat: fs::Stat) -> Self {
        Self {
            inode: stat.st_ino,
            size: stat.st_size,
            modified: i128::from(stat.st_mtime) * SECOND + i128::from(stat.st_mtime_nsec),
            changed: i128::from(stat.st_ctime) * SECOND + i128::from(stat.st_ctime_nsec),
        }
    }
}

impl Stat {
    pub fn of(path: &Path) -> Option<Self> {
        fs::stat(path).ok().map(Self::from)
    }

    /// `None` if, when the file was `seen`, its last change was so recent that a further one could have
    /// got the same time. Some filesystems count in whole seconds.
    pub fn if_settled(self, seen: SystemTime) -> Option<Self> {
        let tick = Duration::from_millis(if self.changed % SECOND == 0 { 2100 } else { 30 });
        let seen = seen.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_nanos().cast_signed();
        (seen.abs_diff(self.changed) > tick.as_nanos()).then_some(self)
    }
}

pub struct Folder {
    root: OwnedFd,
    draft: String,
}

impl Folder {
    /// No two processes may write to a folder at once with the same `writer`.
    pub fn open(path: &Path, writer: &str) -> io::Result<Self> {
        let root = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root, draft: format!("{DRAFT_PREFIX}{writer}") })
    }

    /// Whether `path` still leads to this folder.
    pub fn is_at(&self, path: &Path) -> bool {
        let own = fs::fstat(&self.root).map(|stat| stat.st_ino).ok();
        own.is_some() && own == Stat::of(path).map(|stat| stat.inode)
    }

    /// One quick call, which does follow links above `path`. The result only says whether to look closer.
    pub fn stat(&self, path: &RelPath) -> Option<Stat> {
        fs::statat(&self.root, path.as_path(), AtFlags::SYMLINK_NOFOLLOW).ok().map(Stat::from)
    }

    pub fn enter(&self, folder: &RelPath) -> io::Result<OwnedFd> {
        folder.names().try_fold(self.root.try_clone()?, |above, name| Ok(enter(&above, name)?))
    }

    pub fn read(&self, path: &RelPath) -> io::Result<File> {
        open_file(self.enter(&path.parent())?, path.name())
    }

    /// What is at `path` now. A folder counts as something special.
    pub fn entry(&self, path: &RelPath) -> io::Result<Option<Entry>> {
        match self.enter(&path.parent()) {
            Ok(folder) => Ok(describe(folder.as_fd(), path.name())?.map(|(_, entry)| entry)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Makes one change in one step. `content` is the new file's.
    pub fn apply(
        &self,
        change: &Change,
        content: impl Read,
        is_durable: bool,
    ) -> Result<(), Failure> {
        let folder = change.path.parent();
        let folder = match &change.after {
            Some(_) => self.make_folder(&folder)?,
            None => self.enter(&folder).map_err(|_| Failure::Changed)?,
        };
        let remove_draft = || fs::unlinkat(&folder, &self.draft, AtFlags::empty());
        // A sync that was killed has left its draft, and is likely to be repeated here.
        let _ = remove_draft();
        let done = self
            .write_draft(folder.as_fd(), change, content, is_durable)
            .and_then(|()| self.put_in_place(folder.as_fd(), change));
        let _ = remove_draft();
        if is_durable && done.is_ok() {
            // Not every filesystem can do this for a folder.
            let _ = fs::fsync(&folder);
        }
        done
    }

    /// Removes the folders that deleting `path` has left empty, apart from those that are `needed`.
    pub fn prune(&self, path: &RelPath, needed: &BTreeSet<&[u8]>) {
        let folders = path.folders().take_while(|folder| !needed.contains(folder));
        for folder in folders.map_while(|folder| RelPath::new(folder).ok()) {
            let remove = |above: OwnedFd| fs::unlinkat(above, folder.name(), AtFlags::REMOVEDIR);
            if !self.enter(&folder.parent()).is_ok_and(|above| remove(above).is_ok()) {
                return;
            }
        }
    }

    /// Whether the filesystem takes two letter cases for the same name. If that cannot be tried, it may.
    pub fn ignores_case(&self) -> bool {
        let flags = OFlags::CREATE | OFlags::WRONLY | NO_FOLLOW;
        let is_made = fs::openat(&self.root, &self.draft, flags, Mode::RUSR | Mode::WUSR).is_ok();
        let other = fs::statat(&self.root, self.draft.to_uppercase(), AtFlags::SYMLINK_NOFOLLOW);
        let _ = fs::unlinkat(&self.root, &self.draft, AtFlags::empty());
        !is_made || other.is_ok()
    }

    fn make_folder(&self, folder: &RelPath) -> Result<OwnedFd, Failure> {
        folder.names().try_fold(self.root.try_clone()?, |above, name| {
            if let Ok(inner) = enter(&above, name) {
                return Ok(inner);
            }
            match fs::mkdirat(&above, name, Mode::from_raw_mode(0o777)) {
                Err(error) if error != Errno::EXIST => Err(error.into()),
                _ => enter(&above, name).map_err(|error| match error {
                    Errno::NOTDIR | Errno::LOOP => in_the_way("a file or a link"),
                    error => error.into(),
                }),
            }
        })
    }

    fn write_draft(
        &self,
        folder: BorrowedFd<'_>,
        change: &Change,
        source: impl Read,
        is_durable: bool,
    ) -> Result<(), Failure> {
        let (content, is_executable) = match &change.after {
            None => return Ok(()),
            Some(Entry::Link(target)) => {
                return Ok(fs::symlinkat(&target.0[..], folder, &self.draft)?);
            }
            Some(Entry::Skipped(why)) => return Err(Failure::Other(why.to_string())),
            Some(Entry::File { content, is_executable }) => (content, *is_executable),
        };
        let old = fs::statat(folder, change.path.name(), AtFlags::SYMLINK_NOFOLLOW).ok();
        let old = old.filter(|old| FileType::from_raw_mode(old.st_mode).is_file());
        // A file keeps who may read and write it. A new one gets what the umask allows.
        let kept_mode = old.map(|old| match (is_executable, old.st_mode & 0o100 != 0) {
            (true, false) => old.st_mode & 0o777 | (old.st_mode & 0o444) >> 2 | 0o100,
            (true, true) => old.st_mode & 0o777,
            (false, _) => old.st_mode & 0o666,
        });
        let mode =
            Mode::from_raw_mode(kept_mode.unwrap_or(if is_executable { 0o777 } else { 0o666 }));
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | NO_FOLLOW;
        let draft = File::from(fs::openat(folder, &self.draft, flags, mode)?);
        if kept_mode.is_some() {
            // Some filesystems have no modes.
            let _ = fs::fchmod(&draft, mode);
        }
        if Content::copy(source.take(content.size), &draft)? != *content {
            return Err(Failure::Changed);
        }
        if is_durable { Ok(fs::fsync(&draft)?) } else { Ok(()) }
    }

    fn put_in_place(&self, folder: BorrowedFd<'_>, change: &Change) -> Result<(), Failure> {
        let name = change.path.name();
        let draft = self.draft.as_bytes();
        let found = describe(folder, name)?;
        if found.as_ref().map(|(_, entry)| entry) == change.after.as_ref() {
            return Ok(());
        }
        let Some(before) = &change.before else {
            if found.as_ref().is_some_and(|(_, entry)| entry.is_skipped()) {
                remove_empty_folders(folder, name, MAX_DEPTH)
                    .map_err(|_| in_the_way("a folder"))?;
            }
            return rename_if_free(folder, draft, name);
        };
        let (seen, _) = found.filter(|(_, entry)| entry == before).ok_or(Failure::Changed)?;
        // The old file is first moved to the draft's name, where a last-moment edit can still be seen.
        let was_edited = || {
            let moved = fs::statat(folder, draft, AtFlags::SYMLINK_NOFOLLOW).map(Stat::from);
            moved.is_ok_and(|moved| Stat { changed: seen.changed, ..moved } != seen)
        };
        if change.after.is_none() {
            fs::renameat(folder, name, folder, draft)?;
            if was_edited() {
                return rename_if_free(folder, draft, name).and(Err(Failure::Changed));
            }
            return Ok(());
        }
        let exchange = || fs::renameat_with(folder, draft, folder, name, RenameFlags::EXCHANGE);
        match exchange() {
            Ok(()) if was_edited() => {
                Err(exchange().map_or_else(Failure::from, |()| Failure::Changed))
            }
            Ok(()) => Ok(()),
            // The filesystem cannot exchange two names.
            Err(_) => Ok(fs::renameat(folder, draft, folder, name)?),
        }
    }
}

fn in_the_way(what: &str) -> Failure {
    Failure::Other(format!("{what} is in the way"))
}

fn enter(above: impl AsFd, name: &[u8]) -> Result<OwnedFd, Errno> {
    fs::openat(above, name, OFlags::DIRECTORY | NO_FOLLOW, Mode::empty())
}

/// Opens only a regular file, and never waits for a pipe.
pub fn open_file(folder: impl AsFd, name: &[u8]) -> io::Result<File> {
    let file = File::from(fs::openat(folder, name, OFlags::NONBLOCK | NO_FOLLOW, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(ErrorKind::InvalidInput.into()) }
}

/// Reads what is at a name, whose [`Stat`] is from before the reading.
pub fn describe(folder: BorrowedFd<'_>, name: &[u8]) -> io::Result<Option<(Stat, Entry)>> {
    let stat = match fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => return Ok(None),
        stat => stat?,
    };
    let entry = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile if stat.st_size.unsigned_abs() > MAX_FILE_BYTES => {
            Some(Entry::Skipped(Skip::TooLarge))
        }
        FileType::RegularFile => open_file(folder, name)
            .and_then(|file| Content::copy(file.take(MAX_FILE_BYTES), io::sink()))
            .map(|content| Entry::File { content, is_executable: stat.st_mode & 0o100 != 0 })
            .ok(),
        FileType::Symlink => fs::readlinkat(folder, name, Vec::new())
            .ok()
            .filter(|target| target.count_bytes() <= MAX_BYTES)
            .map(|target| Entry::Link(Bytes(target.into_bytes()))),
        _ => Some(Entry::Skipped(Skip::Special)),
    };
    Ok(Some((stat.into(), entry.unwrap_or(Entry::Skipped(Skip::Unreadable)))))
}

/// The names in a folder, each with whether it is a folder.
pub fn list(folder: BorrowedFd<'_>) -> io::Result<Vec<(Vec<u8>, bool)>> {
    let mut found = Vec::new();
    for entry in fs::Dir::read_from(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        let kind = match entry.file_type() {
            FileType::Unknown => fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)
                .map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode)),
            kind => kind,
        };
        if !matches!(name, b"." | b"..") {
            found.push((name.to_vec(), kind.is_dir()));
        }
    }
    Ok(found)
}

fn remove_empty_folders(above: BorrowedFd<'_>, name: &[u8], depth: usize) -> io::Result<()> {
    let folder = enter(above, name)?;
    for (inner, _) in list(folder.as_fd())?.iter().filter(|_| depth > 0) {
        remove_empty_folders(folder.as_fd(), inner, depth - 1)?;
    }
    Ok(fs::unlinkat(above, name, AtFlags::REMOVEDIR)?)
}

fn rename_if_free(folder: BorrowedFd<'_>, from: &[u8], to: &[u8]) -> Result<(), Failure> {
    match fs::renameat_with(folder, from, folder, to, RenameFlags::NOREPLACE) {
        Ok(()) => Ok(()),
        // Some filesystems lack the flag, so whether the name is taken is asked apart.
        Err(_) => match fs::statat(folder, to, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(_) => Err(Failure::Changed),
            Err(_) => Ok(fs::renameat(folder, from, folder, to)?),
        },
    }
}
