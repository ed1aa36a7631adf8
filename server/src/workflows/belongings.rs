//! What a user has, and handing it to another user. Both work for a user who has been removed, too.

use std::collections::BTreeSet;

use paddock_protocol::{
    Name, SessionId, UserId,
    api::{Belonging, User},
    event::{self, Detail},
};
use sqlx::{PgConnection, PgExecutor, PgPool};
use uuid::Uuid;

use super::runs;
use crate::{
    catalog::{amendment, secrets},
    error::{ContainmentError, Error, Result},
    identity::{
        authorization::{self, Action},
        users,
    },
    platform::app::App,
    sessions::{
        containment::quarantine,
        intent,
        policy::enforcement,
        store::{rows, snapshots},
        volumes,
    },
    trail,
};

/// What [`transfer`] hands over. The rest is the team's settings, which the team's owners control anyway.
const TRANSFERRED: [&str; 4] = ["run", "session", "snapshot", "volume"];

struct Row {
    kind: String,
    name: String,
    team: String,
    team_id: Uuid,
    quarantine: Option<String>,
}

impl From<Row> for Belonging {
    fn from(Row { kind, name, team, .. }: Row) -> Self {
        Self { kind, name, team }
    }
}

pub async fn list(db: &PgPool, admin: &User, name: &Name) -> Result<Vec<Belonging>> {
    authorization::require_inspector(admin)?;
    let user = users::find_even_removed(db, name).await?;
    Ok(rows_of(db, user).await?.into_iter().map(Belonging::from).collect())
}

async fn rows_of(db: impl PgExecutor<'_>, user: UserId) -> Result<Vec<Row>> {
    let rows = sqlx::query_as!(
        Row,
        r#"select kind as "kind!", it.name as "name!", t.name as team, t.id as team_id,
                  coalesce(quarantine_of(session_id), quarantine_of_owner(t.id, $1)) as quarantine
           from (
               select 'session' as kind, name, team_id, id as session_id from sessions
                   where owner_id = $1 and goal <> 'deleted' and pool_id is null and check_of is null
               union all select 'run', name, team_id, session_id from runs where owner_id = $1
               union all select 'snapshot', s.name || ':' || label, team_id, s.id from snapshots n join sessions s on s.id = session_id
                   where n.owner_id = $1 and state = 'done' and not is_garbage and layer_key is null and not is_archive
               union all select 'volume', name, team_id, session_id from volumes where owner_id = $1 and not is_garbage
               union all select 'template', name, team_id, null from templates where owner_id = $1
               union all select 'policy', name, team_id, null from policies where owner_id = $1
               union all select 'secret', name, team_id, null from secrets where owner_id = $1
               union all select 'pool', template, team_id, null from pools where owner_id = $1
           ) it join teams t on t.id = team_id where t.removed_at is null order by 3, 1, 2"#,
        user.0,
    );
    Ok(rows.fetch_all(db).await?)
}

/// Hands over all sessions, runs, snapshots and volumes, or none. Returns what was handed over, once no host has the
/// former owner's personal secrets for those sessions any more.
pub async fn transfer(app: &App, admin: &User, name: &Name, to: &Name) -> Result<Vec<Belonging>> {
    authorization::require_admin(admin)?;
    let from = users::find_even_removed(&app.db, name).await?;
    let heir = users::load(&app.db, users::find(&app.db, to).await?).await?;
    if heir.id == from {
        return Err(Error::invalid("name another user to hand the work to"));
    }
    let mut tx = app.db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    let mut handed = rows_of(&mut *tx, from).await?;
    handed.retain(|row| TRANSFERRED.contains(&row.kind.as_str()));
    handed.iter().try_for_each(|row| check(row, &heir))?;
    for team in BTreeSet::from_iter(handed.iter().map(|row| row.team_id)) {
        quarantine::require_owner_free(&mut tx, team.into(), &heir).await?;
    }

    // A run is locked before its session.
    runs::store::transfer(&mut tx, from, heir.id).await?;
    let sessions = sqlx::query!(
        r#"select id, goal <> 'deleted' as "is_live!" from sessions where owner_id = $1 and pool_id is null
           order by id for no key update"#,
        from.0,
    );
    let sessions = sessions.fetch_all(&mut *tx).await?;
    let live = Vec::from_iter(sessions.iter().filter(|it| it.is_live).map(|it| it.id));
    let mut narrowed = Vec::new();
    for id in &live {
        narrowed.extend(revoke_personal_secrets(&mut tx, *id).await?.then_some(SessionId(*id)));
    }
    rows::transfer(&mut tx, &Vec::from_iter(sessions.iter().map(|it| it.id)), heir.id).await?;
    snapshots::transfer(&mut tx, from, heir.id).await?;
    volumes::transfer(&mut tx, from, heir.id).await?;
    let action =
        event::Action::new(&admin.name, "user.transfer", Some(format!("from {name} to {to}")));
    trail::record_for_all(&mut tx, &live, Detail::Api(action.clone())).await?;
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    enforcement::enforced(app, &narrowed).await?;
    Ok(handed.into_iter().map(Belonging::from).collect())
}

/// A quarantine of a user goes by who owns a session, so a transfer would get round it.
fn check(row: &Row, heir: &User) -> Result<()> {
    let Row { kind, name, team, .. } = row;
    ContainmentError::unless_free(row.quarantine.as_deref())?;
    authorization::authorize(heir, Action::Use(row.team_id.into())).map_err(|_| {
        let heir = &heir.name;
        Error::invalid(format!("the {kind} {name} is in the team {team}, which {heir} cannot use. Run `paddock team add {team} {heir}` first"))
    })
}

/// Returns whether the session had any.
async fn revoke_personal_secrets(tx: &mut PgConnection, id: Uuid) -> Result<bool> {
    let stored = intent::lock(tx, id.into()).await?;
    if !stored.has_personal_secret {
        return Ok(false);
    }
    let mut access = stored.access.clone();
    for personal in
        secrets::list(&mut *tx, stored.team).await?.iter().filter(|it| it.secret.personal)
    {
        access.secrets.remove(&personal.id);
    }
    access.save(tx, stored.team, id.into()).await?;
    intent::revise(tx, &stored, stored.goal, false).await.map(|()| true)
}
