//! Teams: the `teams` table.

use paddock_protocol::{
    Name, TeamId,
    api::{Lifetimes, Quota, Team, User},
    event,
};
use sqlx::{PgConnection, PgExecutor, PgPool};
use uuid::Uuid;

use super::{
    authorization::{self, Action, require},
    visibility::Visibility,
};
use crate::{
    error::{Error, Result, TeamError, if_taken},
    trail,
};

/// The recovery team has no members, and takes the sessions whose own team a restored database does not
/// have.
pub const RECOVERY: TeamId = TeamId(Uuid::max());

/// Returns the team if the user may do `action` to the team.
pub async fn find(
    db: &PgPool,
    user: &User,
    name: &str,
    action: fn(TeamId) -> Action,
) -> Result<TeamId> {
    let missing = || Error::from(TeamError::NotFound { name: name.to_string() });
    let team = id_of(db, name).await?.ok_or_else(missing)?;
    require(user, action(team), missing)?;
    Ok(team)
}

/// The team that the user named, or else the user's only team.
pub async fn choose(
    db: &PgPool,
    user: &User,
    named: Option<&Name>,
    action: fn(TeamId) -> Action,
) -> Result<TeamId> {
    let name = match (named, &user.teams[..]) {
        (Some(name), _) => name.as_str(),
        (None, [only]) => &only.team,
        (None, []) => {
            return Err(TeamError::NoMembership.into());
        }
        (None, several) => {
            let names: Vec<&str> =
                several.iter().map(|membership| membership.team.as_str()).collect();
            return Err(Error::invalid(format!(
                "you are in several teams. Choose one of {} with `--team`",
                names.join(", ")
            )));
        }
    };
    find(db, user, name, action).await
}

/// The teams that the user can see.
pub async fn list(db: &PgPool, user: &User, after: Option<Uuid>, limit: i64) -> Result<Vec<Team>> {
    let visibility = Visibility::of(user);
    let teams = sqlx::query_as!(
        Team,
        "select id, name from teams
         where removed_at is null and ($1::uuid[] is null or id = any($1)) and ($2::uuid is null or id > $2)
         order by id limit $3",
        visibility.teams.as_deref(),
        after,
        limit,
    );
    Ok(teams.fetch_all(db).await?)
}

pub async fn create(db: &PgPool, admin: &User, name: &Name) -> Result<Team> {
    authorization::require_admin(admin)?;
    let team = Team { id: TeamId::generate(), name: name.to_string() };
    let mut tx = db.begin().await?;
    sqlx::query!("insert into teams (id, name) values ($1, $2)", team.id.0, team.name)
        .execute(&mut *tx)
        .await
        .map_err(if_taken(TeamError::NameTaken { name: name.to_string() }))?;
    let action = event::Action::new(&admin.name, "team.create", Some(team.name.clone()));
    trail::administration(&mut tx, Some(team.id), action).await?;
    tx.commit().await?;
    Ok(team)
}

/// Makes the team `default`. Returns `None` if a team `default` exists, or once did.
pub async fn create_default(tx: &mut PgConnection) -> Result<Option<TeamId>> {
    let created = sqlx::query_scalar!(
        "insert into teams (id, name) values ($1, 'default') on conflict do nothing returning id",
        TeamId::generate().0
    );
    Ok(created.fetch_optional(tx).await?.map(TeamId))
}

/// Makes the team [`RECOVERY`] under this name, or brings that team back.
pub async fn ensure_recovery(tx: &mut PgConnection, name: &str) -> Result<()> {
    sqlx::query!(
        "insert into teams (id, name) values ($1, $2) on conflict (id) do update set removed_at = null",
        RECOVERY.0,
        name,
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn id_of(db: impl PgExecutor<'_>, name: &str) -> Result<Option<TeamId>> {
    let team =
        sqlx::query_scalar!("select id from teams where name = $1 and removed_at is null", name);
    Ok(team.fetch_optional(db).await?.map(TeamId))
}

pub async fn save_quota(tx: &mut PgConnection, team: TeamId, quota: Quota) -> Result<()> {
    sqlx::query!("update teams set quota = $2 where id = $1", team.0, serde_json::to_value(quota)?)
        .execute(tx)
        .await?;
    Ok(())
}

pub async fn save_lifetimes(
    tx: &mut PgConnection,
    team: TeamId,
    lifetimes: Lifetimes,
) -> Result<()> {
    sqlx::query!(
        "update teams set lifetimes = $2 where id = $1",
        team.0,
        serde_json::to_value(lifetimes)?
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// A removed team's row stays, since the trail refers to the team for good.
pub async fn mark_removed(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!("update teams set removed_at = now() where id = $1", team.0).execute(tx).await?;
    Ok(())
}
