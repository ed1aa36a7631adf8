//! Reading what the save script prints: notes, the contents of LFS files, and then a git bundle. A hostile
//! guest may have written all of that output.

use std::{mem::discriminant, path::Path};

use paddock_protocol::run::saved::{OTHER_REFS, WORK_REF, is_other_name};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::{
    error::{Result, RunError},
    workflows::runs::progress::Note,
};

/// The limits on the LFS contents of one save.
pub const MAX_LFS_BYTES: u64 = 2 << 30;
pub const MAX_LFS_FILES: usize = 20_000;
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_NOTES_BYTES: u64 = 64 << 20;
/// The most notes of each kind. More would only be counted.
const MAX_NOTES: usize = 200;
const MAX_NOTE_CHARS: usize = 500;

pub struct Header {
    pub work: Option<String>,
    pub others: Vec<(String, String)>,
    /// Where the pack starts.
    pub length: u64,
}

/// What comes before the contents and the bundle.
#[derive(Default)]
pub struct Manifest {
    pub notes: Vec<Note>,
    /// In the order of their contents.
    pub lfs_files: Vec<LfsFile>,
    /// Where the contents start.
    pub length: u64,
}

#[derive(Clone)]
pub struct LfsFile {
    pub oid: [u8; 32],
    pub size: u64,
    pub path: String,
    pub is_in_result: bool,
}

impl Manifest {
    pub fn lfs_bytes(&self) -> u64 {
        self.lfs_files.iter().map(|file| file.size).sum()
    }

    pub fn add_note(&mut self, note: Note) {
        let alike = self.notes.iter().filter(|it| discriminant(*it) == discriminant(&note));
        if alike.count() < MAX_NOTES && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

pub fn commit_id(text: &str) -> Result<String> {
    let is_id = text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_id
        .then(|| text.to_owned())
        .ok_or_else(|| RunError::step_failed("git gave no SHA-1 commit id"))
}

pub async fn read_header(bundle: &Path) -> Result<Header> {
    let mut reader = BufReader::new(tokio::fs::File::open(bundle).await?.take(MAX_HEADER_BYTES));
    let mut header = Header { work: None, others: Vec::new(), length: 0 };
    let mut line = Vec::new();
    while line != b"\n" {
        line.clear();
        if reader.read_until(b'\n', &mut line).await? == 0
            || (header.length == 0 && line != b"# v2 git bundle\n")
        {
            return Err(RunError::step_failed("what git printed is not a bundle"));
        }
        header.length += line.len() as u64;
        let text = String::from_utf8_lossy(line.trim_ascii_end());
        let Some((id, name)) = text.split_once(' ') else { continue };
        if let Some(name) = name.strip_prefix(OTHER_REFS).filter(|name| is_other_name(name)) {
            header.others.push((name.to_owned(), commit_id(id)?));
        } else if name == WORK_REF && header.work.replace(commit_id(id)?).is_some() {
            return Err(RunError::step_failed("the bundle names its work twice"));
        }
    }
    Ok(header)
}

pub async fn read(output: &Path) -> Result<Manifest> {
    let mut reader = BufReader::new(tokio::fs::File::open(output).await?.take(MAX_NOTES_BYTES));
    let unreadable = || RunError::step_failed("the save's notes cannot be read");
    let mut manifest = Manifest::default();
    let mut lfs_room = MAX_LFS_BYTES;
    loop {
        let mut entry = Vec::new();
        manifest.length += reader.read_until(0, &mut entry).await? as u64;
        let entry = String::from_utf8_lossy(entry.strip_suffix(&[0]).ok_or_else(unreadable)?);
        if entry.is_empty() {
            return Ok(manifest);
        } else if let Some(text) = entry.strip_prefix("lfs ") {
            let file = parse_lfs_file(text).filter(|_| manifest.lfs_files.len() < MAX_LFS_FILES);
            let file = file.ok_or_else(unreadable)?;
            lfs_room = lfs_room.checked_sub(file.size).ok_or_else(unreadable)?;
            manifest.lfs_files.push(file);
        } else {
            manifest.add_note(parse_note(&entry).ok_or_else(unreadable)?);
        }
    }
}

fn parse_lfs_file(text: &str) -> Option<LfsFile> {
    let [part, oid, size, path] = Vec::from_iter(text.splitn(4, ' ')).try_into().ok()?;
    Some(LfsFile {
        oid: hex::FromHex::from_hex(oid).ok()?,
        size: size.parse().ok()?,
        path: path.chars().take(MAX_NOTE_CHARS).collect(),
        is_in_result: part == "result",
    })
}

fn parse_note(entry: &str) -> Option<Note> {
    let (kind, text) = entry.split_once(' ').unwrap_or((entry, ""));
    let text = text.chars().take(MAX_NOTE_CHARS).collect();
    Some(match kind {
        "candidate" => Note::Candidate(text),
        "unfinished" => Note::Unfinished(text),
        "elsewhere" => Note::Elsewhere(text),
        "stashed" => Note::Stashed,
        "unrelated" => Note::Unrelated,
        "history_lost" => Note::HistoryLost,
        "unsaved" => Note::Unsaved(text),
        "hook" => Note::HookSkipped(text),
        "mixed" => Note::Mixed(text),
        "outside" => Note::Outside(text),
        _ => return None,
    })
}

/// The base commit in a record of the set-up.
pub fn recorded_base(record: &[u8]) -> Result<String> {
    let first = record.split(|byte| *byte == 0).next().and_then(|it| it.strip_prefix(b"base "));
    commit_id(&String::from_utf8_lossy(first.unwrap_or_default()))
}

/// The paths that the set-up made or changed.
pub fn recorded_files(record: &[u8]) -> impl Iterator<Item = &[u8]> {
    let made = record.split(|byte| *byte == 0).filter(|entry| entry.starts_with(b"made "));
    made.filter_map(|entry| entry.splitn(2, |byte| *byte == b'\t').nth(1))
}
