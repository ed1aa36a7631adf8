//! Finds the session that someone means by `name`, `name.team` or an id.

use paddock_protocol::{
    Name,
    api::{Session, User},
    text::quoted,
};
use sqlx::PgPool;
use uuid::Uuid;

use super::{Stored, load_many};
use crate::{
    catalog::secrets::env,
    error::{Error, Result},
    identity::{self, Action},
    platform::app::App,
};

impl Stored {
    /// Whoever may enter the session could read its variables there, and so gets their values.
    /// Others get only the names.
    pub fn shown_to(self, app: &App, user: &User) -> Session {
        let Self { mut session, team, .. } = self;
        let may_enter = identity::authorize(user, Action::Use(team)).is_ok();
        match may_enter.then(|| env::open(&app.vault, team, &session.env)) {
            Some(Ok(clear)) => session.env = clear,
            Some(Err(_)) | None => session.env.values_mut().for_each(String::clear),
        }
        session
    }
}

/// The same words whether the session does not exist or belongs to another team.
pub fn missing(reference: &str) -> Error {
    Error::not_found(format!("there is no session {}. `paddock ls` lists yours", quoted(reference)))
}

/// Returns the session if the user may do `action` to it.
pub async fn find(
    db: &PgPool,
    user: &User,
    reference: &str,
    action: fn(&Stored) -> Action,
) -> Result<Stored> {
    let id = match reference.trim().parse::<Uuid>() {
        Ok(id) => id,
        Err(_) => by_name(db, user, reference).await?,
    };
    let stored = load_many(db, &[id]).await?.pop().filter(|stored| !stored.is_pooled);
    let stored = stored.ok_or_else(|| missing(reference))?;
    if stored.session.private {
        identity::require(
            user,
            Action::ViewPrivate { team: stored.team, owner: stored.owner },
            || missing(reference),
        )?;
    }
    identity::require(user, action(&stored), || missing(reference))?;
    Ok(stored)
}

/// Those that the user can see, newest first.
pub async fn list(
    db: &PgPool,
    user: &User,
    with_deleted: bool,
    before: Option<Uuid>,
    limit: i64,
) -> Result<Vec<Stored>> {
    let (teams, limited) = (identity::visible_teams(user), identity::limited_teams(user));
    let ids = sqlx::query_scalar!(
        "select s.id from sessions s join session_facts f on f.session_id = s.id
         where ($1::uuid[] is null or s.team_id = any($1)) and s.pool_id is null
           and not is_hidden(s.private, s.owner_id, s.team_id, $5, $6)
           and ($2 or f.state <> 'deleted') and ($3::uuid is null or s.id < $3)
         order by s.id desc limit $4",
        teams.as_deref(),
        with_deleted,
        before,
        limit,
        user.id.0,
        &limited
    );
    load_many(db, &ids.fetch_all(db).await?).await
}

/// The user's own teams come before those that an admin can also see, so that deleting twice never
/// reaches a stranger's session. Then a live session wins, and then the newest.
async fn by_name(db: &PgPool, user: &User, reference: &str) -> Result<Uuid> {
    let parse = |text: &str| text.parse::<Name>().map_err(|_| missing(reference));
    let (name, team) = match reference.split_once('.') {
        Some((name, team)) => (parse(name)?, Some(parse(team)?)),
        None => (parse(reference)?, None),
    };
    let own: Vec<Uuid> = user.teams.iter().map(|membership| membership.team_id.0).collect();
    let visible = identity::visible_teams(user);
    let best = sqlx::query!(
        r#"select s.id, t.name as team, s.goal <> 'deleted' as "live!", s.team_id = any($4) as "own!"
           from sessions s join teams t on t.id = s.team_id
           where s.name = $1 and ($2::text is null or t.name = $2) and ($3::uuid[] is null or t.id = any($3))
             and not is_hidden(s.private, s.owner_id, s.team_id, $5, $6)
           order by 4 desc, 3 desc, s.created_at desc limit 2"#,
        name.as_str(),
        team.as_ref().map(Name::as_str),
        visible.as_deref(),
        &own, user.id.0, &identity::limited_teams(user), )
    .fetch_all(db)
    .await?;
    match &best[..] {
        [first, second] if second.live && first.own == second.own => Err(Error::conflict(
            "ambiguous_name",
            format!(
                "several teams have a session {name}. Say {name}.{} or {name}.{}",
                first.team, second.team
            ),
        )),
        [first, ..] => Ok(first.id),
        [] => Err(missing(reference)),
    }
}
