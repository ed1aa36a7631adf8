//! What a folder holds: files and links by their paths. As in git, a folder is known only by what is
//! in it, and a file's mode only says whether the file is a program.

use std::{
    collections::BTreeMap,
    fmt,
    io::{self, Read, Write},
};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::path::{Bytes, RelPath};

pub(crate) const MAX_ENTRIES: usize = 500_000;
pub(crate) const MAX_FILE_BYTES: u64 = 2 << 30;

pub type Tree = BTreeMap<RelPath, Entry>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    File {
        content: Content,
        is_executable: bool,
    },
    Link(Bytes),
    /// Something is here, but it takes no part in a sync, and neither does anything inside it. Left out,
    /// it would look deleted.
    Skipped(Skip),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Skip {
    Ignored,
    Withheld,
    Repository,
    Special,
    TooLarge,
    Unreadable,
}

/// Identifies a file's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    #[serde(with = "hex")]
    pub sha256: [u8; 32],
    pub size: u64,
}

/// A change to one path, to be made only if the path still holds `before`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub path: RelPath,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
}

impl Entry {
    pub fn content(&self) -> Option<Content> {
        match self {
            Self::File { content, .. } => Some(*content),
            Self::Link(_) | Self::Skipped(_) => None,
        }
    }

    pub(crate) fn is_skipped(&self) -> bool {
        matches!(self, Self::Skipped(_))
    }
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ignored => "it is ignored",
            Self::Withheld => {
                "it was ignored when the session tried to change that. `git add` lets it go"
            }
            Self::Repository => "it is a repository's own folder",
            Self::Special => "it is neither a file nor a link",
            Self::TooLarge => "it is larger than 2 GiB",
            Self::Unreadable => "it cannot be read",
        })
    }
}

impl Content {
    /// Copies all of `source`, and says what that was.
    pub(crate) fn copy(mut source: impl Read, mut sink: impl Write) -> io::Result<Self> {
        let mut hash = Sha256::new();
        let mut size = 0;
        let mut buffer = [0; 32 * 1024];
        while let length @ 1.. = source.read(&mut buffer)? {
            hash.update(&buffer[..length]);
            sink.write_all(&buffer[..length])?;
            size += length as u64;
        }
        Ok(Self { sha256: hash.finalize().into(), size })
    }
}

impl Change {
    pub(crate) fn new_content(&self) -> Option<Content> {
        self.after.as_ref()?.content()
    }

    pub(crate) fn old_content(&self) -> Option<Content> {
        self.before.as_ref()?.content()
    }
}

pub(crate) fn set(tree: &mut Tree, path: &RelPath, entry: Option<&Entry>) {
    match entry {
        Some(entry) => tree.insert(path.clone(), entry.clone()),
        None => tree.remove(path),
    };
}

/// The paths at which two trees differ.
pub(crate) fn differences<'a>(one: &'a Tree, other: &'a Tree) -> impl Iterator<Item = &'a RelPath> {
    let mut ones = one.iter().peekable();
    let mut others = other.iter().peekable();
    std::iter::from_fn(move || {
        loop {
            let first =
                ones.peek().into_iter().chain(others.peek()).map(|(path, _)| *path).min()?;
            let here = ones.next_if(|(path, _)| *path == first);
            if here != others.next_if(|(path, _)| *path == first) {
                return Some(first);
            }
        }
    })
}

/// Why `path` takes no part, if it or a folder above it is skipped.
pub(crate) fn skip_of(tree: &Tree, path: &RelPath) -> Option<Skip> {
    path.lineage().find_map(|path| match tree.get(path)? {
        Entry::Skipped(why) => Some(*why),
        Entry::File { .. } | Entry::Link(_) => None,
    })
}

/// A short, stable hash of anything that can be written as JSON.
pub(crate) fn fingerprint(value: impl Serialize) -> [u8; 8] {
    let hash = Sha256::digest(serde_json::to_vec(&value).unwrap_or_default());
    std::array::from_fn(|index| hash[index])
}
