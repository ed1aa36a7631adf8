//! Events on disk, until the server has stored them.
//!
//! A spool is a folder of segments named `NUMBER-ID.v1.jsonl`, with one event on each line. Only
//! the newest segment is written to, and every start of the writer begins a new segment. So an
//! offset in a segment is never reused, and a torn line can only be a segment's last.

mod line;
pub mod shipper;

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use paddock_protocol::{
    SessionId, SpoolId,
    event::{Detail, Gap, Source},
    host_link::HostEvent,
};
use tokio::sync::Notify;

use crate::{lock, platform::files};

const SEGMENT_BYTES: usize = 4 << 20;
const MAX_SEGMENTS: usize = 256;
const USUAL_LINE_BYTES: usize = 512;
/// The other segments are kept for what the host itself has seen.
const MAX_SEGMENTS_FOR_CLAIMS: usize = 224;
/// The most that a power cut can lose.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub struct Segment {
    pub path: PathBuf,
    number: u64,
    pub id: SpoolId,
}

/// A folder's segments, oldest first.
pub fn segments(folder: &Path) -> Result<Vec<Segment>> {
    let parse = |path: PathBuf| {
        let (number, id) =
            path.file_name()?.to_str()?.strip_suffix(".v1.jsonl")?.split_once('-')?;
        Some(Segment { number: number.parse().ok()?, id: id.parse().ok()?, path })
    };
    Ok(files::list(folder)?.into_iter().filter_map(parse).collect())
}

pub struct Spool {
    folder: PathBuf,
    writer: Mutex<Writer>,
    appended: Notify,
}

#[derive(Default)]
struct Writer {
    segment: Option<Arc<File>>,
    length: usize,
    /// Full segments that wait for their last sync.
    unsynced: Vec<Arc<File>>,
    /// The number of segments at the last count.
    count: usize,
    /// Events that found no room, for each session. Each count becomes a `gap` once there is room.
    lost: HashMap<SessionId, u64>,
}

impl Spool {
    pub fn open(folder: PathBuf) -> Result<Arc<Self>> {
        fs::create_dir_all(&folder)?;
        let spool = Arc::new(Self { folder, writer: Mutex::default(), appended: Notify::new() });
        tokio::spawn(spool.clone().keep_synced());
        Ok(spool)
    }

    /// Records something that the host saw just now.
    pub fn record(&self, session: SessionId, detail: Detail) {
        self.record_at(session, Utc::now(), detail);
    }

    pub fn record_at(&self, session: SessionId, time: DateTime<Utc>, detail: Detail) {
        if let Err(error) = self.append(&[from_host(session, time, detail)]) {
            let mut writer = lock(&self.writer);
            if writer.lost.is_empty() {
                tracing::error!("events are being lost: {error:#}");
            }
            *writer.lost.entry(session).or_default() += 1;
        }
    }

    /// Whether an event would be kept. What cannot be recorded is not allowed to happen.
    pub fn has_room(&self) -> bool {
        let mut writer = lock(&self.writer);
        if writer.lost.is_empty() {
            return self.segment(&mut writer).is_ok();
        }
        // A full disk still lets a new segment be made, so only a write can tell.
        drop(writer);
        self.append(&[]).is_ok()
    }

    /// Appends what a guest reports. After a refusal, the guest's log waits in the guest.
    pub fn append_claims(&self, events: &[HostEvent]) -> Result<()> {
        let mut writer = lock(&self.writer);
        if writer.count >= MAX_SEGMENTS_FOR_CLAIMS {
            writer.count = segments(&self.folder)?.len();
            ensure!(writer.count < MAX_SEGMENTS_FOR_CLAIMS, "the spool is nearly full");
        }
        drop(writer);
        self.append(events)
    }

