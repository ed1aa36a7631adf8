//! The `quarantines` table. A quarantine covers sessions by a rule, so it also keeps new sessions from being made.
//!
//! ```text
//!          impose                      lift, and no other              room and quota
//! running ────────> paused, and owed ──────────────────────> owed only ──────────────> running
//!                   a wake             quarantine covers it
//! ```
//!
//! A session that was at rest is owed nothing, and stays at rest.

use paddock_protocol::{
    TeamId,
    api::{ChangeQuarantine, Quarantine, Rank, User},
    event::{self, Detail},
};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{
    awake,
    confirmation::{self, Awaited},
    parse_reason,
    target::Target,
};
use crate::{
    catalog::amendment,
    error::{ContainmentError, Error, Result},
    identity::{
        authorization::{self, Action},
        visibility::Visibility,
    },
    platform::{
        app::App,
        changes::{Change, announce_all},
        sql_enum::{Sql, SqlEnum},
    },
    sessions::{intent, store::quarantine_pauses},
    trail,
};

impl SqlEnum for Rank {
    const SQL_TYPE: &str = "rank";
}

/// Returns once every VM that the quarantine covers is at rest. Asking again waits again.
pub async fn impose(app: &App, user: &User, request: &ChangeQuarantine) -> Result<Quarantine> {
    let target = Target::find(&app.db, user, request).await?;
    let reason = parse_reason(request.reason.as_deref())?;
    let mut tx = app.db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    let id = save(&mut tx, user, &target, reason.as_deref()).await?;
    let covered = lock_covered(&mut tx, &[id]).await?;
    let awake = awake(&mut tx, &covered).await?;
    let to_pause = quarantine_pauses::insert(&mut tx, &awake).await?;
    intent::revise_all(&mut tx, &awake, &to_pause).await?;
    record(&mut tx, user, "quarantine.add", &target, reason, &covered).await?;
    tx.commit().await?;
    confirmation::wait(app, &awake, Awaited::Rest, "the quarantine").await?;
    let lifted = || {
        ContainmentError::Unconfirmed("the quarantine has been lifted already".to_owned()).into()
    };
    list(&app.db, user, Some(id)).await?.pop().ok_or_else(lifted)
}

/// A second quarantine of the same target and rank is the first one again.
async fn save(
    tx: &mut PgConnection,
    user: &User,
    target: &Target,
    reason: Option<&str>,
) -> Result<Uuid> {
    let because = reason.map_or(String::new(), |reason| format!(" ({reason})"));
    let id = sqlx::query_scalar!(
        r#"with earlier as (
               select id from quarantines
               where (session_id, user_id, team_id, rank) is not distinct from ($2::uuid, $3::uuid, $4::uuid, $6::rank)
           ), new as (
               insert into quarantines (id, session_id, user_id, team_id, actor_id, rank, reason, notice)
               select $1, $2, $3, $4, $5, $6, $7, $8 where not exists (select from earlier) returning id
           )
           select id as "id!" from earlier union all select id from new"#,
        Uuid::now_v7(),
        target.session.map(|session| session.0),
        target.user.map(|user| user.0),
        target.team.map(|team| team.0),
        user.id.0,
        Sql(authorization::rank(user, target.team)) as _,
        reason,
        format!("{} has put {} in quarantine{because}", user.name, target.subject),
    );
    Ok(id.fetch_one(tx).await?)
}

pub struct Lifted {
    /// Who had added each quarantine, and why.
    pub notices: Vec<String>,
    pub covered: Vec<Uuid>,
}

/// Removes every quarantine of the target. Wakes no session.
pub async fn lift(db: &PgPool, user: &User, request: &ChangeQuarantine) -> Result<Lifted> {
    let target = Target::find(db, user, request).await?;
    let reason = parse_reason(request.reason.as_deref())?;
    let mut tx = db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    // An admin who names a user and no team means that user's quarantines in every team.
    let found = sqlx::query!(
        r#"select id, actor_id, rank as "rank: Sql<Rank>", notice from quarantines
           where (session_id, user_id) is not distinct from ($1::uuid, $2::uuid)
             and (team_id is not distinct from $3 or ($2 is not null and $3 is null))"#,
        target.session.map(|session| session.0),
        target.user.map(|user| user.0),
        target.team.map(|team| team.0),
    );
    let found = found.fetch_all(&mut *tx).await?;
    if found.is_empty() {
        return Err(ContainmentError::NoQuarantine { subject: target.subject }.into());
    }
    for quarantine in &found {
        require_rank(user, target.team, quarantine.rank.0, &quarantine.notice)
            .map_err(|error| target.session.into_iter().fold(error, Error::concerning))?;
        if target.user == Some(user.id) && quarantine.actor_id != user.id.0 {
            return Err(ContainmentError::OwnQuarantine.into());
        }
    }
    let ids = Vec::from_iter(found.iter().map(|quarantine| quarantine.id));
    let covered = lock_covered(&mut tx, &ids).await?;
    sqlx::query!("delete from quarantines where id = any($1)", &ids).execute(&mut *tx).await?;
    // A VM that could not be paused gets its egress back.
    let awake = awake(&mut tx, &covered).await?;
    intent::revise_all(&mut tx, &awake, &[]).await?;
    record(&mut tx, user, "quarantine.lift", &target, reason, &covered).await?;
    tx.commit().await?;
    Ok(Lifted { notices: found.into_iter().map(|quarantine| quarantine.notice).collect(), covered })
}

