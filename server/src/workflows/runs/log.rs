//! A run's log. The log is in Postgres, so any server can stream it, and it outlives the run's session.

use std::ops::Range;

use paddock_protocol::{
    RunId,
    api::{RunLog, RunState},
    text::printable,
};
use paddock_text::transcript;
use sqlx::{PgConnection, PgPool};

use super::{
    run::{self, StoredRun},
    store,
};
use crate::{
    error::Result,
    platform::{
        app::App,
        changes::{Change, LONG_POLL, announce},
    },
};

/// How much of a log is kept. The end is kept, as it says how things went.
const KEPT_BYTES: i64 = 32 << 20;
const PAGE_BYTES: i64 = 1 << 20;
const TAIL_BYTES: i64 = 64 * 1024;
const LAST_LINES: usize = 12;
pub const HEADING: &str = "==> ";

pub fn heading(text: &str) -> String {
    format!("{HEADING}{text}\n")
}

pub async fn append(tx: &mut PgConnection, run: RunId, text: &str) -> Result<()> {
    let text = text.replace('\0', "\u{fffd}");
    let ends_at = store::lengthen_log(tx, run, text.len()).await?;
    sqlx::query!(
        "with old as (delete from run_logs where run_id = $1 and ends_at < $4)
         insert into run_logs select $1, $2, $3 where $3 <> ''",
        run.0,
        ends_at,
        text,
        ends_at - KEPT_BYTES,
    )
    .execute(&mut *tx)
    .await?;
    announce(tx, Change::RunLog(run)).await
}

/// Adds a line of Paddock's own, which is no heading since the same job's output may follow.
pub async fn note(tx: &mut PgConnection, run: RunId, text: &str) -> Result<()> {
    let line_break = if is_between_lines(tx, run).await? { "" } else { "\n" };
    append(tx, run, &format!("{line_break}paddock: {}\n", printable(text))).await
}

/// Adds a note unless that would split a line of a job's output. Returns whether the note was added.
pub async fn note_between_lines(tx: &mut PgConnection, run: RunId, text: &str) -> Result<bool> {
    let has_place = is_between_lines(tx, run).await?;
    if has_place {
        note(tx, run, text).await?;
    }
    Ok(has_place)
}

async fn is_between_lines(tx: &mut PgConnection, run: RunId) -> Result<bool> {
    let last = sqlx::query_scalar!(
        "select text from run_logs where run_id = $1 order by ends_at desc limit 1",
        run.0
    );
    Ok(last.fetch_optional(tx).await?.is_none_or(|text| text.ends_with('\n')))
}

/// `range` is the text's place in its job's output. Nothing is stored twice, whoever else is reading.
pub async fn append_output(
    db: &PgPool,
    run: &StoredRun,
    range: Range<i64>,
    text: &str,
) -> Result<()> {
    let mut tx = run.begin(db).await?;
    if !store::advance_job_offset(&mut tx, run, range).await? {
        return Err(run::superseded());
    }
    append(&mut tx, run.id, text).await?;
    Ok(tx.commit().await?)
}

/// With `follow`, waits a while for output after `cursor`.
pub async fn read(app: &App, id: RunId, cursor: i64, mut follow: bool) -> Result<RunLog> {
    let mut changes = app
        .changes
        .subscribe(move |change| [Change::Run(id), Change::RunLog(id)].contains(&change));
    loop {
        let has_ended = run::load(&app.db, id).await?.state == RunState::Ended;
        let rows = sqlx::query!(
            "select ends_at, text from run_logs
             where run_id = $1 and ends_at > $2
               and ends_at <= (select min(ends_at) from run_logs where run_id = $1 and ends_at > $2) + $3
             order by ends_at",
            id.0,
            cursor,
            PAGE_BYTES,
        )
        .fetch_all(&app.db)
        .await?;
        let Some((first, last)) = rows.first().zip(rows.last()) else {
            if has_ended || !std::mem::take(&mut follow) {
                return Ok(RunLog {
                    text: String::new(),
                    next_cursor: (!has_ended).then_some(cursor),
                });
            }
            let _ = tokio::time::timeout(LONG_POLL, changes.next()).await;
            continue;
        };
        let dropped = first.ends_at - first.text.len() as i64 - cursor;
        let note = if dropped > 0 {
            heading(&format!("{dropped} bytes of output are no longer kept"))
        } else {
            String::new()
        };
        return Ok(RunLog {
            next_cursor: Some(last.ends_at),
            text: rows.iter().fold(note, |text, row| text + &row.text),
        });
    }
}

pub async fn last_rows(db: &PgPool, run: RunId, bytes: i64) -> Result<Vec<String>> {
    let rows = sqlx::query_scalar!(
        "select text from run_logs where run_id = $1 and ends_at > (select log_bytes - $2 from runs where id = $1) order by ends_at",
        run.0,
        bytes
    );
    Ok(rows.fetch_all(db).await?)
}

/// The end of what the latest job printed.
pub async fn tail(db: &PgPool, run: RunId) -> Result<String> {
    tail_within(db, run, TAIL_BYTES).await
}

/// Like [`tail`], with about `bytes` at most.
pub async fn tail_within(db: &PgPool, run: RunId, bytes: i64) -> Result<String> {
    let rows = last_rows(db, run, bytes).await?;
    Ok(rows
        .rsplit(|row| row.starts_with(HEADING) && row.lines().count() == 1)
        .next()
        .unwrap_or_default()
        .concat())
}

pub fn last_lines(output: &str) -> String {
    let text =
        transcript::entries(output).iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
    let lines: Vec<String> =
        text.trim_end().lines().map(|line| line.chars().take(300).collect()).collect();
    lines[lines.len().saturating_sub(LAST_LINES)..].join("\n")
}
