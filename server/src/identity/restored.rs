//! Credentials that came from a backup. Any such credential may have been revoked since, so all of them
//! wait for an admin.

use paddock_protocol::{
    api::{RestoredKeys, User},
    event::Action,
};
use sqlx::{PgConnection, PgExecutor, PgPool};

use super::{api_keys, sign_in, ssh_keys, users};
use crate::{error::Result, trail};

/// Suspends every credential. One-time codes are dropped, since they may have been used.
pub async fn suspend(tx: &mut PgConnection) -> Result<()> {
    sign_in::remove_all_codes(tx).await?;
    set_all_suspended(tx, true).await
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
    set_all_suspended(&mut tx, false).await?;
    let action = Action::new(&admin.name, "keys.adopt", Some(adopted.users.join(" ")));
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    Ok(adopted)
}

async fn set_all_suspended(tx: &mut PgConnection, is_suspended: bool) -> Result<()> {
    api_keys::set_all_suspended(tx, is_suspended).await?;
    ssh_keys::set_all_suspended(tx, is_suspended).await?;
    users::set_all_suspended(tx, is_suspended).await
}
