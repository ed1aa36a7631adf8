//! Sends spooled events to the server, and removes a segment once all of it is stored.
//!
//! The position is not saved. A new link starts each segment from its beginning, and the server
//! drops what it already has.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::{fd::OwnedFd, unix::fs::FileExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use futures_util::{SinkExt, StreamExt};
use paddock_protocol::{
    SpoolId,
    host_link::{BatchStored, EventBatch, Messages},
};
use rustix::fs::{Mode, OFlags, inotify};
use serde_json::value::RawValue;
use tokio::io::{AsyncRead, AsyncWrite, unix::AsyncFd};

use super::spool::{Segment, segments};

/// Longer than any one event, even with every byte escaped.
const BATCH_BYTES: usize = 2 << 20;

pub async fn ship<S>(
    folders: &[PathBuf],
    mut server: Messages<S, BatchStored, EventBatch>,
) -> Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let changes = watch(folders)?;
    let mut shipped: HashMap<SpoolId, u64> = HashMap::new();
    loop {
        let mut idle = true;
        // A batch from each spool in turn, so that a flood in one does not hold up the other.
        for folder in folders {
            let segments = segments(folder)?;
            let Some(oldest) = segments.first() else { continue };
            let offset = shipped.entry(oldest.id).or_default();
            if let Some(batch) = read_batch(oldest, offset)? {
                server.send(batch).await?;
                // Whatever else a newer server's answer says, it says that the batch is stored.
                let _answer = server.next().await.context("the server left")??;
                idle = false;
            } else if segments.len() > 1 {
                fs::remove_file(&oldest.path)?;
                shipped.remove(&oldest.id);
                idle = false;
            }
        }
        if idle {
            tokio::select! {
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
    Ok(crate::sys::readable(changes)?)
}

/// Reads the whole lines after `offset`, and moves it past them.
fn read_batch(segment: &Segment, offset: &mut u64) -> Result<Option<EventBatch>> {
    let file = open_plain_file(&segment.path)?;
    let unread = file.metadata()?.len().saturating_sub(*offset);
    let mut bytes = vec![0; BATCH_BYTES.min(unread as usize)];
    file.read_exact_at(&mut bytes, *offset)?;
    let start = *offset;
    let mut events = Vec::new();
    for line in bytes.split_inclusive(|byte| *byte == b'\n') {
        if line.ends_with(b"\n") || line.len() == BATCH_BYTES {
            *offset += line.len() as u64;
            // The server records a gap for whatever is not an event.
            let event = serde_json::from_slice(line).unwrap_or_else(|error| {
                tracing::error!("{} has a damaged line: {error}", segment.path.display());
                RawValue::NULL.to_owned()
            });
            events.push((*offset as i64, event));
        }
    }
    Ok((*offset > start).then_some(EventBatch { spool: segment.id, events }))
}

/// The egress process owns its spool, and must not be able to aim root at some other file.
fn open_plain_file(path: &Path) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}
