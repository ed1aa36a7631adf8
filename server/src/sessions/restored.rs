//! Sessions after the database has gone back in time. A host may know what the database has lost: a
//! denial, a revoked secret, or a whole session.
//!
//! ```text
//! restore --> unconfirmed --- its host has the same generation ---> ordinary
//!                  |                                                    ^
//!                  | a host has a later one, or none has it             | adopt
//!                  v                                                    |
//! unknown ------> held -------------------------------------------------+
//! ```
//!
//! An archived session has no host to ask, and is held at once.
//!
//! No intent goes out for an unconfirmed session, since an intent would overwrite the host's evidence.

use paddock_protocol::{
    HostId, SessionId, TeamId, UserId,
    event::{Detail, Gap},
    host_link::{Desired, Observed, Report, Revision, Spec},
    policy::Rule,
    text::printable,
};
use serde::Deserialize;
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{
    access::{self, Access},
    draft, intent,
    names::generate_name,
    store::{facts, restores, rows, timers},
    stored::StoredSession,
    volumes,
};
use crate::{
    catalog::templates::ProcessDefaults,
    error::{Error, Result, SessionError},
    identity::teams,
    platform::{
        changes::{Change, announce},
        database,
    },
    trail,
};

/// The most sessions, on one host, that are recorded although the database lacked them.
const MAX_UNKNOWN: i64 = 4096;
pub const GAP: &str = "the database was restored from a backup, which lacks later events";
const ACTOR: &str = "restore";
const IS_NEWER: &str = "it has changed since the backup that the database was restored from";
const IS_UNKNOWN: &str = "it is newer than the backup that the database was restored from";
const IS_ABSENT: &str =
    "no host can say whether it has changed since the backup that the database was restored from";

/// What every intent carries for its host to keep. The query for intents writes this record.
#[derive(Deserialize)]
pub struct Provenance {
    team: TeamId,
    owner: UserId,
    private: bool,
    template: String,
    process_defaults: ProcessDefaults,
    pub access: Access,
    /// All that the session's policy denied, and the names of all the session's secrets, sealed or not.
    pub deny: Vec<Rule>,
    pub secrets: Vec<String>,
}

impl Provenance {
    pub fn of(intent: &Desired) -> Option<Self> {
        Self::deserialize(intent.provenance.as_ref()?).ok()
    }
}

/// What a report says of the database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReportStatus {
    /// The report is stored as usual.
    Known,
    /// The report is stored as usual, and also shows that the restored row is current.
    Confirmed,
    /// The host follows an intent that the database does not have.
    Ahead,
    Ignored,
}

#[derive(Clone, Copy)]
struct Row {
    host_id: Uuid,
    epoch: i64,
    generation: i64,
    restored_generation: Option<i64>,
    is_held: bool,
    is_found: bool,
}

/// What was known of a session while it was held.
pub struct Hold {
    /// The backup had no such session, or had it waiting in a pool.
    pub is_new: bool,
    pub provenance: Option<Provenance>,
}

fn judge(row: Option<Row>, host: HostId, revision: Revision, state: Observed) -> ReportStatus {
    let is_gone = matches!(state, Observed::Deleted | Observed::Released);
    let ahead = if is_gone { ReportStatus::Ignored } else { ReportStatus::Ahead };
    let Some(row) = row else { return ahead };
    let is_its_host = row.host_id == host.0;
    let Some(restored) = row.restored_generation.filter(|_| revision.epoch < row.epoch) else {
        // Postgres may have been restored, or have failed over, with no new epoch.
        let is_later = revision.epoch == row.epoch && revision.generation > row.generation;
        return if is_its_host && is_later { ahead } else { ReportStatus::Known };
    };
    let has_lost_its_intent = revision == Revision::default();
    if revision.generation > restored && !row.is_found {
        ahead
    } else if is_its_host && !row.is_held && !has_lost_its_intent {
        ReportStatus::Confirmed
    } else {
        ReportStatus::Ignored
    }
}

/// Locks the report's session, if there is one, and works out the report's [`ReportStatus`].
pub async fn status_of(
    tx: &mut PgConnection,
    host: HostId,
    report: &Report,
) -> Result<ReportStatus> {
    let row = sqlx::query_as!(
        Row,
        r#"select f.host_id, i.epoch, s.generation, r.generation as "restored_generation?",
                  r.hold is not null as "is_held!", coalesce(r.is_found, false) as "is_found!"
           from installation i, sessions s join session_facts f on f.session_id = s.id
           left join restored_sessions r on r.session_id = s.id
           where s.id = $1 for no key update of s"#,
        report.session.0
    );
    Ok(judge(row.fetch_optional(tx).await?, host, report.revision, report.state))
}

