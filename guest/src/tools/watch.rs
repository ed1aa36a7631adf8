//! Reports changes in a folder.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs, io,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use anyhow::Result;
use paddock_protocol::api::{Change, FileChange};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::files::{DRAFT_PREFIX, print};

struct Watches<'a> {
    inotify: &'a OwnedFd,
    root: &'a Path,
    recursive: bool,
    folders: HashMap<i32, PathBuf>,
}

pub fn watch(root: &Path, recursive: bool) -> Result<()> {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
    let inotify = inotify::init(CreateFlags::CLOEXEC)?;
    let mut watches = Watches { inotify: &inotify, root, recursive, folders: HashMap::new() };
    watches.add(Path::new(""), false)?;
    report(Change::Watching, Path::new(""))?;

    let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
    let mut events = inotify::Reader::new(&inotify, &mut buffer);
    let mut upload = None;
    while !watches.folders.is_empty() {
        let event = events.next()?;
        let (flags, folder) = (event.events(), watches.folders.get(&event.wd()));
        let path = folder
            .zip(event.file_name())
            .map(|(folder, name)| folder.join(OsStr::from_bytes(name.to_bytes())));
        match path {
            _ if flags.contains(ReadFlags::QUEUE_OVERFLOW) => {
                report(Change::Overflow, Path::new(""))?
            }
            _ if flags.contains(ReadFlags::IGNORED) => drop(watches.folders.remove(&event.wd())),
            // An upload shows as the file that it becomes.
            Some(path) if is_draft(&path) => {
                upload = flags.contains(ReadFlags::MOVED_FROM).then(|| event.cookie())
            }
            Some(path) if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) => {
                report(Change::Created, &path)?;
                if upload.take() == Some(event.cookie()) {
                    report(Change::Modified, &path)?;
                }
                // It may be gone again, or be closed to this user.
                if recursive
                    && flags.contains(ReadFlags::ISDIR)
                    && watches.add(&path, true).is_err()
                    && root.join(&path).exists()
                {
                    report(Change::Overflow, &path)?;
                }
            }
            Some(path) if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) => {
                watches.folders.retain(|_, folder| !folder.starts_with(&path));
                report(Change::Removed, &path)?;
            }
            Some(path) => report(Change::Modified, &path)?,
            None => {}
        }
    }
    Ok(())
}

impl Watches<'_> {
    /// What is already in a folder that `is_new` was made before we could watch it.
    fn add(&mut self, folder: &Path, is_new: bool) -> Result<()> {
        let flags = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::MOVE
            | WatchFlags::ONLYDIR;
        let path = self.root.join(folder);
        self.folders.insert(
            inotify::add_watch(self.inotify, &path, flags).map_err(io::Error::from)?,
            folder.to_owned(),
        );
        for entry in fs::read_dir(path)?.flatten().filter(|_| self.recursive).collect::<Vec<_>>() {
            let inside = folder.join(entry.file_name());
            if is_new && !is_draft(&inside) {
                report(Change::Created, &inside)?;
            }
            if entry.file_type()?.is_dir() {
                self.add(&inside, is_new)?;
            }
        }
        Ok(())
    }
}

fn report(change: Change, path: &Path) -> Result<()> {
    print(&FileChange { change, path: path.to_string_lossy().into_owned() })
}

fn is_draft(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(DRAFT_PREFIX.as_bytes()))
}
