//! What terminals showed, as asciicast version 2. Keys that were typed are not recorded.
//!
//! A recording is written to a draft, which its writer keeps locked. The lock ends when the terminal is
//! left or the server dies. The draft's hash then goes into the trail, and the draft goes to the object
//! store.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
    sync::{Arc, Mutex, Once, PoisonError},
    time::{Duration, Instant},
};

use chrono::DateTime;
use paddock_protocol::{
    SessionId,
    event::{Detail, Gap, Recording},
    guest::TerminalSize,
};
use paddock_text::encoding::decodable_len;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{NewEvent, from_server, heads, store_one};
use crate::{
    error::Result,
    platform::{
        app::App,
        clock, objects,
        runner::{Round, failures},
    },
};

/// Past either of these limits, a new recording starts.
const MAX_BYTES: usize = 8 << 20;
const MAX_DURATION: Duration = Duration::from_secs(3600);
/// The most that one session's recordings may hold. A guest could otherwise fill the server's disk.
const QUOTA_BYTES: i64 = 256 << 20;

pub struct Recorder {
    app: Arc<App>,
    session: SessionId,
    actor: String,
    first_size: Option<TerminalSize>,
    draft: Mutex<Option<Draft>>,
    failure: Once,
}

struct Draft {
    file: File,
    started: Instant,
    bytes: usize,
    size: TerminalSize,
    /// The start of a character whose end has not come yet.
    partial: Vec<u8>,
}

impl Recorder {
    pub fn new(
        app: Arc<App>,
        session: SessionId,
        actor: String,
        first_size: Option<TerminalSize>,
    ) -> Self {
        Self { app, session, actor, first_size, draft: Mutex::default(), failure: Once::new() }
    }

    /// Does nothing for output that has no terminal.
    pub fn record(&self, resized: Option<TerminalSize>, output: &[u8]) {
        let Some(size) = resized.or(self.first_size) else { return };
        let mut slot = self.draft.lock().unwrap_or_else(PoisonError::into_inner);
        let current = slot
            .take()
            .filter(|draft| draft.bytes < MAX_BYTES && draft.started.elapsed() < MAX_DURATION);
        let written = current
            .map_or_else(|| self.start(size), Ok)
            .and_then(|mut draft| draft.write(size, output).map(|()| draft));
        *slot = written.inspect_err(|error| self.failure.call_once(|| self.record_gap(error))).ok();
    }

    fn record_gap(&self, error: &io::Error) {
        let app = self.app.clone();
        let session = self.session;
        let gap = Gap { reason: format!("a terminal could not be recorded: {error}"), lost: None };
        tokio::spawn(async move { super::record_now(&app.db, session, Detail::Gap(gap)).await });
    }

    fn start(&self, size: TerminalSize) -> io::Result<Draft> {
        let folder = self.app.objects.recording_drafts();
        let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
        draft.as_file().lock()?;
        // A client without a real terminal gives its size as 0.
        let [width, height] = [(size.columns, 80), (size.rows, 24)]
            .map(|(side, usual)| if side == 0 { usual } else { side });
        let header = json!({"version": 2, "width": width, "height": height, "timestamp": clock::now().timestamp(), "title": self.actor});
        writeln!(draft, "{header}")?;
        let file = draft.persist(folder.join(format!("{}.{}", self.session, Uuid::now_v7())))?;
        Ok(Draft { file, started: Instant::now(), bytes: 0, size, partial: Vec::new() })
    }
}

impl Draft {
    fn write(&mut self, size: TerminalSize, output: &[u8]) -> io::Result<()> {
        let at = self.started.elapsed().as_millis() as f64 / 1000.0;
        let mut lines = String::new();
        if std::mem::replace(&mut self.size, size) != size {
            lines = format!("{}\n", json!([at, "r", format!("{}x{}", size.columns, size.rows)]));
        }
        let mut bytes = [&self.partial, output].concat();
        self.partial = bytes.split_off(decodable_len(&bytes));
        lines += &format!("{}\n", json!([at, "o", String::from_utf8_lossy(&bytes)]));
        self.bytes += lines.len();
        self.file.write_all(lines.as_bytes())
    }
}

pub async fn seal_finished(round: Round) -> Result<()> {
    let app = &round.app;
    for entry in fs::read_dir(app.objects.recording_drafts())? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.split_once('.'));
        let Some((Ok(session), Ok(id))) = name.map(|(session, id)| (session.parse(), id.parse()))
        else {
            continue;
        };
        let sealed = match lock_finished(&path) {
            Ok(None) => continue,
            Ok(Some(_lock)) => seal(app, session, id, &path).await,
            Err(error) => Err(error.into()),
        };
        let subject = format!("recording {id} of session {session}");
        failures::record(&app.db, round.job.name, &subject, &sealed).await;
    }
    Ok(())
}

/// Locks a finished draft. Returns `None` while the draft is still being written.
fn lock_finished(path: &Path) -> io::Result<Option<File>> {
    let draft = File::open(path)?;
    if draft.try_lock().is_err() {
        return Ok(None);
    }
    draft.sync_all().map(|()| Some(draft))
}

/// Stores a draft, and records it in the trail. The draft is removed last, so a crash at any point is
/// mended by sealing again.
async fn seal(app: &App, session: SessionId, id: Uuid, draft: &Path) -> Result<()> {
    let cast = tokio::fs::read(draft).await?;
    let mut lines = cast
        .split(|byte| *byte == b'\n')
        .filter_map(|line| serde_json::from_slice::<Value>(line).ok());
    let header = lines.next().unwrap_or_default();
    let last = lines.next_back().unwrap_or_default();
    let time =
        DateTime::from_timestamp(header["timestamp"].as_i64().unwrap_or(0), 0).unwrap_or_default();
    let recording = Recording {
        id,
        actor: header["title"].as_str().unwrap_or_default().to_owned(),
        seconds: last[0].as_f64().unwrap_or(0.0).ceil() as u64,
        bytes: cast.len() as u64,
        sha256: hex::encode(Sha256::digest(&cast)),
    };

    let key = objects::recording(session, id);
    app.objects.put(&key, draft).await?;
    let mut tx = app.db.begin().await?;
    heads::take_turn(&mut tx).await?;
    let detail = match heads::count_recording(&mut tx, session, time, &recording).await? {
        None => None,
        Some(..=QUOTA_BYTES) => Some(Detail::Recording(recording)),
        Some(_) => Some(Detail::Gap(Gap {
            reason: "a terminal recording was dropped, as the session has 256M of them".to_owned(),
            lost: Some(1),
        })),
    };
    let is_dropped = matches!(detail, Some(Detail::Gap(_)));
    if let Some(detail) = detail {
        store_one(&mut tx, NewEvent { time, ..from_server(Some(session), detail) }).await?;
    }
    tx.commit().await?;
    if is_dropped {
        app.objects.remove(&key).await?;
    }
    Ok(fs::remove_file(draft)?)
}
