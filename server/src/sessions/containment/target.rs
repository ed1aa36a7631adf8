//! What a request about a quarantine names, once the caller has been found to have a say over it.

use paddock_protocol::{
    SessionId, TeamId, UserId,
    api::{ChangeQuarantine, User},
};
use sqlx::PgPool;

use crate::{
    error::{Error, Result},
    identity::{
        authorization::{self, Action},
        teams, users,
    },
    sessions::{lookup, stored::StoredSession},
};

/// Each field narrows the target. With none, the target is everything.
#[derive(Default)]
pub struct Target {
    pub session: Option<SessionId>,
    pub user: Option<UserId>,
    pub team: Option<TeamId>,
    /// Such as "the team web".
    pub subject: String,
}

impl Target {
    pub async fn find(db: &PgPool, caller: &User, request: &ChangeQuarantine) -> Result<Self> {
        match (&request.session, &request.user, request.team.as_ref(), request.all) {
            (Some(reference), None, None, false) => {
                let stored =
                    lookup::find_despite_quarantine(db, caller, reference, StoredSession::control)
                        .await?;
                Ok(Self {
                    session: Some(stored.session.id),
                    user: None,
                    team: Some(stored.team),
                    subject: format!("the session {}", stored.session.name),
                })
            }
            (None, Some(name), named_team, false) => {
                let team = match named_team {
                    None if caller.admin => authorization::require_admin(caller).map(|()| None)?,
                    _ => Some(teams::choose(db, caller, named_team, Action::Manage).await?),
                };
                let user = Some(users::find_even_removed(db, name).await?);
                Ok(Self { session: None, user, team, subject: format!("the work of {name}") })
            }
            (None, None, Some(name), false) => {
                let team = Some(teams::find(db, caller, name.as_str(), Action::Manage).await?);
                Ok(Self { team, subject: format!("the team {name}"), ..Self::default() })
            }
            (None, None, None, true) => {
                authorization::require_admin(caller)?;
                Ok(Self { subject: "the whole installation".to_owned(), ..Self::default() })
            }
            _ => Err(Error::invalid("name one of a session, a user, a team and `all`")),
        }
    }
}
