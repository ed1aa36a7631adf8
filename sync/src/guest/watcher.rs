//! Which folders have changed, from inotify. Polling would keep a small VM busy.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};

use crate::path::RelPath;

const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::DONT_FOLLOW);

pub struct Watcher {
    inotify: OwnedFd,
    root: PathBuf,
    folders: HashMap<i32, RelPath>,
    /// False once the kernel has had no room for a watch.
    is_complete: bool,
}

impl Watcher {
    pub fn new(root: &Path) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self { inotify, root: root.to_owned(), folders: HashMap::new(), is_complete: true })
    }

    pub fn add(&mut self, folder: &RelPath) {
        match inotify::add_watch(&self.inotify, self.root.join(folder.as_path()), EVENTS) {
            Ok(descriptor) => _ = self.folders.insert(descriptor, folder.clone()),
            Err(Errno::NOSPC | Errno::NOMEM) => self.is_complete = false,
            // The folder has gone or is closed, and its parent's watch tells when that changes.
            Err(_) => {}
        }
    }

    /// The folders with events since the last call. `None` if some events may have been missed.
    pub fn take_changed(&mut self) -> Option<BTreeSet<RelPath>> {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut descriptors = BTreeSet::new();
        let mut has_missed = !self.is_complete;
        while let Ok(event) = events.next() {
            has_missed |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if event.events().contains(ReadFlags::IGNORED) {
                self.folders.remove(&event.wd());
            }
            descriptors.insert(event.wd());
        }
        let changed = descriptors.iter().filter_map(|descriptor| self.folders.get(descriptor));
        (!has_missed).then(|| changed.cloned().collect())
    }
}
