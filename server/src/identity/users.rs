//! Users: the `users` table.

use paddock_protocol::{
    Name, UserId,
    api::{CreateUser, Membership, Role, Scope, User, from_wire_name, wire_name},
    event,
};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{
    authorization::{self, Action},
    members, teams,
};
use crate::{
    error::{AccessError, Error, Result, UserError, if_taken},
    trail,
};

pub fn missing(name: &Name) -> Error {
    UserError::NotFound { name: name.to_string() }.into()
}

pub async fn load(db: &PgPool, id: UserId) -> Result<User> {
    let rows = sqlx::query!(
        r#"select u.name, u.admin, u.is_suspended, t.id as "team_id?", t.name as "team?", m.role as "role?"
           from users u
           left join memberships m on m.user_id = u.id
           left join teams t on t.id = m.team_id
           where u.id = $1 order by t.name"#,
        id.0
    )
    .fetch_all(db)
    .await?;
    let first = rows.first().ok_or(AccessError::UserRemoved)?;
    let mut user = User {
        id,
        name: first.name.clone(),
        admin: first.admin,
        teams: Vec::new(),
        scope: Scope::Full,
        suspended: first.is_suspended,
        key: None,
    };
    for row in rows {
        if let (Some(team_id), Some(team), Some(role)) = (row.team_id, row.team, row.role) {
            user.teams.push(Membership {
                team_id: team_id.into(),
                team,
                role: from_wire_name(&role)?,
            });
        }
    }
    Ok(user)
}

pub async fn find(db: &PgPool, name: &Name) -> Result<UserId> {
    let id = sqlx::query_scalar!(
        "select id from users where name = $1 and removed_at is null",
        name.as_str()
    )
    .fetch_optional(db)
    .await?;
    id.map(UserId).ok_or_else(|| missing(name))
}

pub async fn list(db: &PgPool, admin: &User, after: Option<Uuid>, limit: i64) -> Result<Vec<User>> {
    authorization::require_inspector(admin)?;
    let ids = sqlx::query_scalar!(
        "select id from users where removed_at is null and ($1::uuid is null or id > $1)
         order by id limit $2",
        after,
        limit,
    );
    let mut users = Vec::new();
    for id in ids.fetch_all(db).await? {
        users.push(load(db, id.into()).await?);
    }
    Ok(users)
}

pub async fn admin_names(db: &PgPool) -> Result<Vec<String>> {
    let names = sqlx::query_scalar!(
        "select name from users where admin and removed_at is null order by name"
    );
    Ok(names.fetch_all(db).await?)
}

pub async fn create(db: &PgPool, creator: &User, request: CreateUser) -> Result<User> {
    let CreateUser { name, team, role, admin, email } = request;
    let team = teams::find(db, creator, team.as_str(), Action::Manage).await?;
    let id = UserId::generate();
    let mut tx = db.begin().await?;
    sqlx::query!(
        "insert into users (id, name, admin) values ($1, $2, $3)",
        id.0,
        name.as_str(),
        admin
    )
    .execute(&mut *tx)
    .await
    .map_err(if_taken(UserError::NameTaken { name: name.to_string() }))?;
    save_email(&mut tx, id, email.as_deref()).await?;
    let role = role.unwrap_or(Role::Member);
    members::save_role(&mut tx, team, id, role).await?;
    let detail = format!("{name} as {}{}", wire_name(&role), if admin { " and admin" } else { "" });
    let action = event::Action::new(&creator.name, "user.create", Some(detail));
    trail::administration(&mut tx, Some(team), action).await?;
    tx.commit().await?;
    load(db, id).await
}

/// Makes the user `admin`, or makes an admin of the user who has that name.
pub async fn ensure_first_admin(tx: &mut PgConnection) -> Result<UserId> {
    let admin = sqlx::query_scalar!(
        "insert into users (id, name, admin) values ($1, 'admin', true)
         on conflict (name) where removed_at is null do update set admin = true returning id",
        UserId::generate().0,
    );
    Ok(admin.fetch_one(tx).await?.into())
}

/// Makes a user for someone whom the OIDC provider vouches for. A name that is taken gets a suffix.
pub async fn insert_from_provider(
    tx: &mut PgConnection,
    name: &Name,
    email: &str,
    identity: &str,
) -> Result<UserId> {
    let id = UserId::generate();
    sqlx::query!(
        "insert into users (id, name, admin, email, identity)
         select $1, $2::text || case when exists (select from users where name = $2)
             then '-' || right($1::uuid::text, 4) else '' end, false, $3, $4",
        id.0,
        name.as_str(),
        email,
        identity,
    )
    .execute(tx)
    .await?;
    Ok(id)
}

