//! The two ends of each trail: the `event_heads` table. A writer holds the locks of its trails' rows.
//!
//! A transaction of the server's own may come back for further trails, in any order. So that no two deadlock, only
//! the transaction that has the *turn* may wait for a row, or make one. A host's batch knows all its trails at once.
//! It needs the turn only if one of them is busy, so a flood from one host holds up no other.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use paddock_protocol::{SessionId, event::Recording, host_link::LogMark};
use serde_json::Value;
use sqlx::{Executor, PgConnection};
use uuid::Uuid;

use crate::{
    error::Result,
    platform::changes::{Change, announce},
};

/// The key of the advisory lock that is the turn: "paddock" in ASCII.
const TURN: i64 = 0x0070_6164_646f_636b;

pub async fn take_turn(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("select pg_advisory_xact_lock($1)", TURN).execute(tx).await?;
    Ok(())
}

/// A trail that is being written to is left out, since it will be signed again anyway.
pub async fn note_signed(tx: &mut PgConnection, trails: &[Uuid], seqs: &[i64]) -> Result<()> {
    sqlx::query!(
        "update event_heads set signed_seq = greatest(signed_seq, signed.seq)
         from unnest($1::uuid[], $2::bigint[]) as signed (trail, seq)
         where session_id = trail
           and session_id in (select session_id from event_heads where session_id = any($1) for no key update skip locked)",
        trails,
        seqs,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Each signature and hash is of the last event that retention removes from that trail.
pub async fn note_pruned(
    tx: &mut PgConnection,
    trails: &[Uuid],
    signatures: &[Value],
    hashes: &[Vec<u8>],
) -> Result<()> {
    sqlx::query!(
        "update event_heads set pruned = signed, pruned_hash = ends.hash
         from unnest($1::uuid[], $2::jsonb[], $3::bytea[]) as ends (trail, signed, hash) where session_id = trail",
        trails,
        signatures,
        hashes,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Returns the bytes of all the session's recordings, or `None` if this one is in the trail already.
pub async fn count_recording(
    tx: &mut PgConnection,
    session: SessionId,
    time: DateTime<Utc>,
    recording: &Recording,
) -> Result<Option<i64>> {
    let used = sqlx::query_scalar!(
        "update event_heads set recorded_bytes = recorded_bytes + $2
         where session_id = $1
           and not exists (select from events where session_id = $1 and time = $3 and detail ->> 'id' = $4)
         returning recorded_bytes",
        session.0, recording.bytes as i64, time, recording.id.to_string(),
    );
    Ok(used.fetch_optional(tx).await?)
}

#[derive(Default)]
pub struct Head {
    pub team: Option<Uuid>,
    pub team_name: Option<String>,
    pub owner: Option<String>,
    pub host: Option<String>,
    pub seq: i64,
    pub hash: Vec<u8>,
    pub gaps: i64,
    pub mark: Option<LogMark>,
}

pub async fn lock(tx: &mut PgConnection, trails: &[Uuid]) -> Result<HashMap<Uuid, Head>> {
    take_turn(tx).await?;
    load(tx, trails).await
}

/// Like [`lock`], for a transaction that locks no other trails before or after.
pub async fn lock_once(tx: &mut PgConnection, trails: &[Uuid]) -> Result<HashMap<Uuid, Head>> {
    tx.execute("savepoint heads").await?;
    let free = sqlx::query!(
        "select from event_heads where session_id = any($1) for no key update skip locked",
        trails
    );
    if free.execute(&mut *tx).await?.rows_affected() < trails.len() as u64 {
        tx.execute("rollback to heads").await?;
        take_turn(tx).await?;
    }
    load(tx, trails).await
}

async fn load(tx: &mut PgConnection, trails: &[Uuid]) -> Result<HashMap<Uuid, Head>> {
    let rows = sqlx::query!(
        r#"with locked as materialized (
               select * from event_heads where session_id = any((select $1::uuid[])::uuid[]) for no key update
           )
           select trail as "trail!", s.team_id as "team?", coalesce(seq, 0) as "seq!", coalesce(hash, '') as "hash!",
                  coalesce(gaps, 0) as "gaps!", guest_log, guest_offset,
                  (select name from teams where id = s.team_id) as team_name,
                  (select name from users where id = s.owner_id) as owner,
                  (select name from hosts join session_facts f on f.host_id = id where f.session_id = trail) as host
           from unnest((select $1::uuid[])) as trail left join sessions s on s.id = trail left join locked on session_id = trail"#,
        trails,
    );
    let heads = rows.fetch_all(tx).await?.into_iter().map(|row| {
        let mark = row.guest_log.zip(row.guest_offset).map(|(log, offset)| LogMark { log, offset });
        (
            row.trail,
            Head {
                team: row.team,
                team_name: row.team_name,
                owner: row.owner,
                host: row.host,
                seq: row.seq,
                hash: row.hash,
                gaps: row.gaps,
                mark,
            },
        )
    });
    Ok(heads.collect())
}

pub async fn save(tx: &mut PgConnection, heads: &HashMap<Uuid, Head>) -> Result<()> {
    let rows = heads.iter().map(|(trail, Head { seq, hash, gaps, mark, .. })| {
        let (log, offset) = mark.map(|mark| (mark.log, mark.offset)).unzip();
        serde_json::json!({
            "session_id": trail, "seq": seq, "hash": bytea(hash), "gaps": gaps,
            "guest_log": log, "guest_offset": offset,
        })
    });
    sqlx::query!(
        "insert into event_heads (session_id, seq, hash, gaps, guest_log, guest_offset)
         select session_id, seq, hash, gaps, guest_log, guest_offset
         from jsonb_populate_recordset(null::event_heads, $1)
         on conflict (session_id) do update
         set seq = excluded.seq, hash = excluded.hash, gaps = excluded.gaps,
             guest_log = excluded.guest_log, guest_offset = excluded.guest_offset",
        Value::Array(rows.collect()),
    )
    .execute(&mut *tx)
    .await?;
    announce(tx, Change::Events).await
}

fn bytea(bytes: &[u8]) -> String {
    format!("\\x{}", hex::encode(bytes))
}
