//! The `key_uses` table: when each API key and SSH key was last used, and from where.

use std::net::IpAddr;

use sqlx::PgPool;
use uuid::Uuid;

use crate::error::Result;

pub async fn note(db: &PgPool, key: Uuid, address: IpAddr) -> Result<()> {
    sqlx::query!(
        "insert into key_uses values ($1, now(), $2) on conflict (key_id) do update set used_at = now(), address = $2",
        key, address.to_string(),
    ).execute(db).await?;
    Ok(())
}

/// Forgets the keys that have been removed.
pub async fn prune(db: &PgPool) -> Result<()> {
    sqlx::query!("delete from key_uses where key_id not in (select id from api_keys union all select id from ssh_keys)").execute(db).await?;
    Ok(())
}