    fn append(&self, events: &[HostEvent]) -> Result<()> {
        let mut lines = Vec::with_capacity(USUAL_LINE_BYTES);
        events.iter().try_for_each(|event| line::write(&mut lines, event))?;
        let mut writer = lock(&self.writer);
        let segment = self.segment(&mut writer)?;
        if !writer.lost.is_empty() {
            let mut gaps = Vec::new();
            writer.lost.iter().try_for_each(|lost| line::write(&mut gaps, &gap(lost)))?;
            lines.splice(..0, gaps);
        }
        // Until the write has succeeded, the segment may end in half a line.
        writer.segment = None;
        // The caller counts these events as lost or tries again, so half a line must not be a gap
        // too.
        (&*segment).write_all(&lines).inspect_err(|_| _ = segment.set_len(writer.length as u64))?;
        writer.segment = Some(segment);
        writer.length += lines.len();
        writer.lost.clear();
        self.appended.notify_one();
        Ok(())
    }

    fn segment(&self, writer: &mut Writer) -> Result<Arc<File>> {
        if let Some(segment) = &writer.segment
            && writer.length < SEGMENT_BYTES
        {
            return Ok(segment.clone());
        }
        writer.unsynced.extend(writer.segment.take());
        let existing = segments(&self.folder)?;
        ensure!(
            existing.len() < MAX_SEGMENTS,
            "the spool is full, as the server is not reading it"
        );
        let number = existing.last().map_or(0, |newest| newest.number + 1);
        let name = format!("{number:012}-{}.v1.jsonl", SpoolId::generate());
        let segment = Arc::new(File::create_new(self.folder.join(name))?);
        writer.segment = Some(segment.clone());
        writer.length = 0;
        writer.count = existing.len() + 1;
        Ok(segment)
    }

    async fn keep_synced(self: Arc<Self>) {
        loop {
            self.appended.notified().await;
            tokio::time::sleep(SYNC_INTERVAL).await;
            let spool = self.clone();
            let _ = tokio::task::spawn_blocking(move || spool.sync()).await;
        }
    }

    /// Waits for the disk without the lock, so that no writer waits too.
    fn sync(&self) {
        let mut writer = lock(&self.writer);
        let mut segments = std::mem::take(&mut writer.unsynced);
        segments.extend(writer.segment.clone());
        drop(writer);
        for segment in segments {
            if let Err(error) = segment.sync_data() {
                tracing::error!("cannot sync the spool: {error}");
            }
        }
    }
}

fn from_host(session: SessionId, time: DateTime<Utc>, detail: Detail) -> HostEvent {
    HostEvent { session, time, source: Source::Host, detail, mark: None }
}

fn gap((session, lost): (&SessionId, &u64)) -> HostEvent {
    let gap = Gap { reason: "the host's spool was full".to_owned(), lost: Some(*lost) };
    from_host(*session, Utc::now(), Detail::Gap(gap))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn guests_cannot_take_the_last_of_the_room() {
        let folder = tempfile::tempdir().unwrap();
        for number in 0..MAX_SEGMENTS_FOR_CLAIMS {
            fs::write(
                folder.path().join(format!("{number:012}-{}.v1.jsonl", SpoolId::generate())),
                "",
            )
            .unwrap();
        }
        let spool = Spool::open(folder.path().to_owned()).unwrap();
        assert!(spool.has_room() && spool.append_claims(&[]).is_err());
        segments(folder.path()).unwrap()[..2]
            .iter()
            .for_each(|shipped| fs::remove_file(&shipped.path).unwrap());
        spool.append_claims(&[]).unwrap();
    }

    #[tokio::test]
    async fn what_a_full_spool_lost_is_counted_in_a_gap() {
        let folder = tempfile::tempdir().unwrap();
        for number in 0..MAX_SEGMENTS {
            let name = format!("{number:012}-{}.v1.jsonl", SpoolId::generate());
            fs::write(folder.path().join(name), "").unwrap();
        }
        let spool = Spool::open(folder.path().to_owned()).unwrap();
        let session = SessionId::generate();
        let record = || spool.record(session, Detail::Gap(Gap { reason: "x".into(), lost: None }));
        record();
        record();
        assert!(!spool.has_room());

        fs::remove_file(&segments(folder.path()).unwrap()[0].path).unwrap();
        record();
        let newest =
            fs::read_to_string(segments(folder.path()).unwrap().pop().unwrap().path).unwrap();
        assert_eq!(newest.lines().count(), 2);
        assert!(newest.lines().next().unwrap().contains(r#""lost":2"#), "{newest}");
    }
}
