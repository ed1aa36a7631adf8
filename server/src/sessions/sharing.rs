//! Making a session private, and sharing it with its team.

use paddock_protocol::SessionId;
use sqlx::PgPool;

use super::{intent, store::rows};
use crate::{
    error::Result,
    platform::changes::{Change, announce},
};

pub async fn set_private(db: &PgPool, actor: &str, id: SessionId, private: bool) -> Result<()> {
    let mut tx = db.begin().await?;
    rows::set_private(&mut tx, id, private).await?;
    announce(&mut tx, Change::Access).await?;
    intent::record(
        &mut tx,
        actor,
        id,
        if private { "session.unshare" } else { "session.share" },
        None,
    )
    .await?;
    Ok(tx.commit().await?)
}