/// Makes every session unconfirmed. An archived session has no host to ask, and is held at once.
pub async fn mark_unconfirmed(tx: &mut PgConnection) -> Result<()> {
    let unconfirmed = sqlx::query!(
        "insert into restored_sessions (session_id, generation, hold)
         select id, s.generation, case when phase = 'archived' then $1 end
         from sessions s join session_facts f on f.session_id = s.id where goal <> 'deleted'
         on conflict (session_id) do update set generation = restored_sessions.generation returning session_id",
        IS_ABSENT
    );
    for row in unconfirmed.fetch_all(&mut *tx).await? {
        record_gap(tx, row.session_id.into()).await?;
    }
    Ok(())
}

async fn record_gap(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    trail::record(tx, session, Detail::Gap(Gap { reason: GAP.to_owned(), lost: None })).await
}

pub async fn confirm(tx: &mut PgConnection, session: SessionId, host: HostId) -> Result<()> {
    sqlx::query!("delete from restored_sessions where session_id = $1 and hold is null", session.0)
        .execute(&mut *tx)
        .await?;
    announce(tx, Change::Intent { session, host }).await
}

/// Holds the sessions that are still unconfirmed on a host that has reported all that it has. These sessions
/// were deleted or moved after the backup.
pub async fn hold_unreported(db: &PgPool, host: HostId) -> Result<()> {
    // Every heartbeat comes here, and nearly always finds nothing.
    let any = sqlx::query!("select from restored_sessions where hold is null limit 1");
    if any.fetch_optional(db).await?.is_none() {
        return Ok(());
    }
    let mut tx = db.begin().await?;
    let held = sqlx::query_scalar!(
        "update restored_sessions r set hold = $2 from session_facts f
         where f.session_id = r.session_id and f.host_id = $1 and hold is null returning r.session_id",
        host.0,
        IS_ABSENT,
    );
    for session in held.fetch_all(&mut *tx).await? {
        announce(&mut tx, Change::Intent { session: session.into(), host }).await?;
    }
    Ok(tx.commit().await?)
}

/// Holds a session that is [`ReportStatus::Ahead`]. `intent` is what its host follows, if the host can say.
pub async fn hold(
    db: &PgPool,
    host: HostId,
    report: &Report,
    intent: Option<Desired>,
) -> Result<()> {
    let session = report.session;
    let mut tx = db.begin().await?;
    // Another server may have had the same report.
    sqlx::query!("select pg_advisory_xact_lock(hashtext($1::uuid::text))", session.0)
        .execute(&mut *tx)
        .await?;
    if status_of(&mut tx, host, report).await? != ReportStatus::Ahead {
        return Ok(());
    }
    let is_pooled = sqlx::query_scalar!(
        r#"select pool_id is not null as "it!" from sessions where id = $1"#,
        session.0
    );
    let is_pooled = is_pooled.fetch_optional(&mut *tx).await?;
    let is_new = is_pooled != Some(false);
    if is_pooled.is_none() && !has_room_for_unknown(&mut tx, host).await? {
        tracing::error!(%host, %session, "the host has too many sessions that the database lacks");
        return Ok(());
    }
    if is_new {
        insert_unknown(&mut tx, session, intent.as_ref()).await?;
    }
    let is_private = intent.as_ref().and_then(Provenance::of).is_some_and(|it| it.private);
    rows::follow_host(&mut tx, session, report.revision, intent.as_ref(), is_private).await?;
    // What the backup was about to restore is older than what the host has now.
    restores::finish(&mut tx, session, None, Some(IS_NEWER)).await?;
    facts::found_on(&mut tx, host, report).await?;
    let reason = if is_new { IS_UNKNOWN } else { IS_NEWER };
    sqlx::query!(
        "insert into restored_sessions values ($1, 0, $2, true, $3, $4)
         on conflict (session_id) do update set hold = $2, is_found = true, intent = $3, is_new = $4",
        session.0,
        reason,
        intent.as_ref().map(database::without_nul).transpose()?,
        is_new,
    )
    .execute(&mut *tx)
    .await?;
    announce(&mut tx, Change::Intent { session, host }).await?;
    if is_pooled.is_none() {
        record_gap(&mut tx, session).await?;
    }
    intent::record(&mut tx, ACTOR, session, "session.hold", Some(reason.to_owned())).await?;
    Ok(tx.commit().await?)
}

async fn has_room_for_unknown(tx: &mut PgConnection, host: HostId) -> Result<bool> {
    let count = sqlx::query_scalar!(
        r#"select count(*) as "count!" from restored_sessions join session_facts using (session_id)
           where host_id = $1 and is_new and state <> 'deleted'"#,
        host.0
    );
    Ok(count.fetch_one(tx).await? < MAX_UNKNOWN)
}

/// Writes the row of a session that the backup lacks, so that the session can be listed and deleted like any
/// other. The row allows nothing, and the run that the session may have had is over.
async fn insert_unknown(
    tx: &mut PgConnection,
    session: SessionId,
    intent: Option<&Desired>,
) -> Result<()> {
    let spec = intent.map_or_else(Spec::unknown, |intent| intent.spec.clone());
    let provenance = intent.and_then(Provenance::of);
    let (team, owner) = team_and_owner(tx, provenance.as_ref()).await?;
    let template = provenance.as_ref().map(|it| printable(&it.template));
    let defaults = provenance.map(|it| it.process_defaults).unwrap_or_default();
    rows::insert_found(tx, session, (team, owner), &spec, template, &defaults).await?;
    access::close(tx, session).await?;
    timers::save(tx, session, &draft::Settings::default()).await?;
    volumes::reattach(tx, session, team, &spec.volumes).await
}

