//! Writes events to their table: the server's own by `insert`, and a host's batch in the binary format of
//! `COPY`.

use bytes::BufMut;
use chrono::{DateTime, Utc};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::error::Result;

const COPY: &str = "copy events (session_id, team_id, seq, time, source, kind, detail, hash) from stdin (format binary)";
/// The start of the binary format: the signature, no flags and no extension.
const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const JSONB_VERSION: u8 = 1;
/// Postgres counts from the year 2000.
const EPOCH_MICROS: i64 = 946_684_800_000_000;
/// Other tasks of this thread wait while one piece is hashed, so the pieces are small.
const PIECE_BYTES: usize = 8 * 1024;

pub struct Row {
    pub session: Option<Uuid>,
    pub team: Option<Uuid>,
    pub seq: i64,
    pub time: DateTime<Utc>,
    pub source: String,
    pub kind: String,
    /// The event's detail, as JSON.
    pub detail: String,
    pub hash: Vec<u8>,
}

impl Row {
    fn encode(&self, piece: &mut Vec<u8>) {
        let fields: [Option<&[u8]>; 8] = [
            self.session.as_ref().map(Uuid::as_ref),
            self.team.as_ref().map(Uuid::as_ref),
            Some(&self.seq.to_be_bytes()),
            Some(&(self.time.timestamp_micros() - EPOCH_MICROS).to_be_bytes()),
            Some(self.source.as_bytes()),
            Some(self.kind.as_bytes()),
            Some(&[&[JSONB_VERSION], self.detail.as_bytes()].concat()),
            Some(&self.hash),
        ];
        piece.put_i16(fields.len() as i16);
        for field in fields {
            piece.put_i32(field.map_or(-1, |bytes| bytes.len() as i32));
            piece.put_slice(field.unwrap_or_default());
        }
    }
}

pub async fn insert(tx: &mut PgConnection, rows: Vec<Row>) -> Result<()> {
    let columns = rows.into_iter().map(|row| {
        (row.session, row.team, row.seq, row.time, row.source, row.kind, row.detail, row.hash)
    });
    let (sessions, teams, seqs, times, sources, kinds, details, hashes): (
        Vec<_>,
        Vec<_>,
        Vec<_>,
        Vec<_>,
        Vec<_>,
        Vec<_>,
        Vec<_>,
        Vec<_>,
    ) = columns.collect();
    sqlx::query!(
        "insert into events (session_id, team_id, seq, time, source, kind, detail, hash)
         select * from unnest($1::uuid[], $2::uuid[], $3::bigint[], $4::timestamptz[], $5::text[], $6::text[],
                              $7::text[]::jsonb[], $8::bytea[])",
&sessions as _, &teams as _, &seqs, &times, &sources, &kinds, &details, &hashes,
).execute(tx).await?;
    Ok(())
}

/// Sends the rows in pieces, so that Postgres stores one piece while we hash the next.
///
/// **Never cancel this future.** sqlx does not count the answer to a `COPY` as pending. The connection
/// would go back to the pool one answer behind, and give each later query the answer to the query before.
pub async fn copy(tx: &mut PgConnection, rows: impl Iterator<Item = Result<Row>>) -> Result<()> {
    let mut copy = tx.copy_in_raw(COPY).await?;
    let mut piece = HEADER.to_vec();
    for row in rows {
        row?.encode(&mut piece);
        if piece.len() >= PIECE_BYTES {
            copy.send(&piece[..]).await?;
            piece.clear();
            tokio::task::yield_now().await;
        }
    }
    piece.put_i16(-1);
    copy.send(piece).await?;
    Ok(copy.finish().await.map(drop)?)
}