/// Checks that the user may lift a quarantine of this rank, or look into what the quarantine holds. Neither is for
/// the narrow keys that agents and scripts are given.
pub(super) fn require_rank(
    user: &User,
    team: Option<TeamId>,
    needed: Rank,
    notice: &str,
) -> Result<()> {
    authorization::require(user, Action::ManageCredentials(user.id), || {
        Error::internal("a user is hidden from themselves")
    })?;
    let who = match needed {
        _ if authorization::rank(user, team) >= needed => return Ok(()),
        Rank::Admin => "an admin",
        Rank::Owner | Rank::Member => "a team owner or an admin",
    };
    Err(ContainmentError::Outranked { notice: notice.to_owned(), who }.into())
}

async fn lock_covered(tx: &mut PgConnection, quarantines: &[Uuid]) -> Result<Vec<Uuid>> {
    let covered = sqlx::query_scalar!(
        "select s.id from sessions s join session_facts f on f.session_id = s.id
         where f.state <> 'deleted' and s.id in (select session_id from quarantined_sessions where quarantine_id = any($1))
         order by s.id for no key update of s",
        quarantines,
    );
    Ok(covered.fetch_all(tx).await?)
}

/// Tells the trails, the runs' drivers and the open connections of a change.
async fn record(
    tx: &mut PgConnection,
    user: &User,
    action: &str,
    target: &Target,
    reason: Option<String>,
    sessions: &[Uuid],
) -> Result<()> {
    announce_all(tx, [Change::Quarantines, Change::Access]).await?;
    let subject = &target.subject;
    let detail = reason.map_or(subject.clone(), |reason| format!("{subject}: {reason}"));
    let action = event::Action::new(&user.name, action, Some(detail));
    trail::record_for_all(tx, sessions, Detail::Api(action.clone())).await?;
    match target.session {
        Some(_) => Ok(()),
        None => trail::administration(tx, target.team, action).await,
    }
}

/// The quarantines that concern what the user can see, oldest first.
pub async fn list(db: &PgPool, user: &User, only: Option<Uuid>) -> Result<Vec<Quarantine>> {
    let visibility = Visibility::of(user);
    let rows = sqlx::query!(
        r#"select s.name as "session?", u.name as "user?", t.name as "team?", actor.name as actor,
                  q.rank as "rank: Sql<Rank>", q.reason, q.created_at,
                  covered.count as "sessions!", covered.hosts as "hosts!"
           from quarantines q join users actor on actor.id = q.actor_id
           left join sessions s on s.id = q.session_id left join users u on u.id = q.user_id
           left join teams t on t.id = q.team_id,
           lateral (
               select count(*), coalesce(array_agg(distinct h.name) filter (where holds_memory(c, f)), '{}') as hosts
               from quarantined_sessions join sessions c on c.id = session_id
               join session_facts f on f.session_id = c.id join hosts h on h.id = f.host_id
               where quarantine_id = q.id and f.state <> 'deleted' and ($2::uuid[] is null or c.team_id = any($2))
           ) covered
           where coalesce(q.id = $1, true)
             and ($2 is null or q.team_id = any($2) or (q.team_id is null and (q.user_id is null or covered.count > 0)))
             and (s.id is null or not is_hidden(s.private, s.owner_id, s.team_id, $3, $4))
             and ($5::uuid is null or s.key_id = $5)
           order by q.created_at"#,
        only,
        visibility.teams.as_deref(),
        visibility.viewer,
        &visibility.limited_teams,
        visibility.only_key,
    );
    let quarantines = rows.fetch_all(db).await?.into_iter().map(|row| Quarantine {
        session: row.session,
        user: row.user,
        team: row.team,
        actor: row.actor,
        rank: row.rank.0,
        reason: row.reason,
        created_at: row.created_at,
        sessions: row.sessions,
        unconfirmed_hosts: row.hosts,
    });
    Ok(quarantines.collect())
}

/// Refuses new work of a user in a team, if a quarantine covers either.
pub async fn require_owner_free(tx: &mut PgConnection, team: TeamId, owner: &User) -> Result<()> {
    let notice = sqlx::query_scalar!("select quarantine_of_owner($1, $2)", team.0, owner.id.0);
    ContainmentError::unless_free(notice.fetch_one(tx).await?.as_deref())
}
