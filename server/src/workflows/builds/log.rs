//! A build's output, in Postgres, so that any server can stream it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use paddock_protocol::{
    BuildId,
    api::{BuildLog, BuildState, User},
};
use sqlx::PgPool;

use crate::{
    catalog::templates::{builds, visibility},
    error::{Error, Result, TemplateError},
    identity::authorization::{self, Action},
    platform::{
        app::App,
        changes::{Change, LONG_POLL, announce},
        leases::Fence,
    },
};

const MAX_BYTES: usize = 8 << 20;
/// What a row costs beyond its text, so that a step which drips bytes also runs into the limit.
const ROW_BYTES: usize = 64;
const PAGE_ROWS: i64 = 64;

pub struct Log {
    db: PgPool,
    build: BuildId,
    fence: Fence,
    used: AtomicUsize,
}

impl Log {
    pub fn new(db: PgPool, build: BuildId, fence: Fence) -> Self {
        Self { db, build, fence, used: AtomicUsize::new(0) }
    }

    /// Appends a line of Paddock's own. Such lines do not count against the log's limit.
    pub async fn heading(&self, line: &str) -> Result<()> {
        self.append(&format!("==> {line}\n")).await
    }

    pub async fn output(&self, text: &str) -> Result<()> {
        let before = self.used.fetch_add(text.len() + ROW_BYTES, Relaxed);
        if before + text.len() + ROW_BYTES <= MAX_BYTES {
            self.append(text).await
        } else if before <= MAX_BYTES {
            self.append("\n==> The steps' output is too long, and the rest of it is left out\n")
                .await
        } else {
            Ok(())
        }
    }

    async fn append(&self, text: &str) -> Result<()> {
        let mut tx = self.fence.begin(&self.db).await?;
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

/// Waits a while for output after `cursor`, unless the build has ended.
pub async fn read(app: &App, user: &User, id: BuildId, cursor: i64) -> Result<BuildLog> {
    let (_, team) = builds::load(&app.db, id).await?.ok_or_else(missing)?;
    authorization::require(user, Action::View(team), missing)?;
    if visibility::hides_build(&app.db, user, team, id).await? {
        return Err(missing());
    }
    read_unchecked(app, id, cursor).await
}

fn missing() -> Error {
    TemplateError::BuildNotFound.into()
}

/// Like [`read`], for the system.
pub async fn read_unchecked(app: &App, id: BuildId, cursor: i64) -> Result<BuildLog> {
    let mut changes = app.changes.subscribe(move |change| change == Change::Build(id));
    let mut has_waited = false;
    loop {
        let (build, _) = builds::load(&app.db, id).await?.ok_or_else(missing)?;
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
