//! Reports changes in a folder.
//!
//! The API promises every change, or else an overflow. So a new folder is searched for the files that
//! were made before its watch began, which the `notify` crate would silently miss.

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
use rustix::fs::inotify::{self, CreateFlags, Event, ReadFlags, WatchFlags};

use super::{files::TEMP_PREFIX, output::print_json};

const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE);

struct Watcher<'a> {
    inotify: &'a OwnedFd,
    root: &'a Path,
    recursive: bool,
    /// By watch descriptor, and relative to `root`.
    folders: HashMap<i32, PathBuf>,
    /// The cookie of a rename that finishes an upload.
    upload_cookie: Option<u32>,
}

/// Runs until standard input ends, or the folder is removed.
pub fn watch(root: &Path, recursive: bool) -> Result<()> {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
    let inotify = inotify::init(CreateFlags::CLOEXEC)?;
    let mut watcher = Watcher {
        inotify: &inotify,
        root,
        recursive,
        folders: HashMap::new(),
        upload_cookie: None,
    };
    watcher.add(Path::new(""), false)?;
    report(Change::Watching, Path::new(""))?;

    let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
    let mut events = inotify::Reader::new(&inotify, &mut buffer);
    while !watcher.folders.is_empty() {
        watcher.handle(&events.next()?)?;
    }
    Ok(())
}

impl Watcher<'_> {
    fn handle(&mut self, event: &Event<'_>) -> Result<()> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return report(Change::Overflow, Path::new(""));
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&event.wd());
            return Ok(());
        }
        let Some((folder, name)) = self.folders.get(&event.wd()).zip(event.file_name()) else {
            return Ok(());
        };
        let path = folder.join(OsStr::from_bytes(name.to_bytes()));
        if is_temp_file(&path) {
            // An upload shows only as the file that it becomes.
            self.upload_cookie = flags.contains(ReadFlags::MOVED_FROM).then(|| event.cookie());
            Ok(())
        } else if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            self.handle_creation(event, &path)
        } else if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            self.folders.retain(|_, folder| !folder.starts_with(&path));
            report(Change::Removed, &path)
        } else {
            report(Change::Modified, &path)
        }
    }

    fn handle_creation(&mut self, event: &Event<'_>, path: &Path) -> Result<()> {
        report(Change::Created, path)?;
        if self.upload_cookie.take() == Some(event.cookie()) {
            report(Change::Modified, path)?;
        }
        let needs_watch = self.recursive && event.events().contains(ReadFlags::ISDIR);
        // A folder that is gone again has no changes to miss. A folder that is closed to this user has.
        if needs_watch && self.add(path, true).is_err() && self.root.join(path).exists() {
            report(Change::Overflow, path)?;
        }
        Ok(())
    }

    /// Watches a folder. If the folder `is_new`, what it already holds is reported as created.
    fn add(&mut self, folder: &Path, is_new: bool) -> Result<()> {
        let path = self.root.join(folder);
        let descriptor = inotify::add_watch(self.inotify, &path, EVENTS | WatchFlags::ONLYDIR)
            .map_err(io::Error::from)?;
        self.folders.insert(descriptor, folder.to_owned());
        if !self.recursive {
            return Ok(());
        }

        for entry in fs::read_dir(path)?.flatten().collect::<Vec<_>>() {
            let inside = folder.join(entry.file_name());
            if is_new && !is_temp_file(&inside) {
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
    print_json(&FileChange { change, path: path.to_string_lossy().into_owned() })
}

fn is_temp_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(TEMP_PREFIX.as_bytes()))
}
