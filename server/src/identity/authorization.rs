//! Who may do what.

use paddock_protocol::{
    TeamId, TokenId, UserId,
    api::{Rank, Role, Scope, User},
};

use crate::error::{AccessError, Error, RequestError, Result};

pub const NARROW_SCOPE: &str = "this token's scope does not cover that. Use one with a wider scope";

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
    /// See users and hosts.
    Inspect,
    ReadMetrics,
    /// Create a team's sessions and runs.
    Create(TeamId),
    /// Run commands in a team's sessions, and make its volumes and templates.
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

impl Action {
    pub fn only_looks(self) -> bool {
        matches!(self, Self::View(_) | Self::ViewPrivate { .. } | Self::Inspect | Self::ReadMetrics)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The caller must not learn that the thing exists.
    Hidden,
    Forbidden(&'static str),
}

/// The only place that decides who may do what.
pub fn authorize(user: &User, action: Action) -> Result<(), Refusal> {
    if user.suspended {
        return Err(Refusal::Forbidden("your user is suspended"));
    }
    by_role(user, action)?;
    let needed = match action {
        Action::ReadMetrics if user.scope == Scope::Metrics => Scope::Metrics,
        Action::Create(_) if user.scope == Scope::Own => Scope::Own,
        Action::View(_) | Action::ViewPrivate { .. } => Scope::Own,
        Action::Inspect | Action::ReadMetrics => Scope::Read,
        Action::Create(_) | Action::Use(_) | Action::Control { .. } => Scope::Use,
        Action::Configure(_)
        | Action::Manage(_)
        | Action::ManageCredentials(_)
        | Action::Administer => Scope::Full,
    };
    if user.scope >= needed { Ok(()) } else { Err(Refusal::Forbidden(NARROW_SCOPE)) }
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
        Action::Create(team) | Action::Use(team) | Action::Configure(team) => (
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
        Action::Administer | Action::Inspect | Action::ReadMetrics => {
            (false, "only an admin may do that. Ask one")
        }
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

/// Like [`require`], for a session or what belongs to one. `maker` is the API key that made the session. A key with
/// the scope `own` uses its own sessions freely, and sees no other.
pub fn require_on_session(
    user: &User,
    maker: Option<TokenId>,
    action: Action,
    missing: impl FnOnce() -> Error,
) -> Result<()> {
    match user.scope {
        Scope::Own if maker.is_none() || maker != user.key => Err(missing()),
        Scope::Own => require(&User { scope: Scope::Use, ..user.clone() }, action, missing),
        _ => require(user, action, missing),
    }
}

pub fn require_admin(user: &User) -> Result<()> {
    require(user, Action::Administer, || Error::from(RequestError::NoRoute))
}

pub fn require_inspector(user: &User) -> Result<()> {
    require(user, Action::Inspect, || Error::from(RequestError::NoRoute))
}

/// The user's rank in a team, or with no team in the whole installation.
pub fn rank(user: &User, team: Option<TeamId>) -> Rank {
    match team {
        _ if user.admin => Rank::Admin,
        Some(team) if by_role(user, Action::Manage(team)).is_ok() => Rank::Owner,
        _ => Rank::Member,
    }
}

/// Refuses a key that is limited to its own sessions, for what has no [`Action`] of its own.
pub fn require_wider_than_own(user: &User) -> Result<()> {
    match user.scope {
        Scope::Metrics | Scope::Own => Err(AccessError::Forbidden(NARROW_SCOPE.to_owned()).into()),
        Scope::Read | Scope::Use | Scope::Full => Ok(()),
    }
}
