//! Finding and listing the sessions that a user may see, by `name`, `name.team` or id, and making a session
//! private.

use paddock_protocol::{
    Name, SessionId,
    api::{ListFilter, Session, SessionState, User},
};
use sqlx::PgPool;
use uuid::Uuid;

use super::{
    names::Reference,
    selection::{self, Selection},
    stored::{self, StoredSession, load_many},
};
use crate::{
    catalog::secrets::env,
    error::{AccessError, Error, Result, SessionError},
    identity::{
        authorization::{self, Action},
        caller::{self, Caller},
        visibility::Visibility,
    },
    platform::{app::App, changes::Change},
};

const STATES: &str = "starting, running, pausing, paused, stopping, stopped, failed, deleting or deleted. An outcome is a state of a run, for `runs` and `rm --purge`";

impl StoredSession {
    /// The session as `user` may see it. Whoever may enter the session could read its variables there, and so
    /// gets their values. Others get only the names.
    pub fn shown_to(self, app: &App, user: &User) -> Session {
        let Self { mut session, team, .. } = self;
        let may_enter = authorization::authorize(user, Action::Create(team)).is_ok();
        match may_enter.then(|| env::open(&app.vault, team, &session.env)) {
            Some(Ok(clear)) => session.env = clear,
            Some(Err(_)) | None => session.env.values_mut().for_each(String::clear),
        }
        session
    }
}

/// Returns the session if the user may do `action` to it. A session in quarantine can only be looked at.
pub async fn find(
    db: &PgPool,
    user: &User,
    reference: &str,
    action: fn(&StoredSession) -> Action,
) -> Result<StoredSession> {
    let stored = find_despite_quarantine(db, user, reference, action).await?;
    if !action(&stored).only_looks() {
        stored.require_not_quarantined()?;
    }
    Ok(stored)
}

/// Like [`find`], for what contains a session further or examines it.
pub async fn find_despite_quarantine(
    db: &PgPool,
    user: &User,
    reference: &str,
    action: fn(&StoredSession) -> Action,
) -> Result<StoredSession> {
    let id = match Reference::parse(reference).ok_or_else(|| stored::missing(reference))? {
        Reference::Id(id) => id,
        Reference::Name { name, team } => by_name(db, user, &name, team.as_ref())
            .await?
            .ok_or_else(|| stored::missing(reference))?,
    };
    let stored = load_many(db, &[id]).await?.pop().filter(|stored| !stored.is_pooled);
    let stored = stored.ok_or_else(|| stored::missing(reference))?;
    require(user, &stored, action(&stored), reference)
        .map_err(|error| error.concerning(stored.session.id))?;
    Ok(stored)
}

fn require(user: &User, stored: &StoredSession, action: Action, reference: &str) -> Result<()> {
    let missing = || stored::missing(reference);
    if stored.session.private {
        authorization::require(
            user,
            Action::ViewPrivate { team: stored.team, owner: stored.owner },
            missing,
        )?;
    }
    authorization::require_on_session(user, stored.key, action, missing)?;
    let reason = match action {
        _ if action.only_looks() || user.id == stored.owner || user.admin => return Ok(()),
        _ if stored.session.evidence_of.is_some() => {
            "only the investigator who made this copy, or an admin, may do that"
        }
        Action::Use(_) if stored.has_personal_secret => {
            "the session holds a personal secret of its owner. Take that away first, with `paddock secret revoke`"
        }
        _ => return Ok(()),
    };
    Err(AccessError::Forbidden(reason.to_owned()).into())
}

