//! Changing members' roles, suspending users, and removing users and teams. Each change that can cost someone the use
//! of a team also stops their work.

use paddock_protocol::{
    Name,
    api::{Role, User, wire_name},
    event,
};
use sqlx::PgPool;

use super::departures::Departure;
use crate::{
    error::{Error, Result, TeamError},
    identity::{
        api_keys,
        authorization::{self, Action},
        members, ssh_keys, teams, users,
    },
    platform::{app::App, precondition::Precondition},
    trail,
};

/// With no `role`, removes the user from the team.
pub async fn set_role(
    app: &App,
    actor: &User,
    team: &Name,
    name: &Name,
    role: Option<Role>,
    precondition: &Precondition,
) -> Result<()> {
    let team = teams::find(&app.db, actor, team.as_str(), Action::Manage).await?;
    let user = users::find(&app.db, name).await?;
    let mut tx = app.db.begin().await?;
    members::lock_and_check(&mut tx, team, user, name, precondition).await?;
    let (action, detail) = match role {
        Some(role) => {
            members::save_role(&mut tx, team, user, role).await?;
            ("member.set", format!("{name} as {}", wire_name(&role)))
        }
        None => {
            members::remove(&mut tx, team, user).await?;
            ("member.remove", name.to_string())
        }
    };
    // The departure stops nothing if the new role may still use the team.
    let departure = Departure::record(&mut tx, &actor.name, user, Some(team)).await?;
    let action = event::Action::new(&actor.name, action, Some(detail));
    trail::administration(&mut tx, Some(team), action).await?;
    tx.commit().await?;
    departure.carry_out(app).await
}

/// A suspended user keeps their keys, roles and personal secrets, and can use none of them. Ending a suspension wakes
/// nothing.
pub async fn set_suspension(
    app: &App,
    admin: &User,
    name: &Name,
    is_suspended: bool,
) -> Result<()> {
    authorization::require_admin(admin)?;
    let user = users::find(&app.db, name).await?;
    if user == admin.id {
        return Err(Error::invalid("you cannot suspend or resume yourself. Ask another admin"));
    }
    let mut tx = app.db.begin().await?;
    let has_changed = users::save_suspension(&mut tx, user, is_suspended).await?;
    // The departure stops nothing of a user who may use their teams.
    let departure = Departure::record(&mut tx, &admin.name, user, None).await?;
    if has_changed {
        let action = if is_suspended { "user.suspend" } else { "user.resume" };
        trail::administration(
            &mut tx,
            None,
            event::Action::new(&admin.name, action, Some(name.to_string())),
        )
        .await?;
    }
    tx.commit().await?;
    departure.carry_out(app).await
}

pub async fn remove_user(app: &App, admin: &User, name: &Name) -> Result<()> {
    authorization::require_admin(admin)?;
    let user = users::find(&app.db, name).await?;
    if user == admin.id {
        return Err(Error::invalid("you cannot remove yourself. Ask another admin"));
    }
    let mut tx = app.db.begin().await?;
    users::mark_removed(&mut tx, user).await?;
    ssh_keys::remove_all(&mut tx, user).await?;
    api_keys::remove_all(&mut tx, user).await?;
    members::remove_from_all_teams(&mut tx, user).await?;
    let departure = Departure::record(&mut tx, &admin.name, user, None).await?;
    let action = event::Action::new(&admin.name, "user.remove", Some(name.to_string()));
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    departure.carry_out(app).await
}

/// Only a team that has nothing left can be removed.
pub async fn remove_team(db: &PgPool, admin: &User, name: &Name) -> Result<()> {
    authorization::require_admin(admin)?;
    let team = teams::find(db, admin, name.as_str(), Action::Manage).await?;
    let mut tx = db.begin().await?;
    // The lock waits for whatever is being made in the team.
    sqlx::query!("select from teams where id = $1 for update", team.0).execute(&mut *tx).await?;
    let left = sqlx::query_scalar!(
        r#"select 'sessions' as "kind!" from sessions where team_id = $1 and goal <> 'deleted'
           union select 'snapshots' from snapshots n join sessions s on s.id = n.session_id
                 where team_id = $1 and not is_garbage and layer_key is null and not is_archive
           union select 'runs at work' from runs where team_id = $1 and state <> 'ended'
           union select 'templates' from templates where team_id = $1 union select 'pools' from pools where team_id = $1
           union select 'volumes' from volumes where team_id = $1 union select 'secrets' from secrets where team_id = $1
           union select 'schedules' from schedules where team_id = $1
           union select 'webhooks' from webhooks where team_id = $1 order by 1"#,
        team.0
    )
    .fetch_all(&mut *tx)
    .await?;
    if !left.is_empty() {
        return Err(TeamError::NotEmpty { name: name.to_string(), left: left.join(", ") }.into());
    }

    members::remove_all(&mut tx, team).await?;
    teams::mark_removed(&mut tx, team).await?;
    let action = event::Action::new(&admin.name, "team.remove", Some(name.to_string()));
    trail::administration(&mut tx, Some(team), action).await?;
    Ok(tx.commit().await?)
}
