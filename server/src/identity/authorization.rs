//! Who may do what.

use paddock_protocol::{
    TeamId, UserId,
    api::{Role, Scope, User},
};

use crate::error::{AccessError, Error, RequestError, Result};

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
    /// Manage a team's members, and what the team reserves on hosts.
    Manage(TeamId),
    ManageCredentials(UserId),
    /// Change teams, users and hosts.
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
        Refusal::Forbidden(reason) => AccessError::Forbidden(reason.to_string()).into(),
    })
}

pub fn require_admin(user: &User) -> Result<()> {
    require(user, Action::Administer, || Error::from(RequestError::NoRoute))
}

pub fn require_inspector(user: &User) -> Result<()> {
    require(user, Action::Inspect, || Error::from(RequestError::NoRoute))
}
