//! The tree of which session came from which snapshot.

use chrono::{DateTime, Utc};
use paddock_protocol::{SessionId, api::User};
use sqlx::PgPool;
use uuid::Uuid;

use crate::{error::Result, identity::visibility::Visibility};

/// A session or a snapshot, in the tree of what came from what.
pub struct Relative {
    pub id: Uuid,
    pub name: String,
    /// For a snapshot, the name of its session.
    pub parent: String,
    pub is_session: bool,
    pub is_gone: bool,
    pub depth: i32,
    pub created_at: DateTime<Utc>,
}

/// A session's family tree, from its first ancestor down. A snapshot that has gone is left out, and its forks
/// move up.
pub async fn of(db: &PgPool, user: &User, session: SessionId) -> Result<Vec<Relative>> {
    let visibility = Visibility::of(user);
    let relatives = sqlx::query_as!(
        Relative,
        r#"with recursive visible as not materialized (
               select id, name, born_of, goal = 'deleted' as is_gone, created_at from sessions
               where not is_hidden(private, owner_id, team_id, $2, $3) and name not like 'check-%-%'
           ), up as (
               select $1::uuid as id, 0 as height
               union all
               select parent.id, height + 1 from up join sessions s using (id)
               join snapshots n on n.id = s.born_of join visible parent on parent.id = n.session_id where height < 8
           ), down as (
               select id, name, '' as parent, true as is_session, is_gone, 0 as depth, created_at, array[id] as path
               from sessions, lateral (select goal = 'deleted' as is_gone) gone
               where id = (select id from up order by height desc limit 1)
               union all
               select child.id, child.name, down.name, not down.is_session, child.is_gone,
                      depth + (down.is_session or not down.is_gone)::int, child.created_at, path || child.id
               from down, lateral (
                   select id, label as name, is_garbage as is_gone, created_at from snapshots
                   where down.is_session and session_id = down.id and state = 'done' and layer_key is null and not is_archive
                   union all
                   select id, name, is_gone, created_at from visible where not down.is_session and born_of = down.id
               ) child where cardinality(path) < 24
           )
           select id as "id!", name as "name!", parent as "parent!", is_session as "is_session!", is_gone as "is_gone!",
                  depth as "depth!", created_at as "created_at!"
           from (select * from down limit 2000) found where is_session or not is_gone order by path limit 200"#,
        session.0,
        visibility.viewer,
        &visibility.limited_teams,
    );
    Ok(relatives.fetch_all(db).await?)
}
