//! Who is calling ([`credentials`]), and what they may do ([`authorize`]).

pub mod browser;
pub mod credentials;
pub mod oidc;
pub mod restored;
pub mod streams;

use std::time::Duration;

use paddock_protocol::{
    Name, TeamId, UserId,
    api::{Membership, Role, Scope, User, from_wire_name},
};
use sqlx::PgPool;

use crate::{
    error::{Error, Result},
    platform::{app::App, changes::Change},
};

/// Nothing announces that a key has expired.
const RECHECK: Duration = Duration::from_secs(30);

/// The owner of what Paddock makes for itself. The migrations add its row.
pub const SYSTEM: UserId = UserId(uuid::Uuid::from_u128(1));

#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// See a team, its sessions and their audit trail.
    View(TeamId),
    /// See a session that is private.
    ViewPrivate {
        team: TeamId,
        owner: UserId,
    },
    /// Add policies and secrets.
    Configure(TeamId),
    /// See users, hosts and metrics.
    Inspect,
    /// Create a team's sessions, and run commands in them.
    Use(TeamId),
    /// Pause, stop, resize, restore or delete a session, or replace or delete what someone has made.
    Control {
        team: TeamId,
        owner: UserId,
    },
    /// A team's members, and what it reserves on hosts.
    Manage(TeamId),
    ManageCredentials(UserId),
    /// Teams, users and hosts.
    Administer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The caller must not learn that the thing exists.
    Hidden,
    Forbidden(&'static str),
}

/// The only place that decides who may do what.
pub fn authorize(user: &User, action: Action) -> Result<(), Refusal> {
    by_role(user, action)?;
    let needed = match action {
        Action::View(_) | Action::ViewPrivate { .. } | Action::Inspect => Scope::Read,
        Action::Use(_) | Action::Control { .. } => Scope::Use,
        Action::Configure(_)
        | Action::Manage(_)
        | Action::ManageCredentials(_)
        | Action::Administer => Scope::Full,
    };
    if user.scope >= needed {
        Ok(())
    } else {
        Err(Refusal::Forbidden(
            "this token's scope does not cover that. Use one with a wider scope",
        ))
    }
}

fn by_role(user: &User, action: Action) -> Result<(), Refusal> {
    if user.admin {
        return Ok(());
    }
    let role_in = |team| {
        let membership = user.teams.iter().find(|membership| membership.team_id == team);
        membership.map(|membership| membership.role).ok_or(Refusal::Hidden)
    };
    let (allowed, otherwise) = match action {
        Action::View(team) => return role_in(team).map(drop),
        Action::ViewPrivate { team, owner }
            if owner == user.id || role_in(team)? != Role::Member =>
        {
            return role_in(team).map(drop);
        }
        Action::ViewPrivate { .. } => return Err(Refusal::Hidden),
        Action::Use(team) | Action::Configure(team) => (
            role_in(team)? != Role::Auditor,
            "an auditor only reads. Ask a team owner for another role",
        ),
        Action::Control { team, owner } => (
            role_in(team)? == Role::Owner || (role_in(team)? == Role::Member && owner == user.id),
            "only the member who created it, or a team owner, may do that. Ask one",
        ),
        Action::Manage(team) => {
            (role_in(team)? == Role::Owner, "only a team owner may do that. Ask one")
        }
        Action::ManageCredentials(owner) if owner == user.id => return Ok(()),
        Action::ManageCredentials(_) => return Err(Refusal::Hidden),
        Action::Administer | Action::Inspect => (false, "only an admin may do that. Ask one"),
    };
    if allowed { Ok(()) } else { Err(Refusal::Forbidden(otherwise)) }
}

/// [`authorize`], with the error that the caller would get if the thing did not exist.
pub fn require(user: &User, action: Action, missing: impl FnOnce() -> Error) -> Result<()> {
    authorize(user, action).map_err(|refusal| match refusal {
        Refusal::Hidden => missing(),
        Refusal::Forbidden(reason) => Error::forbidden(reason),
    })
}

/// For connections that last: returns when `check` no longer passes. It runs again after each change
/// that `matters`. A database that is away ends nothing.
pub async fn until_refused<F: Future<Output = Result<()>>>(
    app: &App,
    matters: impl Fn(Change) -> bool + Send + 'static,
    check: impl Fn() -> F,
) -> Error {
    let mut changes = app.changes.subscribe(matters);
    loop {
        match check().await {
            Err(error) if error.is_refusal() => return error,
            _ => drop(tokio::time::timeout(RECHECK, changes.next()).await),
        }
    }
}

