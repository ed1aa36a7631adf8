//! Adoption: an admin lets a session run again that was held after the database was restored from a backup.

use paddock_protocol::{
    Name, TeamId,
    api::{HeldSession, User},
    host_link::Goal,
};
use sqlx::{PgConnection, PgPool};

use super::{
    access::Access,
    intent, lifecycle,
    restored::{self, Provenance},
    store::rows,
    stored::{self, StoredSession, not_running},
};
use crate::{
    catalog::{amendment, secrets},
    error::{Error, Result, SessionError},
    identity::{authorization::Action, teams},
};

pub async fn list(db: &PgPool) -> Result<Vec<HeldSession>> {
    let held = sqlx::query_as!(
        HeldSession,
        r#"select s.id, s.name, t.name as team, h.name as host, r.hold as "reason!"
           from restored_sessions r join sessions s on s.id = r.session_id join teams t on t.id = s.team_id
           join session_facts f on f.session_id = s.id join hosts h on h.id = f.host_id
           where r.hold is not null and s.goal <> 'deleted' and s.pool_id is null order by s.id limit 1000"#
    );
    Ok(held.fetch_all(db).await?)
}

/// Releases a held session, which never gets more access than its host last knew the session to have.
pub async fn adopt(
    db: &PgPool,
    user: &User,
    session: &StoredSession,
    team: Option<&Name>,
) -> Result<()> {
    let id = session.session.id;
    let team = match team.is_some() || session.team == teams::RECOVERY {
        true => teams::choose(db, user, team, Action::Use).await?,
        false => session.team,
    };
    let mut tx = db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    let stored = intent::lock(&mut tx, id).await?;
    if stored.goal == Goal::Deleted {
        return Err(not_running(&stored.session));
    }
    let held = restored::release(&mut tx, id)
        .await?
        .ok_or_else(|| SessionError::NotHeld { name: stored.session.name.to_string() })?;
    if team != stored.team && !held.is_new {
        return Err(Error::invalid(
            "a session that the backup had stays in its team. Leave out `--team`",
        ));
    }
    rows::move_to_team(&mut tx, id, team).await?;
    let access = match held.provenance {
        Some(provenance) if held.is_new => recovered_access(&mut tx, team, provenance).await?,
        Some(provenance) => narrowed_access(&mut tx, &stored, provenance).await?,
        None => stored.access.clone(),
    };
    access.save(&mut tx, team, id).await?;

    let stored = stored::load(&mut *tx, id).await?;
    match stored.goal {
        Goal::Running => lifecycle::wake(&mut tx, &stored, stored.session.size).await?,
        goal => intent::revise(&mut tx, &stored, goal, false).await?,
    }
    intent::record(&mut tx, &user.name, id, "session.adopt", None).await?;
    Ok(tx.commit().await?)
}

/// The access of a session that the backup lacks: the rules that the session's host remembers. A host's word
/// grants no secret.
async fn recovered_access(tx: &mut PgConnection, team: TeamId, host: Provenance) -> Result<Access> {
    let mut access = host.access;
    let named = sqlx::query_scalar!(
        "select name from policies where team_id = $1 and name = $2",
        team.0,
        access.named
    );
    access.named = named.fetch_optional(tx).await?;
    access.overlay.deny = host.deny;
    access.secrets.clear();
    Ok(access)
}

/// The access of a session that the backup has: the backup's rules and secrets, less whatever was denied or
/// revoked afterwards.
async fn narrowed_access(
    tx: &mut PgConnection,
    stored: &StoredSession,
    host: Provenance,
) -> Result<Access> {
    let mut access = stored.access.clone();
    let later_denials = host.deny.into_iter().filter(|rule| !stored.policy.deny.contains(rule));
    access.overlay.deny.extend(later_denials);
    access.narrowing.only = host.access.narrowing.only.or(access.narrowing.only);
    for secret in secrets::list(tx, stored.team).await? {
        if !host.secrets.contains(&secret.secret.name) {
            access.secrets.remove(&secret.id);
        }
    }
    Ok(access)
}