/// `identity` is the OIDC issuer and subject that the user signs in with.
pub async fn save_identity(tx: &mut PgConnection, user: UserId, identity: &str) -> Result<()> {
    sqlx::query!("update users set identity = $2 where id = $1", user.0, identity)
        .execute(tx)
        .await?;
    Ok(())
}

pub async fn set_email(
    db: &PgPool,
    admin: &User,
    name: &Name,
    email: Option<String>,
) -> Result<()> {
    let user = find(db, name).await?;
    let mut tx = db.begin().await?;
    save_email(&mut tx, user, email.as_deref()).await?;
    let detail = format!("{name}: {}", email.unwrap_or_default());
    let action = event::Action::new(&admin.name, "user.email", Some(detail));
    trail::administration(&mut tx, None, action).await?;
    Ok(tx.commit().await?)
}

async fn save_email(tx: &mut PgConnection, user: UserId, email: Option<&str>) -> Result<()> {
    let email = email.map(|email| email.trim().to_lowercase());
    if email.as_ref().is_some_and(|email| {
        email.len() > 254
            || !email.contains('@')
            || email.contains(|c: char| c.is_control() || c == ' ')
    }) {
        return Err(Error::invalid("write an address like dev@example.com"));
    }
    let saved =
        sqlx::query!("update users set email = $2, identity = null where id = $1", user.0, email)
            .execute(tx)
            .await;
    saved.map(drop).map_err(if_taken(UserError::EmailTaken))
}

/// With `keeps_rest`, a part that is `None` stays as it is. Returns the name and the address that are now set.
pub async fn save_git_identity(
    tx: &mut PgConnection,
    user: UserId,
    name: Option<String>,
    email: Option<String>,
    keeps_rest: bool,
) -> Result<(Option<String>, Option<String>)> {
    let saved = sqlx::query!(
        "update users set git_name = coalesce($2, case when $4 then git_name end),
             git_email = coalesce($3, case when $4 then git_email end)
         where id = $1 returning git_name, git_email",
        user.0,
        name,
        email,
        keeps_rest,
    );
    Ok(saved.map(|row| (row.git_name, row.git_email)).fetch_one(tx).await?)
}

/// A removed user's row stays, since what the user made still names them.
pub async fn mark_removed(tx: &mut PgConnection, user: UserId) -> Result<()> {
    sqlx::query!("update users set removed_at = now(), admin = false where id = $1", user.0)
        .execute(tx)
        .await?;
    Ok(())
}

/// Returns whether anything has changed.
pub async fn save_suspension(
    tx: &mut PgConnection,
    user: UserId,
    is_suspended: bool,
) -> Result<bool> {
    let changed = sqlx::query!(
        "update users set is_suspended = $2 where id = $1 and is_suspended <> $2",
        user.0,
        is_suspended
    );
    Ok(changed.execute(tx).await?.rows_affected() > 0)
}

/// A user who waits to be adopted cannot sign in through OIDC.
pub async fn set_all_suspended(tx: &mut PgConnection, is_suspended: bool) -> Result<()> {
    sqlx::query!("update users set is_restored = $1 where is_restored <> $1", is_suspended)
        .execute(tx)
        .await?;
    Ok(())
}

/// The user whose credentials a request is about: the user who is named, or else the caller.
pub async fn credentials_owner(db: &PgPool, caller: &User, named: Option<&Name>) -> Result<UserId> {
    authorization::require_wider_than_own(caller)?;
    let Some(name) = named else { return Ok(caller.id) };
    let user = find(db, name).await?;
    authorization::require(caller, Action::ManageCredentials(user), || missing(name))?;
    Ok(user)
}

/// Like [`find`]. If no user has the name now, finds the last user who had it.
pub async fn find_even_removed(db: &PgPool, name: &Name) -> Result<UserId> {
    let id = sqlx::query_scalar!(
        "select id from users where name = $1 order by removed_at desc nulls first limit 1",
        name.as_str()
    );
    id.fetch_optional(db).await?.map(UserId).ok_or_else(|| missing(name))
}
