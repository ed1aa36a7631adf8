//! What a user can see, in the form that queries take.

use paddock_protocol::{
    TeamId,
    api::{Scope, User},
};
use uuid::Uuid;

use super::authorization::{Action, authorize};

#[derive(Clone)]
pub struct Visibility {
    pub viewer: Uuid,
    /// The teams that [`Action::View`] allows. `None` means all teams.
    pub teams: Option<Vec<Uuid>>,
    /// The teams that the user is a member of, which come first in a search by name.
    pub own_teams: Vec<Uuid>,
    /// The teams in which the user sees no private session but their own, for `is_hidden` in SQL.
    pub limited_teams: Vec<Uuid>,
    /// Set for a key that sees only the sessions and runs that it has made.
    pub only_key: Option<Uuid>,
}

impl Visibility {
    pub fn of(user: &User) -> Self {
        let own_teams = Vec::from_iter(user.teams.iter().map(|membership| membership.team_id.0));
        let is_limited = |team: &Uuid| {
            let others = Action::ViewPrivate { team: TeamId(*team), owner: Uuid::nil().into() };
            authorize(user, others).is_err()
        };
        Self {
            viewer: user.id.0,
            only_key: (user.scope == Scope::Own).then(|| user.key.map_or(Uuid::nil(), |key| key.0)),
            teams: authorize(user, Action::Inspect).is_err().then(|| own_teams.clone()),
            limited_teams: own_teams.iter().copied().filter(is_limited).collect(),
            own_teams,
        }
    }
}
