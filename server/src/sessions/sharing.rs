//! Making a session private, and sharing it with its team.

use paddock_protocol::SessionId;
use sqlx::{PgConnection, PgPool};

use super::{intent, store::rows};
use crate::{
    error::{Result, SecretError},
    platform::changes::{Change, announce},
};

pub async fn set_private(db: &PgPool, actor: &str, id: SessionId, private: bool) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, id).await?;
    if !private && stored.has_personal_secret {
        let name = &stored.session.name;
        return Err(SecretError::Personal(format!("{name} holds a personal secret, and so stays private. Run `paddock secret revoke {name} SECRET` first")).into());
    }
    rows::set_private(&mut tx, id, private).await?;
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

/// Makes a locked session private if it has just been granted a personal secret. Whoever else is inside is put out.
pub async fn follow_secrets(tx: &mut PgConnection, id: SessionId) -> Result<()> {
    let is_personal = sqlx::query_scalar!(
        r#"select exists (select from session_access, secrets
                          where session_id = $1 and is_personal and access -> 'secrets' ? id::text) as "it!""#,
        id.0
    );
    if is_personal.fetch_one(&mut *tx).await? {
        rows::set_private(tx, id, true).await?;
        announce(tx, Change::Access).await?;
    }
    Ok(())
}