/// The session's own team and owner where the database has them, and otherwise a team that only admins can
/// see, and an admin.
async fn team_and_owner(
    tx: &mut PgConnection,
    provenance: Option<&Provenance>,
) -> Result<(TeamId, UserId)> {
    let found = sqlx::query!(
        r#"select (select id from teams where id = $1 and removed_at is null) as team,
                  (select id from users order by id = $2 is true desc, admin and removed_at is null desc, id limit 1) as "owner!""#,
        provenance.map(|it| it.team.0),
        provenance.map(|it| it.owner.0),
    );
    let found = found.fetch_one(&mut *tx).await?;
    if found.team.is_none() {
        teams::ensure_recovery(tx, &generate_name("recovered")).await?;
    }
    Ok((found.team.map_or(teams::RECOVERY, TeamId), found.owner.into()))
}

/// What a held session's users are told.
pub fn explain(session: SessionId, reason: &str) -> String {
    format!("{reason}. An admin can run `paddock adopt {session}`, or delete it")
}

/// Refuses to wake a held session. An unconfirmed session may be asked to wake, since its host is told
/// nothing yet.
pub async fn require_not_held(tx: &mut PgConnection, stored: &StoredSession) -> Result<()> {
    match hold_reason(tx, stored).await? {
        Some(Some(reason)) => Err(refusal(stored, &explain(stored.session.id, &reason))),
        _ => Ok(()),
    }
}

/// Refuses a held or unconfirmed session, before its policy is given to another session.
pub async fn require_current(tx: &mut PgConnection, stored: &StoredSession) -> Result<()> {
    match hold_reason(tx, stored).await? {
        Some(Some(reason)) => Err(refusal(stored, &explain(stored.session.id, &reason))),
        Some(None) => {
            Err(refusal(stored, "its host has not reported since the restore. Try again"))
        }
        None => Ok(()),
    }
}

/// `None` for an ordinary session, and `Some(None)` for an unconfirmed session that is not held.
async fn hold_reason(
    tx: &mut PgConnection,
    stored: &StoredSession,
) -> Result<Option<Option<String>>> {
    let hold = sqlx::query_scalar!(
        "select hold from restored_sessions where session_id = $1",
        stored.session.id.0
    );
    Ok(hold.fetch_optional(tx).await?)
}

fn refusal(stored: &StoredSession, why: &str) -> Error {
    SessionError::Held { name: stored.session.name.to_string(), why: why.to_string() }.into()
}

/// Ends a session's hold. `None` if the session is not held.
pub async fn release(tx: &mut PgConnection, session: SessionId) -> Result<Option<Hold>> {
    let held = sqlx::query!(
        "delete from restored_sessions where session_id = $1 and hold is not null returning is_new, intent",
        session.0
    );
    Ok(held.fetch_optional(tx).await?.map(|held| {
        let intent: Option<Desired> =
            held.intent.and_then(|json| serde_json::from_value(json).ok());
        Hold { is_new: held.is_new, provenance: intent.as_ref().and_then(Provenance::of) }
    }))
}

#[cfg(test)]
mod tests {
    use Observed::{Released, Running};

    use super::*;

    #[test]
    fn only_its_own_host_at_the_backups_generation_confirms_a_restored_session() {
        let own = HostId::generate();
        let other = HostId::generate();
        let restored = Row {
            host_id: own.0,
            epoch: 9,
            generation: 8,
            restored_generation: Some(3),
            is_held: false,
            is_found: false,
        };
        let ordinary = Row { restored_generation: None, ..restored };
        for (row, host, epoch, generation, state, expected) in [
            (Some(restored), own, 1, 3, Running, ReportStatus::Confirmed),
            (Some(restored), own, 1, 4, Running, ReportStatus::Ahead),
            (Some(restored), own, 1, 4, Released, ReportStatus::Ignored),
            (Some(restored), own, 0, 0, Running, ReportStatus::Ignored),
            (Some(restored), other, 1, 3, Running, ReportStatus::Ignored),
            (Some(restored), other, 1, 6, Running, ReportStatus::Ahead),
            (Some(ordinary), own, 1, 20, Running, ReportStatus::Known),
            (Some(ordinary), own, 9, 9, Running, ReportStatus::Ahead),
            (Some(ordinary), other, 9, 9, Running, ReportStatus::Known),
            (None, own, 1, 1, Running, ReportStatus::Ahead),
            (None, own, 1, 1, Released, ReportStatus::Ignored),
        ] {
            let revision = Revision { epoch, generation };
            assert_eq!(judge(row, host, revision, state), expected, "{revision:?} {state:?}");
        }
    }
}
