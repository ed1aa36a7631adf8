//! Who is in which team, and in what role: the `memberships` table.

use paddock_protocol::{
    Name, TeamId, UserId,
    api::{Member, Role, from_wire_name, wire_name},
};
use sqlx::{PgConnection, PgPool};

use crate::{
    error::Result,
    platform::precondition::{ETag, Precondition},
};

pub async fn lock_and_check(
    tx: &mut PgConnection,
    team: TeamId,
    user: UserId,
    name: &Name,
    precondition: &Precondition,
) -> Result<()> {
    // Someone who is not yet a member has no row to lock.
    sqlx::query!("select pg_advisory_xact_lock(hashtextextended($1, 0))", format!("{team} {user}"))
        .execute(&mut *tx)
        .await?;
    let role = sqlx::query_scalar!(
        "select role from memberships where team_id = $1 and user_id = $2",
        team.0,
        user.0
    );
    precondition.check(&format!("the member {name}"), role.fetch_optional(tx).await?.map(ETag::new))
}

pub async fn save_role(
    tx: &mut PgConnection,
    team: TeamId,
    user: UserId,
    role: Role,
) -> Result<()> {
    sqlx::query!(
        "insert into memberships (team_id, user_id, role) values ($1, $2, $3)
         on conflict (user_id, team_id) do update set role = excluded.role",
        team.0,
        user.0,
        wire_name(&role),
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn list(db: &PgPool, team: TeamId) -> Result<Vec<Member>> {
    let rows = sqlx::query!(
        "select name, email, role from memberships join users on id = user_id where team_id = $1 order by name",
        team.0
    );
    let members = rows.fetch_all(db).await?.into_iter().map(|row| {
        Ok(Member { name: row.name, email: row.email, role: from_wire_name(&row.role)? })
    });
    members.collect()
}

pub async fn remove(tx: &mut PgConnection, team: TeamId, user: UserId) -> Result<()> {
    sqlx::query!("delete from memberships where team_id = $1 and user_id = $2", team.0, user.0)
        .execute(tx)
        .await?;
    Ok(())
}

pub async fn remove_from_all_teams(tx: &mut PgConnection, user: UserId) -> Result<()> {
    sqlx::query!("delete from memberships where user_id = $1", user.0).execute(tx).await?;
    Ok(())
}

pub async fn remove_all(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!("delete from memberships where team_id = $1", team.0).execute(tx).await?;
    Ok(())
}
