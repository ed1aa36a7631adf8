//! A build's output, in Postgres, so that any server can stream it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use paddock_protocol::{
    BuildId,
    api::{BuildLog, BuildState, User},
};
use paddock_text::encoding::decodable_len;
use sqlx::PgPool;

use super::lifecycle;
use crate::{
    error::{Error, Result},
    identity::authorization::{self, Action},
    platform::{
        app::App,
        changes::{Change, LONG_POLL, announce},
    },
};

const MAX_BYTES: usize = 8 << 20;
/// What a row costs beyond its text, so that a step which drips bytes also runs into the limit.
const ROW_BYTES: usize = 64;
const PAGE_ROWS: i64 = 64;
/// Enough to reach back from a package manager's summary to the error that caused it.
const ENDING_BYTES: usize = 4096;

pub struct Log {
    db: PgPool,
    build: BuildId,
    used: AtomicUsize,
}

impl Log {
    pub fn new(db: PgPool, build: BuildId) -> Self {
        Self { db, build, used: AtomicUsize::new(0) }
    }

    /// Our own words, which are never cut.
    pub async fn say(&self, line: &str) -> Result<()> {
        self.append(&format!("==> {line}\n")).await
    }

    pub async fn output(&self, bytes: &[u8]) -> Result<()> {
        let before = self.used.fetch_add(bytes.len() + ROW_BYTES, Relaxed);
        if before + bytes.len() + ROW_BYTES <= MAX_BYTES {
            self.append(&String::from_utf8_lossy(bytes)).await
        } else if before <= MAX_BYTES {
            self.append("\n==> The steps' output is too long, and the rest of it is left out\n")
                .await
        } else {
            Ok(())
        }
    }

    async fn append(&self, text: &str) -> Result<()> {
        let mut tx = self.db.begin().await?;
        sqlx::query!(
            "insert into build_logs (build_id, text) select id, $2 from builds where id = $1",
            self.build.0,
            text.replace('\0', "\u{fffd}")
        )
        .execute(&mut *tx)
        .await?;
        announce(&mut tx, Change::Build(self.build)).await?;
        Ok(tx.commit().await?)
    }
}

/// One step's output on its way to the log. It arrives in pieces, cut at any byte.
pub struct StepOutput<'a> {
    log: &'a Log,
    unfinished: Vec<u8>,
    ending: Vec<u8>,
}

impl<'a> StepOutput<'a> {
    pub fn new(log: &'a Log) -> Self {
        Self { log, unfinished: Vec::new(), ending: Vec::new() }
    }

    pub async fn write(&mut self, piece: &[u8]) -> Result<()> {
        self.ending.extend_from_slice(piece);
        self.ending.drain(..self.ending.len().saturating_sub(ENDING_BYTES));
        let mut bytes = [&self.unfinished, piece].concat();
        self.unfinished = bytes.split_off(decodable_len(&bytes));
        self.log.output(&bytes).await
    }

    /// Returns the last that the step wrote, even where the log had no room for it.
    pub async fn finish(self) -> Result<String> {
        if !self.unfinished.is_empty() {
            self.log.output(&self.unfinished).await?;
        }
        Ok(String::from_utf8_lossy(&self.ending).into_owned())
    }
}

/// Waits a while for something after `cursor`, unless the build has ended.
pub async fn read(app: &App, user: &User, id: BuildId, cursor: i64) -> Result<BuildLog> {
    let missing =
        || Error::not_found("there is no such build. It may have been replaced by a newer one");
    let (mut changes, mut has_waited) =
        (app.changes.subscribe(move |change| change == Change::Build(id)), false);
    loop {
        let (build, team) = lifecycle::load(&app.db, id).await?.ok_or_else(missing)?;
        authorization::require(user, Action::View(team), missing)?;
        let rows = sqlx::query!(
            "select seq, text from build_logs where build_id = $1 and seq > $2 order by seq limit $3",
            id.0,
            cursor,
            PAGE_ROWS
        );
        let rows = rows.fetch_all(&app.db).await?;
        let is_building = build.state == BuildState::Building;
        if !rows.is_empty() || !is_building || has_waited {
            let has_more = is_building || rows.len() as i64 == PAGE_ROWS;
            let next_cursor = has_more.then(|| rows.last().map_or(cursor, |row| row.seq));
            return Ok(BuildLog {
                build,
                text: rows.into_iter().map(|row| row.text).collect(),
                next_cursor,
            });
        }
        let _ = tokio::time::timeout(LONG_POLL, changes.next()).await;
        has_waited = true;
    }
}
