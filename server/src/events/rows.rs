//! Events in the binary format of `COPY`. They go in pieces, so Postgres stores one while we hash the next.

use bytes::BufMut;
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, postgres::PgCopyIn};
use uuid::Uuid;

use crate::error::Result;

const COPY: &str = "copy events (session_id, team_id, seq, time, source, kind, detail, hash) from stdin (format binary)";
/// The signature, no flags and no extension.
const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const JSONB_VERSION: u8 = 1;
/// Postgres counts from the year 2000.
const EPOCH_MICROS: i64 = 946_684_800_000_000;
const PIECE_BYTES: usize = 32 * 1024;

pub struct Row<'a> {
    pub session: Option<Uuid>,
    pub team: Option<Uuid>,
    pub seq: i64,
    pub time: DateTime<Utc>,
    pub source: &'a str,
    pub kind: &'a str,
    /// As JSON.
    pub detail: &'a str,
    pub hash: &'a [u8],
}

pub struct Rows<'a> {
    copy: PgCopyIn<&'a mut PgConnection>,
    piece: Vec<u8>,
}

impl<'a> Rows<'a> {
    pub async fn start(tx: &'a mut PgConnection) -> Result<Self> {
        Ok(Self { copy: tx.copy_in_raw(COPY).await?, piece: HEADER.to_vec() })
    }

    pub async fn push(&mut self, row: Row<'_>) -> Result<()> {
        let fields: [Option<&[u8]>; 8] = [
            row.session.as_ref().map(Uuid::as_ref),
            row.team.as_ref().map(Uuid::as_ref),
            Some(&row.seq.to_be_bytes()),
            Some(&(row.time.timestamp_micros() - EPOCH_MICROS).to_be_bytes()),
            Some(row.source.as_bytes()),
            Some(row.kind.as_bytes()),
            Some(&[&[JSONB_VERSION], row.detail.as_bytes()].concat()),
            Some(row.hash),
        ];
        self.piece.put_i16(fields.len() as i16);
        for field in fields {
            self.piece.put_i32(field.map_or(-1, |bytes| bytes.len() as i32));
            self.piece.put_slice(field.unwrap_or_default());
        }
        if self.piece.len() >= PIECE_BYTES {
            self.copy.send(&self.piece[..]).await?;
            self.piece.clear();
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<()> {
        self.piece.put_i16(-1);
        self.copy.send(self.piece).await?;
        Ok(self.copy.finish().await.map(drop)?)
    }
}
