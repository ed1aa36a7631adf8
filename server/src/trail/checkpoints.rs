//! Signing trails as they grow: the `event_checkpoints` table.

use paddock_trust::chain::{Claim, Occasion, Signed};
use serde_json::Value;
use sqlx::PgConnection;
use uuid::Uuid;

use super::heads;
use crate::{error::Result, platform::app::App};

/// Signs the newest hash of each trail that has grown.
pub async fn sign_heads(app: &App) -> Result<()> {
    let heads =
        sqlx::query!("select session_id, seq, hash from event_heads where seq > signed_seq");
    let heads = heads.fetch_all(&app.db).await?;
    if heads.is_empty() {
        return Ok(());
    }
    let key = app.keys.signing.audit()?.current;
    let sign = heads.into_iter().map(|head| {
        let Signed { seq, time, signature } = key.sign(&Claim {
            trail: head.session_id,
            seq: head.seq,
            hash: &head.hash,
            occasion: Occasion::Checkpoint,
        });
        (head.session_id, seq, time, signature, head.hash)
    });
    let (trails, seqs, times, signatures, hashes): (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
        sign.collect();
    let mut tx = app.db.begin().await?;
    // A sink follows the checkpoints by id, so they must commit in that order.
    heads::take_turn(&mut tx).await?;
    sqlx::query!(
        "insert into event_checkpoints (session_id, seq, time, signature, hash)
         select * from unnest($1::uuid[], $2::bigint[], $3::timestamptz[], $4::bytea[], $5::bytea[])
         on conflict do nothing",
        &trails,
        &seqs,
        &times,
        &signatures,
        &hashes,
    )
    .execute(&mut *tx)
    .await?;
    heads::note_signed(&mut tx, &trails, &seqs).await?;
    Ok(tx.commit().await?)
}

/// Removes the checkpoints that each of these signatures takes the place of.
pub async fn remove_up_to(
    tx: &mut PgConnection,
    trails: &[Uuid],
    signatures: &[Value],
) -> Result<()> {
    sqlx::query!(
        "delete from event_checkpoints using unnest($1::uuid[], $2::jsonb[]) as ends (trail, signed)
         where session_id = trail and seq <= (signed ->> 'seq')::bigint",
        trails,
        signatures,
    )
    .execute(tx)
    .await?;
    Ok(())
}