/// The sessions that the user can see and that match, newest first.
pub async fn list(
    db: &PgPool,
    user: &User,
    filter: &ListFilter,
    with_deleted: bool,
    mut before: Option<Uuid>,
    limit: i64,
) -> Result<Vec<StoredSession>> {
    let visibility = Visibility::of(user);
    let selection = Selection::of(db, user, filter).await?;
    let states: Vec<SessionState> = selection::parse_states(filter, STATES)?;
    let mut found = Vec::new();
    // A state is derived, so SQL cannot select by it.
    loop {
        let ids = sqlx::query_scalar!(
            "select s.id from sessions s join session_facts f on f.session_id = s.id
             where ($1::uuid[] is null or s.team_id = any($1)) and s.pool_id is null
               and not is_hidden(s.private, s.owner_id, s.team_id, $5, $6) and ($7::uuid is null or s.key_id = $7)
               and ($2 or f.state <> 'deleted') and ($3::uuid is null or s.id < $3)
               and ($8::uuid[] is null or s.owner_id = any($8)) and s.labels @> all($9) and coalesce(s.created_at < $10, true)
             order by s.id desc limit $4",
selection.teams.as_deref(), with_deleted || states.contains(&SessionState::Deleted), before, limit,
visibility.viewer, &visibility.limited_teams, visibility.only_key,
selection.owners.as_deref(), &selection.labels, selection.created_before,
);
        let ids = ids.fetch_all(db).await?;
        let page = load_many(db, &ids).await?.into_iter();
        found.extend(page.filter(|it| states.is_empty() || states.contains(&it.session.state)));
        if ids.len() < limit as usize || found.len() >= limit as usize {
            found.truncate(limit as usize);
            return Ok(found);
        }
        before = ids.last().copied();
    }
}

/// The user's own teams come before the teams that an admin can also see, so that deleting twice never
/// reaches a stranger's session. Then a live session wins, and then the newest.
async fn by_name(
    db: &PgPool,
    user: &User,
    name: &Name,
    team: Option<&Name>,
) -> Result<Option<Uuid>> {
    let visibility = Visibility::of(user);
    let best = sqlx::query!(
        r#"select s.id, t.name as team, s.goal <> 'deleted' as "live!", s.team_id = any($4) as "own!"
           from sessions s join teams t on t.id = s.team_id
           where s.name = $1 and ($2::text is null or t.name = $2) and ($3::uuid[] is null or t.id = any($3))
             and not is_hidden(s.private, s.owner_id, s.team_id, $5, $6) and ($7::uuid is null or s.key_id = $7)
           order by 4 desc, 3 desc, s.created_at desc limit 2"#,
        name.as_str(),
        team.map(Name::as_str),
        visibility.teams.as_deref(),
        &visibility.own_teams,
        visibility.viewer,
        &visibility.limited_teams, visibility.only_key, ).fetch_all(db)
    .await?;
    match &best[..] {
        [first, second] if second.live && first.own == second.own => Err(SessionError::Ambiguous {
            name: name.to_string(),
            first: first.team.to_string(),
            second: second.team.to_string(),
        }
        .into()),
        _ => Ok(best.first().map(|first| first.id)),
    }
}

/// Returns when the caller may no longer use the session.
pub async fn until_revoked(app: &App, caller: &Caller, session: SessionId) -> Error {
    let check = || async {
        let user = Caller::with_key(&app.db, caller.key).await?.user;
        find(&app.db, &user, &session.to_string(), |it| Action::Use(it.team)).await.map(drop)
    };
    caller::until_refused(app, |change| change == Change::Access, check).await
}

/// The names of the user's teams' sessions, with the user's own first.
pub async fn names(db: &PgPool, user: &User, limit: i64) -> Result<Vec<String>> {
    let visibility = Visibility::of(user);
    let names = sqlx::query_scalar!(
        "select name from sessions where team_id = any($1) and goal <> 'deleted' and pool_id is null
             and not is_hidden(private, owner_id, team_id, $2, $3)
         order by owner_id = $2 desc, created_at desc limit $4",
        &visibility.own_teams,
        visibility.viewer,
        &visibility.limited_teams,
        limit,
    );
    Ok(names.fetch_all(db).await?)
}
