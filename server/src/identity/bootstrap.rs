//! The first admin, who is made by whoever can reach the database.

use paddock_protocol::{api::Role, event::Action};
use sqlx::PgPool;

use super::{
    api_keys::{self, NewKey},
    members, teams, users,
};
use crate::{error::Result, trail};

/// Makes a new API key for the user `admin`, and on an empty database that user and its team.
pub async fn admin_key(db: &PgPool) -> Result<String> {
    let mut tx = db.begin().await?;
    let admin = users::ensure_first_admin(&mut tx).await?;
    if let Some(team) = teams::create_default(&mut tx).await? {
        members::save_role(&mut tx, team, admin, Role::Owner).await?;
    }
    let key =
        api_keys::insert(&mut tx, admin, NewKey { name: "console", ..NewKey::default() }).await?;
    let action = Action::new("console", "token.create", Some("console for admin".to_owned()));
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    Ok(key.secret.unwrap_or_default())
}
