//! Reading what the save script prints: notes, and then a git bundle. A hostile guest may have written
//! all of that output.

use std::path::Path;

use paddock_protocol::run::saved::{OTHER_REFS, WORK_REF, is_other_name};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::{
    error::{Result, RunError},
    workflows::runs::progress::Note,
};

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

/// Reads a save's notes, and also returns where the bundle starts.
pub async fn read_notes(output: &Path) -> Result<(Vec<Note>, u64)> {
    let mut reader = BufReader::new(tokio::fs::File::open(output).await?.take(MAX_NOTES_BYTES));
    let mut notes: Vec<Note> = Vec::new();
    let mut counts = std::collections::HashMap::new();
    let mut length = 0;
    loop {
        let mut entry = Vec::new();
        length += reader.read_until(0, &mut entry).await? as u64;
        let note = match entry.strip_suffix(&[0]) {
            Some([]) => return Ok((notes, length)),
            Some(entry) => parse_note(&String::from_utf8_lossy(entry)),
            None => None,
        };
        let note = note.ok_or_else(|| RunError::step_failed("the save's notes cannot be read"))?;
        let count = counts.entry(std::mem::discriminant(&note)).or_insert(0);
        if *count < MAX_NOTES && !notes.contains(&note) {
            *count += 1;
            notes.push(note);
        }
    }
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
