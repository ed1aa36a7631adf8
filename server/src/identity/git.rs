//! The name and address on a user's commits.

use paddock_protocol::{
    UserId,
    api::{CommitIdentity, SetCommitIdentity, User},
    event,
    git_identity::{parse_email, parse_name},
};
use sqlx::PgPool;

use super::{
    authorization::{self, Action},
    users,
};
use crate::{
    error::{Error, RequestError, Result},
    trail,
};

/// What the user has not set comes from their account.
pub async fn load(db: &PgPool, user: UserId) -> Result<CommitIdentity> {
    let row =
        sqlx::query!("select name, email, git_name, git_email from users where id = $1", user.0);
    let row = row.fetch_one(db).await?;
    Ok(CommitIdentity {
        is_name_set: row.git_name.is_some(),
        is_email_set: row.git_email.is_some(),
        name: row.git_name.unwrap_or_else(|| row.name.clone()),
        email: (row.git_email.or(row.email))
            .unwrap_or_else(|| format!("{}@paddock.invalid", row.name)),
        user: row.name,
    })
}

/// With no `change`, goes back to the account's name and address.
pub async fn set(db: &PgPool, user: &User, change: Option<SetCommitIdentity>) -> Result<()> {
    authorization::require(user, Action::ManageCredentials(user.id), || {
        RequestError::NoRoute.into()
    })?;
    let keeps_rest = change.is_some();
    let SetCommitIdentity { name, email } = change.unwrap_or_default();
    let name = name.as_deref().map(parse_name).transpose().map_err(Error::invalid)?;
    let email = email.as_deref().map(parse_email).transpose().map_err(Error::invalid)?;
    let mut tx = db.begin().await?;
    let (name, email) = users::save_git_identity(&mut tx, user.id, name, email, keeps_rest).await?;
    let detail = format!("{} <{}>", name.unwrap_or_default(), email.unwrap_or_default());
    let action = event::Action::new(&user.name, "user.git_identity", keeps_rest.then_some(detail));
    trail::administration(&mut tx, None, action).await?;
    Ok(tx.commit().await?)
}
