//! Sends spooled events to the server, and removes a segment once the whole segment is stored.
//!
//! The position is not saved. A new link starts each segment from its beginning, and the server
//! drops the events that it already has.

use std::{
    collections::{HashMap, VecDeque},
    fs,
    os::{fd::OwnedFd, unix::fs::FileExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use chrono::Utc;
use futures_util::{SinkExt, StreamExt};
use paddock_protocol::{
    SpoolId,
    host_link::{BatchStored, EventBatch, Messages},
};
use rustix::fs::inotify;
use serde_json::value::RawValue;
use tokio::{
    io::{AsyncRead, AsyncWrite, unix::AsyncFd},
    sync::Notify,
    time::{Instant, sleep_until},
};
use uuid::Uuid;

use super::{Segment, line, segments};
use crate::platform::{jail::open_in_jail, sys};

/// Longer than any one event, even with every byte escaped.
const BATCH_BYTES: usize = 2 << 20;
/// How often the server is told up to when it has every event. A run's report warns if this mark
/// lags.
const MARK_INTERVAL: Duration = Duration::from_secs(1);

/// Marks go on for this long after an event or a server's request. So an idle host costs its server nothing.
const MARKING_TIME: Duration = Duration::from_secs(60);
/// The server parses one batch while it stores another.
const MAX_UNANSWERED: usize = 3;

pub async fn ship<S>(
    folders: &[PathBuf],
    marks_wanted: &Notify,
    server: Messages<S, BatchStored, EventBatch>,
) -> Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let changes = watch(folders)?;
    let mut shipper = Shipper { server, offsets: HashMap::new(), unanswered: VecDeque::new() };
    let mut marks = Marks::starting(Instant::now());
    loop {
        let began = Utc::now();
        let mut backlog = Backlog::None;
        // A batch from each spool in turn, so that a flood in one does not hold up the other spool.
        for folder in folders {
            backlog = backlog.max(shipper.ship_one_batch(folder).await?);
        }
        if backlog != Backlog::None {
            marks.keep_up(Instant::now());
        }
        if backlog != Backlog::Left && marks.take_due(Instant::now()) {
            let spool = SpoolId(Uuid::nil());
            shipper
                .send(EventBatch { spool, events: Vec::new(), complete_until: Some(began) })
                .await?;
        }
        if backlog != Backlog::Left {
            // Meanwhile further events gather into one batch.
            shipper.await_answers(0).await?;
        }
        if backlog == Backlog::None {
            tokio::select! {
                () = sleep_until(marks.next), if marks.next < marks.end => {}
                () = marks_wanted.notified() => marks.keep_up(Instant::now()),
                ready = changes.readable() => {
                    let mut ready = ready?;
                    while rustix::io::read(&changes, &mut [0; 4096][..]).is_ok() {}
                    ready.clear_ready();
                }
                _ = shipper.server.next() => return Ok(()),
            }
        }
    }
}

/// When the server is told up to when it has every event.
struct Marks {
    next: Instant,
    end: Instant,
}

impl Marks {
    fn starting(now: Instant) -> Self {
        Self { next: now, end: now + MARKING_TIME }
    }

    fn keep_up(&mut self, now: Instant) {
        self.end = now + MARKING_TIME;
    }

    fn take_due(&mut self, now: Instant) -> bool {
        let is_due = self.next <= now && self.next < self.end;
        if is_due {
            self.next = now + MARK_INTERVAL;
        }
        is_due
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Backlog {
    None,
    /// All that there was has been sent.
    Sent,
    Left,
}

struct Shipper<S> {
    server: Messages<S, BatchStored, EventBatch>,
    /// How much of each segment has been sent.
    offsets: HashMap<SpoolId, u64>,
    /// For each batch that the server has not answered, the segments that the answer lets us remove.
    unanswered: VecDeque<Vec<Segment>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Shipper<S> {
    async fn ship_one_batch(&mut self, folder: &Path) -> Result<Backlog> {
        let is_sent =
            |segment: &Segment| self.unanswered.iter().flatten().any(|it| it.id == segment.id);
        let mut unsent = segments(folder)?.into_iter().filter(|segment| !is_sent(segment));
        let Some(oldest) = unsent.next() else { return Ok(Backlog::None) };
        let is_finished = unsent.next().is_some();
        let offset = self.offsets.entry(oldest.id).or_default();
        let start = *offset;
        let batch = read_batch(&oldest, offset, is_finished)?;
        // A batch ends with a whole line, and no line is as long as half a batch.
        let has_more = is_finished || *offset - start >= BATCH_BYTES as u64 / 2;
        match (batch, self.unanswered.back_mut()) {
            (Some(batch), _) => self.send(batch).await?,
            (None, _) if !is_finished => return Ok(Backlog::None),
            (None, Some(removable)) => removable.push(oldest),
            (None, None) => self.remove(&oldest)?,
        }
        Ok(if has_more { Backlog::Left } else { Backlog::Sent })
    }

    async fn send(&mut self, batch: EventBatch) -> Result<()> {
        self.await_answers(MAX_UNANSWERED - 1).await?;
        self.unanswered.push_back(Vec::new());
        Ok(self.server.send(batch).await?)
    }

    async fn await_answers(&mut self, left: usize) -> Result<()> {
        while self.unanswered.len() > left {
            // Any answer means that the batch is stored, also a newer server's that cannot be read.
            let _answer = self.server.next().await.context("the server left")??;
            for segment in self.unanswered.pop_front().unwrap_or_default() {
                self.remove(&segment)?;
            }
        }
        Ok(())
    }

    fn remove(&mut self, segment: &Segment) -> Result<()> {
        self.offsets.remove(&segment.id);
        Ok(fs::remove_file(&segment.path)?)
    }
}

fn watch(folders: &[PathBuf]) -> Result<AsyncFd<OwnedFd>> {
    let changes = inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC)?;
    for folder in folders {
        inotify::add_watch(&changes, folder, inotify::WatchFlags::MODIFY)?;
    }
    Ok(sys::readable(changes)?)
}

/// Reads the whole lines after `offset`, and advances `offset`. Half a line at the end of a segment
/// that `is_finished` will never be completed, and counts as damaged.
fn read_batch(
    segment: &Segment,
    offset: &mut u64,
    is_finished: bool,
) -> Result<Option<EventBatch>> {
    let file = open_in_jail(&segment.path)?;
    let unread = file.metadata()?.len().saturating_sub(*offset);
    let mut bytes = vec![0; BATCH_BYTES.min(unread as usize)];
    // The writer takes back a write that failed, so the file may have become shorter.
    let length = file.read_at(&mut bytes, *offset)?;
    bytes.truncate(length);
    let has_reached_end = is_finished && length as u64 == unread;
    let start = *offset;
    let mut events = Vec::new();
    for line in bytes.split_inclusive(|byte| *byte == b'\n') {
        if line.ends_with(b"\n") || line.len() == BATCH_BYTES || has_reached_end {
            *offset += line.len() as u64;
            // The server records a gap for whatever is not an event.
            let event = line::read(line).unwrap_or_else(|error| {
                tracing::error!("{} has a damaged line: {error}", segment.path.display());
                RawValue::NULL.to_owned()
            });
            events.push((*offset as i64, event));
        }
    }
    Ok((*offset > start).then_some(EventBatch { spool: segment.id, events, complete_until: None }))
}

#[cfg(test)]
mod tests {

    use paddock_protocol::{
        SessionId,
        event::{Detail, Gap},
        host_link::{HostEvent, messages},
    };

    use super::*;
    use crate::spool::Spool;

    /// Spools two events, edits the segment, and returns which of the shipped lines are events.
    fn ship_after(edit: impl Fn(Vec<u8>) -> Vec<u8>, is_finished: bool) -> Vec<bool> {
        let folder = tempfile::tempdir().unwrap();
        let spool = Spool::open(folder.path().to_owned()).unwrap();
        for _ in 0..2 {
            spool
                .record(SessionId::generate(), Detail::Gap(Gap { reason: "x".into(), lost: None }));
        }
        let segment = segments(folder.path()).unwrap().remove(0);
        fs::write(&segment.path, edit(fs::read(&segment.path).unwrap())).unwrap();
        let batch = read_batch(&segment, &mut 0, is_finished).unwrap().unwrap();
        let is_event = |json: &RawValue| serde_json::from_str::<HostEvent>(json.get()).is_ok();
        batch.events.iter().map(|(_, json)| is_event(json)).collect()
    }

    #[tokio::test]
    async fn damage_is_shipped_as_such_also_where_it_leaves_valid_json() {
        assert_eq!(ship_after(|bytes| bytes, true), [true, true]);
        for (from, to) in [(r#""x""#, r#""y""#), ("{", "\0"), (r#""gap""#, "")] {
            let edit = |bytes| String::from_utf8(bytes).unwrap().replacen(from, to, 1).into_bytes();
            assert_eq!(ship_after(edit, false), [false, true], "{from}");
        }
    }

    #[tokio::test]
    async fn batches_are_sent_ahead_and_a_segment_stays_until_its_batches_are_answered() {
        let folder = tempfile::tempdir().unwrap();
        for _ in 0..=MAX_UNANSWERED {
            let spool = Spool::open(folder.path().to_owned()).unwrap();
            spool
                .record(SessionId::generate(), Detail::Gap(Gap { reason: "x".into(), lost: None }));
        }
        let left = || segments(folder.path()).unwrap().len();
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let mut server = messages::<_, EventBatch, BatchStored>(theirs);
        let folders = [folder.path().to_owned()];
        tokio::spawn(async move { ship(&folders, &Notify::new(), messages(ours)).await });
        for _ in 0..MAX_UNANSWERED {
            assert_eq!(server.next().await.unwrap().unwrap().unwrap().events.len(), 1);
        }
        assert_eq!(left(), MAX_UNANSWERED + 1);

        server.send(BatchStored {}).await.unwrap();
        assert_eq!(server.next().await.unwrap().unwrap().unwrap().events.len(), 1);
        assert_eq!(left(), MAX_UNANSWERED);
    }

    #[test]
    fn marks_come_every_second_for_a_minute_after_they_are_wanted() {
        let start = Instant::now();
        let mut marks = Marks::starting(start);
        let seconds = (0..400).filter(|second| {
            let now = start + Duration::from_secs(*second);
            if *second == 200 {
                marks.keep_up(now);
            }
            marks.take_due(now) && !marks.take_due(now)
        });
        assert_eq!(Vec::from_iter(seconds), Vec::from_iter((0..60).chain(200..260)));
    }

    #[tokio::test]
    async fn half_a_line_is_damage_only_once_its_segment_is_finished() {
        let tear = |bytes: Vec<u8>| bytes[..bytes.len() - 9].to_vec();
        assert_eq!(ship_after(tear, false), [true]);
        assert_eq!(ship_after(tear, true), [true, false]);
    }
}