pub fn require_admin(user: &User) -> Result<()> {
    require(user, Action::Administer, || Error::not_found("there is no such route"))
}

pub fn require_inspector(user: &User) -> Result<()> {
    require(user, Action::Inspect, || Error::not_found("there is no such route"))
}

/// The teams in which [`Action::ViewPrivate`] allows only the user's own, for `is_hidden` in queries.
pub fn limited_teams(user: &User) -> Vec<uuid::Uuid> {
    let is_limited = |team: &TeamId| {
        authorize(user, Action::ViewPrivate { team: *team, owner: uuid::Uuid::nil().into() })
            .is_err()
    };
    user.teams
        .iter()
        .map(|membership| membership.team_id)
        .filter(is_limited)
        .map(|team| team.0)
        .collect()
}

/// The teams that [`Action::View`] allows, for queries. `None` means all.
pub fn visible_teams(user: &User) -> Option<Vec<uuid::Uuid>> {
    let is_limited = authorize(user, Action::Inspect).is_err();
    is_limited.then(|| user.teams.iter().map(|membership| membership.team_id.0).collect())
}

/// Returns the team if the user may do `action` to it.
pub async fn find_team(
    db: &PgPool,
    user: &User,
    name: &str,
    action: fn(TeamId) -> Action,
) -> Result<TeamId> {
    let missing =
        || Error::not_found(format!("there is no team {name}. `paddock team ls` lists yours"));
    let team =
        sqlx::query_scalar!("select id from teams where name = $1 and removed_at is null", name)
            .fetch_optional(db)
            .await?;
    let team = TeamId(team.ok_or_else(missing)?);
    require(user, action(team), missing)?;
    Ok(team)
}

/// The team that the user named, or else their only one.
pub async fn choose_team(
    db: &PgPool,
    user: &User,
    named: Option<&Name>,
    action: fn(TeamId) -> Action,
) -> Result<TeamId> {
    let name = match (named, &user.teams[..]) {
        (Some(name), _) => name.as_str(),
        (None, [only]) => &only.team,
        (None, []) => {
            return Err(Error::forbidden("you are in no team. Ask an admin to add you to one"));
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
    find_team(db, user, name, action).await
}

pub async fn load_user(db: &PgPool, id: UserId) -> Result<User> {
    let rows = sqlx::query!(
        r#"select u.name, u.admin, t.id as "team_id?", t.name as "team?", m.role as "role?"
           from users u
           left join memberships m on m.user_id = u.id
           left join teams t on t.id = m.team_id
           where u.id = $1 order by t.name"#,
        id.0
    )
    .fetch_all(db)
    .await?;
    let first = rows.first().ok_or_else(|| Error::unauthenticated("the user has been removed"))?;
    let mut user = User {
        id,
        name: first.name.clone(),
        admin: first.admin,
        teams: Vec::new(),
        scope: Scope::Full,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_role_may_do_exactly_this() {
        let (team, me, other) = (TeamId::generate(), UserId::generate(), UserId::generate());
        let actions = [
            Action::View(team),
            Action::Use(team),
            Action::Control { team, owner: me },
            Action::Control { team, owner: other },
            Action::Manage(team),
            Action::ManageCredentials(me),
            Action::ManageCredentials(other),
            Action::Administer,
        ];
        // Yes, no, or hidden, for each action in turn.
        for (admin, role, expected) in [
            (true, None, "yyyyyyyy"),
            (false, Some(Role::Owner), "yyyyyyhn"),
            (false, Some(Role::Member), "yyynnyhn"),
            (false, Some(Role::Auditor), "ynnnnyhn"),
            (false, None, "hhhhhyhn"),
        ] {
            let teams = role.map(|role| Membership { team_id: team, team: "t".into(), role });
            let user = User {
                scope: Scope::Full,
                id: me,
                name: "u".into(),
                admin,
                teams: teams.into_iter().collect(),
            };
            let answers = actions.map(|action| match authorize(&user, action) {
                Ok(()) => 'y',
                Err(Refusal::Forbidden(_)) => 'n',
                Err(Refusal::Hidden) => 'h',
            });
            assert_eq!(String::from_iter(answers), expected, "{role:?}");
        }
    }
}
