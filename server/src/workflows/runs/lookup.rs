//! Finding runs, for those who may see them.

use chrono::{DateTime, Utc};
use paddock_protocol::{
    api::{Run, User},
    text::quoted,
};
use sqlx::PgPool;
use uuid::Uuid;

use super::{
    report,
    run::{self, StoredRun},
};
use crate::{
    error::{Error, Result, RunError, unless_missing},
    identity::{
        authorization::{self, Action},
        visibility::Visibility,
    },
    sessions::names::Reference,
};

/// Finds a run by id, `name.team` or name, if the user may do `action` to it. A name means the newest
/// such run in the user's own teams.
pub async fn find(
    db: &PgPool,
    user: &User,
    reference: &str,
    action: fn(&StoredRun) -> Action,
) -> Result<StoredRun> {
    let missing = || Error::from(RunError::NotFound { reference: quoted(reference) });
    let visibility = Visibility::of(user);
    let wanted = Reference::parse(reference).ok_or_else(missing)?;
    let id = sqlx::query_scalar!(
        "select r.id from runs r join teams t on t.id = r.team_id left join sessions s on s.id = r.session_id
         where (r.id = $1 or (r.name = $2 and ($3::text is null or t.name = $3))) and ($4::uuid[] is null or t.id = any($4))
           and not is_hidden(coalesce(s.private, (plan #> '{request,session,private}')::boolean), r.owner_id, t.id, $6, $7)
         order by t.id = any($5) desc, r.id desc limit 1",
        wanted.id(),
        wanted.name(),
        wanted.team(),
        visibility.teams.as_deref(),
        &visibility.own_teams,
        visibility.viewer,
        &visibility.limited_teams,
    );
    let run = run::load(db, id.fetch_optional(db).await?.ok_or_else(missing)?.into()).await?;
    authorization::require(user, action(&run), missing).map(|()| run)
}

/// The runs that the user can see and that had not ended by `since`, newest first.
pub async fn list(
    db: &PgPool,
    user: &User,
    since: Option<DateTime<Utc>>,
    before: Option<Uuid>,
    limit: i64,
) -> Result<Vec<Run>> {
    let visibility = Visibility::of(user);
    let ids = sqlx::query_scalar!(
        "select r.id from runs r left join sessions s on s.id = r.session_id
         where ($1::uuid[] is null or r.team_id = any($1)) and coalesce(ended_at >= $2, true) and ($3::uuid is null or r.id < $3)
           and not is_hidden(coalesce(s.private, (plan #> '{request,session,private}')::boolean), r.owner_id, r.team_id, $5, $6)
         order by r.id desc limit $4",
        visibility.teams.as_deref(),
        since.max(Some(DateTime::UNIX_EPOCH)),
        before,
        limit,
        visibility.viewer,
        &visibility.limited_teams,
    );
    let mut db = db.acquire().await?;
    let mut found = Vec::new();
    for id in ids.fetch_all(&mut *db).await? {
        let described = async {
            let run = run::load(&mut *db, id.into()).await?;
            report::describe(&mut db, &run).await
        };
        // A run may be purged while the list is read.
        found.extend(unless_missing(described.await)?);
    }
    Ok(found)
}
