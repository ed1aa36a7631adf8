//! The events of sessions, for those who may see them.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::{StreamExt, stream::BoxStream};
use paddock_protocol::{
    SessionId, TeamId,
    api::{EventFilter, ExportFilter, User},
    event::{self, Detail},
    host_link::Stream,
};
use paddock_trust::chain::Selection;
use sqlx::{PgExecutor, PgPool};
use tokio::time::sleep;
use uuid::Uuid;

use super::lookup;
use crate::{
    error::{AccessError, Error, Result},
    identity::{
        authorization::{self, Action},
        teams,
        visibility::Visibility,
    },
    platform::{app::App, clock},
    trail::{
        self, bundle, collection,
        search::{Scope, Search},
    },
};

const MAX_ANCESTORS: i32 = 32;
/// A host's events trail its guests' output by a moment. Later events are marked as still arriving.
pub const EVENTS_PATIENCE: Duration = Duration::from_secs(10);
/// A host that has not said for this long up to when it has shipped its events has stopped saying so.
const MARK_LAG: TimeDelta = TimeDelta::milliseconds(1500);
const EVENTS_POLL: Duration = Duration::from_millis(100);

async fn ancestors(db: &PgPool, session: SessionId) -> Result<Vec<(Uuid, Option<DateTime<Utc>>)>> {
    let rows = sqlx::query!(
        r#"with recursive line as (
               select $1::uuid as id, null::timestamptz as forked_at, 0 as depth
               union all
               select n.session_id, coalesce(n.finished_at, now()), depth + 1
               from line join sessions s using (id) join snapshots n on n.id = s.born_of where depth < $2
           )
           select id as "id!", forked_at from line where depth > 0"#,
        session.0,
        MAX_ANCESTORS,
    );
    Ok(rows.fetch_all(db).await?.into_iter().map(|row| (row.id, row.forked_at)).collect())
}

/// Up to when the events of the session's host have all arrived. A host that never says is taken to be
/// prompt.
pub async fn events_until(db: impl PgExecutor<'_>, session: SessionId) -> Result<DateTime<Utc>> {
    let until = sqlx::query_scalar!(
        r#"select coalesce(h.events_until, now() - interval '0.5 s') as "until!"
           from session_facts f join hosts h on h.id = f.host_id where f.session_id = $1"#,
        session.0
    );
    Ok(until.fetch_one(db).await?)
}

/// Like [`events_until`], for a caller that will look again. A host with no recent events says nothing unasked.
pub async fn watch_events_until(app: &App, session: SessionId) -> Result<DateTime<Utc>> {
    let until = events_until(&app.db, session).await?;
    if clock::now() - until > MARK_LAG {
        let host = sqlx::query_scalar!(
            r#"select host_id as "host!" from session_facts where session_id = $1"#,
            session.0
        );
        app.links.ask::<()>(host.fetch_one(&app.db).await?.into(), Stream::Marks).await;
    }
    Ok(until)
}

/// Waits for the session's events up to `time`, and returns whether they have arrived.
pub async fn await_events(
    app: &App,
    session: SessionId,
    time: DateTime<Utc>,
    patience: Duration,
) -> Result<bool> {
    let arrival = async {
        while watch_events_until(app, session).await? < time {
            sleep(EVENTS_POLL).await;
        }
        Ok(true)
    };
    clock::timeout(patience, arrival).await.unwrap_or(Ok(false))
}

/// Checks a filter, and confines the search to what the user may see.
pub async fn search(db: &PgPool, user: &User, filter: EventFilter) -> Result<Search> {
    let Visibility { viewer, mut teams, limited_teams, only_key, .. } = Visibility::of(user);
    if let Some(team) = &filter.team {
        teams = Some(vec![teams::find(db, user, team.as_str(), Action::View).await?.0]);
    }
    let mut lineage = Vec::new();
    if let Some(reference) = &filter.session {
        let session =
            lookup::find(db, user, reference, |it| Action::View(it.team)).await?.session.id;
        lineage.push((session.0, None));
        if filter.own != Some(true) {
            lineage.extend(ancestors(db, session).await?);
        }
    }
    Search::new(filter, Scope { lineage, teams, viewer, limited_teams, only_key })
}

/// Exports one whole trail, or with a team or a period a collection. The export is itself recorded.
pub async fn export(
    app: Arc<App>,
    user: &User,
    filter: ExportFilter,
) -> Result<BoxStream<'static, Result<Bytes>>> {
    let ExportFilter { session, team: team_name, since, until } = filter;
    let [since, until] = [since, until].map(|time| time.map(|time| time.max(DateTime::UNIX_EPOCH)));
    let (session, team) = match (session, &team_name) {
        (Some(_), Some(_)) => {
            return Err(Error::invalid("export a session or a team, and not both"));
        }
        (Some(reference), None) => (
            Some(
                lookup::find(&app.db, user, &reference, |it| Action::View(it.team))
                    .await?
                    .session
                    .id,
            ),
            None,
        ),
        (None, Some(name)) => {
            (None, Some(find_wholly_visible(&app.db, user, name.as_str()).await?))
        }
        (None, None) => authorization::require_inspector(user).map(|()| (None, None))?,
    };
    let bounds = [("since", since), ("until", until)].into_iter();
    let bounds =
        Vec::from_iter(bounds.filter_map(|(word, time)| Some(format!("{word} {}", time?))));
    let action = event::Action::new(
        &user.name,
        "audit.export",
        Some(bounds.join(", ")).filter(|it| !it.is_empty()),
    );
    let mut tx = app.db.begin().await?;
    match session {
        Some(session) => trail::record(&mut tx, session, Detail::Api(action)).await?,
        None => trail::administration(&mut tx, team, action).await?,
    }
    tx.commit().await?;
    if team.is_none() && bounds.is_empty() {
        return Ok(bundle::export(app, session).await?.boxed());
    }
    let selection = Selection {
        team: team_name.map(|name| name.to_string()),
        session: session.map(|session| session.0),
        since,
        until,
    };
    Ok(collection::export(app, team, selection).await?.boxed())
}

/// A team's export is signed as whole, so it is only for those from whom no session is hidden.
async fn find_wholly_visible(db: &PgPool, user: &User, name: &str) -> Result<TeamId> {
    let team = teams::find(db, user, name, Action::View).await?;
    let Visibility { limited_teams, only_key, .. } = Visibility::of(user);
    if limited_teams.contains(&team.0) || only_key.is_some() {
        let reason = "only a team's owners and auditors may export all its trails. Name a session";
        return Err(AccessError::Forbidden(reason.to_owned()).into());
    }
    Ok(team)
}
