//! Paths inside the synced folder. They are bytes, since a file's name need not be text.

use std::{borrow::Borrow, ffi::OsStr, fmt, ops::Bound, os::unix::ffi::OsStrExt, path::Path};

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

pub(crate) const MAX_BYTES: usize = 2048;
pub(crate) const MAX_DEPTH: usize = 64;
/// Starts the name of a file that a sync has not finished writing.
pub(crate) const DRAFT_PREFIX: &str = ".paddock-draft-";
/// The folders of version control. `git~1` is the short name of `.git` on a disk of Windows.
const RESERVED: [&str; 7] = [".git", "git~1", ".hg", ".jj", ".sl", ".svn", ".bzr"];

/// In JSON, bytes that are not plain text are a NUL and then their hexadecimal digits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Bytes(pub Vec<u8>);

/// Names joined by slashes, none of them empty, `.` or `..`. The default is the folder itself,
/// which cannot be read from JSON.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "Bytes", try_from = "Bytes")]
pub struct RelPath(Vec<u8>);

#[derive(Debug, thiserror::Error)]
#[error("a path is too long, or does not stay in the folder")]
pub struct InvalidPath;

impl From<Bytes> for String {
    fn from(Bytes(bytes): Bytes) -> Self {
        match String::from_utf8(bytes) {
            Ok(text) if !text.starts_with('\0') => text,
            Ok(text) => format!("\0{}", hex::encode(text)),
            Err(error) => format!("\0{}", hex::encode(error.as_bytes())),
        }
    }
}

impl TryFrom<String> for Bytes {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.strip_prefix('\0') {
            Some(digits) => hex::decode(digits).map(Self),
            None => Ok(Self(text.into_bytes())),
        }
    }
}

impl From<RelPath> for Bytes {
    fn from(path: RelPath) -> Self {
        Self(path.0)
    }
}

impl TryFrom<Bytes> for RelPath {
    type Error = InvalidPath;

    fn try_from(Bytes(bytes): Bytes) -> Result<Self, InvalidPath> {
        let is_valid = bytes.len() <= MAX_BYTES
            && !bytes.contains(&0)
            && names(&bytes).count() <= MAX_DEPTH
            && names(&bytes).all(|name| !matches!(name, b"" | b"." | b".."));
        if is_valid { Ok(Self(bytes)) } else { Err(InvalidPath) }
    }
}

impl RelPath {
    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self, InvalidPath> {
        Bytes(bytes.as_ref().to_vec()).try_into()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// `.` for the folder itself.
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(if self.is_root() { b"." } else { &self.0 }))
    }

    pub(crate) fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// `inner` is a name from a folder's listing, or a path that is known to be valid.
    pub(crate) fn join(&self, inner: &[u8]) -> Self {
        Self(if self.is_root() { inner.to_vec() } else { [&self.0, inner].join(&b'/') })
    }

    pub(crate) fn name(&self) -> &[u8] {
        self.names().next_back().unwrap_or_default()
    }

    pub(crate) fn names(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        names(&self.0).filter(|name| !name.is_empty())
    }

    pub(crate) fn parent(&self) -> Self {
        Self(self.folders().next().unwrap_or_default().to_vec())
    }

    /// The folders above this path, from the nearest to the root.
    pub(crate) fn folders(&self) -> impl Iterator<Item = &[u8]> {
        let slashes = (0..self.0.len()).rev().filter(|index| self.0[*index] == b'/');
        slashes.chain([0]).map(|end| &self.0[..end])
    }

    /// This path, and then its [folders](Self::folders) without the root.
    pub(crate) fn lineage(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self.as_bytes()).chain(self.folders()).filter(|path| !path.is_empty())
    }

    /// What follows `folder`, which is one of this path's [folders](Self::folders).
    pub(crate) fn after(&self, folder: &[u8]) -> &[u8] {
        if folder.is_empty() { &self.0 } else { &self.0[folder.len() + 1..] }
    }

    /// The range of all paths inside this folder. `0` is the byte after `/`.
    pub(crate) fn descendants(&self) -> (Bound<Self>, Bound<Self>) {
        let ending = |byte| Self([&self.0[..], &[byte]].concat());
        match self.is_root() {
            true => (Bound::Excluded(Self::default()), Bound::Unbounded),
            false => (Bound::Included(ending(b'/')), Bound::Excluded(ending(b'0'))),
        }
    }
}

impl Borrow<[u8]> for RelPath {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

/// A name cannot start a line of its own.
impl fmt::Display for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for letter in chunk.valid().chars() {
                match letter.is_control() {
                    true => write!(f, "{}", letter.escape_default())?,
                    false => write!(f, "{letter}")?,
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

impl fmt::Debug for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(crate) fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/')
}

/// The same for all spellings that a Mac's disk takes for one name.
pub(crate) fn fold(text: &[u8]) -> Vec<u8> {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    let is_invisible = |letter: &char| matches!(letter, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let text = String::from_utf8_lossy(text);
    let letters = text.nfd().filter(|letter| !is_invisible(letter)).flat_map(char::to_lowercase);
    // Some small letters, such as the long s, meet their usual form only as capitals.
    let letters = letters.flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    letters.nfd().collect::<String>().into_bytes()
}

/// The name that some filesystem might take this name for. A disk of Windows also drops dots and
/// spaces from the end, and reads what follows a colon or a backslash as something inside.
pub(crate) fn canonical_name(name: &[u8]) -> String {
    let folded = String::from_utf8_lossy(&fold(name)).into_owned();
    folded.split([':', '\\']).next().unwrap_or_default().trim_end_matches(['.', ' ']).to_owned()
}

/// Whether nothing of this name is ever synced.
pub(crate) fn is_reserved(name: &[u8]) -> bool {
    let name = canonical_name(name);
    RESERVED.contains(&name.as_str()) || name.starts_with(DRAFT_PREFIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_could_leave_the_folder_is_not_read() {
        let deep = ["a"; MAX_DEPTH + 1].join("/");
        let long = "a".repeat(MAX_BYTES + 1);
        let as_digits = format!("\0{}", hex::encode("../a"));
        for text in ["", "/a", "a/", "a//b", "..", "a/../b", "./a", "a\0", &deep, &long, &as_digits]
        {
            assert!(serde_json::from_value::<RelPath>(text.into()).is_err(), "{text}");
        }
    }

    #[test]
    fn any_name_survives_json_and_is_shown_on_one_line() {
        let path = RelPath::new(b"a b/\n\xff-\xc3\xa9").unwrap();
        let json = serde_json::to_string(&path).unwrap();
        assert_eq!(serde_json::from_str::<RelPath>(&json).unwrap(), path);
        assert_eq!(path.to_string(), r"a b/\n\xff-é");
    }

    #[test]
    fn every_spelling_of_gits_folder_is_reserved() {
        for name in [".git", ".GIT", ".g\u{200c}it", ".git. ", "GIT~1", ".git::$INDEX", r".git\a"] {
            assert!(is_reserved(name.as_bytes()), "{name}");
        }
        assert!(!is_reserved(b".github") && !is_reserved(b"git"));
        assert_eq!(fold("\u{17f}\u{212a}É".as_bytes()), fold("ske\u{301}".as_bytes()));
    }
}
