//! Sends spooled events to the server, and removes a segment once the whole segment is stored.
//!
//! The position is not saved. A new link starts each segment from its beginning, and the server
//! drops the events that it already has.

use std::{
    collections::HashMap,
    fs,
    os::{fd::OwnedFd, unix::fs::FileExt},
    path::PathBuf,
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

pub async fn ship<S>(
    folders: &[PathBuf],
    mut server: Messages<S, BatchStored, EventBatch>,
) -> Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let changes = watch(folders)?;
    let mut shipped: HashMap<SpoolId, u64> = HashMap::new();
    let mut next_mark = Instant::now();
    loop {
        let began = Utc::now();
        let mut idle = true;
        let mut has_read_all = true;
        // A batch from each spool in turn, so that a flood in one does not hold up the other spool.
        for folder in folders {
            let segments = segments(folder)?;
            let Some(oldest) = segments.first() else { continue };
            let offset = shipped.entry(oldest.id).or_default();
            let is_finished = segments.len() > 1;
            let start = *offset;
            let batch = read_batch(oldest, offset, is_finished)?;
            // A batch ends with a whole line, and no line is as long as half a batch.
            has_read_all &= !is_finished && *offset - start < BATCH_BYTES as u64 / 2;
            if let Some(batch) = batch {
                server.send(batch).await?;
                // Any answer means that the batch is stored, also a newer server's that cannot be
                // read.
                let _answer = server.next().await.context("the server left")??;
                idle = false;
            } else if is_finished {
                fs::remove_file(&oldest.path)?;
                shipped.remove(&oldest.id);
                idle = false;
            }
        }
        if has_read_all && Instant::now() >= next_mark {
            let spool = SpoolId(Uuid::nil());
            server
                .send(EventBatch { spool, events: Vec::new(), complete_until: Some(began) })
                .await?;
            let _answer = server.next().await.context("the server left")??;
            next_mark = Instant::now() + MARK_INTERVAL;
        }
        if idle {
            tokio::select! {
                () = sleep_until(next_mark) => {}
                ready = changes.readable() => {
                    let mut ready = ready?;
                    while rustix::io::read(&changes, &mut [0; 4096][..]).is_ok() {}
                    ready.clear_ready();
                }
                _ = server.next() => return Ok(()),
            }
        }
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
        host_link::HostEvent,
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
    async fn half_a_line_is_damage_only_once_its_segment_is_finished() {
        let tear = |bytes: Vec<u8>| bytes[..bytes.len() - 9].to_vec();
        assert_eq!(ship_after(tear, false), [true]);
        assert_eq!(ship_after(tear, true), [true, false]);
    }
}
