//! Credentials that came from a backup. Any of them may have been revoked since, so all wait for an admin.

use paddock_protocol::{
    api::{RestoredKeys, User},
    event::Action,
};
use sqlx::{PgConnection, PgExecutor, PgPool};

use crate::{
    error::{Error, Result},
    trail,
};

pub fn refusal() -> Error {
    Error::unauthenticated(
        "the server was restored from a backup, and older credentials wait for an admin to run `paddock adopt --keys` with the key that the restore printed",
    )
}

/// One-time codes and tokens are dropped, since they may have been used.
pub async fn suspend(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!(
        "with codes as (delete from sign_in_codes), tokens as (delete from enrolment_tokens),
              api as (update api_keys set is_restored = true), ssh as (update ssh_keys set is_restored = true)
         update users set is_restored = true"
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn list(db: impl PgExecutor<'_>) -> Result<RestoredKeys> {
    let users = sqlx::query_scalar!(
        "select name from users where is_restored and removed_at is null order by name"
    );
    Ok(RestoredKeys { users: users.fetch_all(db).await? })
}

pub async fn adopt(db: &PgPool, admin: &User) -> Result<RestoredKeys> {
    let mut tx = db.begin().await?;
    let adopted = list(&mut *tx).await?;
    sqlx::query!(
        "with api as (update api_keys set is_restored = false where is_restored),
              ssh as (update ssh_keys set is_restored = false where is_restored)
         update users set is_restored = false where is_restored"
    )
    .execute(&mut *tx)
    .await?;
    let action = Action::new(&admin.name, "keys.adopt", Some(adopted.users.join(" ")));
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    Ok(adopted)
}
