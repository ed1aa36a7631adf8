//! Finding runs, for those who may see them.

use chrono::{DateTime, Utc};
use paddock_protocol::{
    api::{ListFilter, Run, RunOutcome, RunState, User, wire_name},
    text::quoted,
};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use uuid::Uuid;

use super::{
    report,
    run::{self, StoredRun},
};
use crate::{
    error::{ContainmentError, Error, Result, RunError, unless_missing},
    identity::{
        authorization::{self, Action},
        visibility::Visibility,
    },
    sessions::{
        names::Reference,
        selection::{self, Selection},
    },
};

const STATES: &str = "installing, queued, cloning, setting_up, running, saving, checking or ended, or one of the outcomes \
    succeeded, needs_review, failed, timed_out, over_budget, stalled, cancelled and interrupted";

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Status {
    State(RunState),
    Outcome(RunOutcome),
}

/// Finds a run by id, `name.team` or name, if the user may do `action` to it. A name means the newest
/// such run in the user's own teams. A run in quarantine can only be looked at.
pub async fn find(
    db: &PgPool,
    user: &User,
    reference: &str,
    action: fn(&StoredRun) -> Action,
) -> Result<StoredRun> {
    let run = find_despite_quarantine(db, user, reference, action).await?;
    let notice = run.hold.as_deref().filter(|_| !action(&run).only_looks());
    match (ContainmentError::unless_free(notice), run.session) {
        (Err(error), Some(session)) => Err(error.concerning(session)),
        (free, _) => free.map(|()| run),
    }
}

/// Like [`find`], for cancelling a run.
pub async fn find_despite_quarantine(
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
           and ($8::uuid is null or r.key_id = $8)
         order by t.id = any($5) desc, r.id desc limit 1",
        wanted.id(),
        wanted.name(),
        wanted.team(),
        visibility.teams.as_deref(),
        &visibility.own_teams,
        visibility.viewer,
        &visibility.limited_teams, visibility.only_key, );
    let run = run::load(db, id.fetch_optional(db).await?.ok_or_else(missing)?.into()).await?;
    authorization::require_on_session(user, run.key, action(&run), missing).map(|()| run)
}

/// The runs that the user can see, that match, and that had not ended by `since`, newest first.
pub async fn list(
    db: &PgPool,
    user: &User,
    filter: &ListFilter,
    since: Option<DateTime<Utc>>,
    before: Option<Uuid>,
    limit: i64,
) -> Result<Vec<Run>> {
    let visibility = Visibility::of(user);
    let selection = Selection::of(db, user, filter).await?;
    let states =
        Vec::from_iter(selection::parse_states::<Status>(filter, STATES)?.iter().map(wire_name));
    let ids = sqlx::query_scalar!(
        "select r.id from runs r left join sessions s on s.id = r.session_id
         where ($1::uuid[] is null or r.team_id = any($1)) and (ended_at >= $2 or ended_at is null) and ($3::uuid is null or r.id < $3)
           and not is_hidden(coalesce(s.private, (plan #> '{request,session,private}')::boolean), r.owner_id, r.team_id, $5, $6)
           and ($7::uuid is null or r.key_id = $7) and ($8::uuid[] is null or r.owner_id = any($8))
           and plan #> '{request,session,labels}' @> all($9) and coalesce(r.created_at < $10, true)
           and (cardinality($11::text[]) = 0 or r.state::text = any($11) or (
               select progress #>> '{verdict,0}' from run_attempts where run_id = r.id order by number desc limit 1) = any($11))
         order by r.id desc limit $4", selection.teams.as_deref(),
        since.max(Some(DateTime::UNIX_EPOCH)),
        before,
        limit,
        visibility.viewer,
        &visibility.limited_teams, visibility.only_key, selection.owners.as_deref(), &selection.labels, selection.created_before, &states, );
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
