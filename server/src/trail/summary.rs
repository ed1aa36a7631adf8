//! Summaries of events: the lists of sessions, files, destinations, pushes, secrets and gaps, and activity over time.

use chrono::{DateTime, Utc};
use paddock_protocol::api::Summary;
use serde::{Deserialize, de::DeserializeOwned};
use sqlx::{PgPool, QueryBuilder};

use super::search::{OWNER, RUNS_LATER, Search};
use crate::error::Result;

pub const SLICES: u32 = 80;

/// How many events each source has in one of [`SLICES`] equal spans of time.
#[derive(Deserialize)]
pub struct Slice {
    pub index: u32,
    pub first_at: DateTime<Utc>,
    pub last_at: DateTime<Utc>,
    pub evidence: u32,
    pub claims: u32,
    pub denied: u32,
}

#[derive(Deserialize)]
struct Sent {
    bytes_sent: i64,
    open_connections: i64,
}

struct Lists<'a> {
    db: &'a PgPool,
    search: &'a Search,
    limit: i64,
    truncated: bool,
}

impl Lists<'_> {
    /// `select` reads the table `e`, which has the matching events of these kinds.
    async fn fetch<T: DeserializeOwned>(&mut self, kinds: &str, select: &str) -> Result<Vec<T>> {
        let mut query = QueryBuilder::new("with e as (select * from ");
        self.search
            .push_matches(&mut query, |query| _ = query.push(format!(" and e.kind in ({kinds})")));
        query
            .push(format!(") select to_jsonb(entry) from ({select} limit "))
            .push_bind(self.limit + 1)
            .push(") entry");
        let rows: Vec<serde_json::Value> = query.build_query_scalar().fetch_all(self.db).await?;
        self.truncated |= rows.len() as i64 > self.limit;
        Ok(rows
            .into_iter()
            .take(self.limit as usize)
            .map(serde_json::from_value)
            .collect::<Result<_, _>>()?)
    }
}

/// Sums up the events that `search` finds. Each list has at most `limit` entries.
pub async fn of(db: &PgPool, search: &Search, limit: i64) -> Result<Summary> {
    let mut lists = Lists { db, search, limit, truncated: false };
    let files = format!(
        "select *, {RUNS_LATER} as runs_later from (
             select path, array_agg(distinct detail ->> 'op') as ops, count(*)
             from e, unnest(array[detail ->> 'path', detail ->> 'to']) as path
             where path is not null and detail ->> 'op' <> 'read' group by path
         ) files order by runs_later nulls last, path"
    );
    let destinations = "
        select detail ->> 'destination' as destination, detail -> 'port' as port, detail ->> 'verdict' as verdict,
               is_check, count(*) filter (where kind = 'connect') as connections,
               coalesce(sum((detail ->> 'bytes_sent')::bigint) filter (where not detail ? 'open'), 0) as bytes_sent,
               coalesce(sum((detail ->> 'bytes_received')::bigint) filter (where not detail ? 'open'), 0) as bytes_received
        from e group by 1, 2, 3, 4 order by 5 desc, 1, 2, 3, 4";
    let secrets = "
        select name, coalesce(detail ->> 'destination', 'the forge, by the server') as destination, is_check, count(*) as requests
        from e, jsonb_array_elements_text(detail -> 'secrets') as name group by 1, 2, 3 order by 1, 2, 3";
    let gaps = "
        select detail ->> 'reason' as reason, count(*), sum((detail ->> 'lost')::bigint) as lost
        from e group by 1 order by min(time)";
    let pushes = "
        select detail ->> 'repo' as repo, detail ->> 'ref' as ref, detail ->> 'verdict' as verdict, count(*),
               (array_agg(detail ->> 'new' order by time desc))[1] as last_commit
        from e group by 1, 2, 3 order by 1, 2, 3";
    let reads = "
        select detail ->> 'path' as path, count(*) from e where detail ->> 'op' = 'read' group by 1 order by 1";
    let sent = "
        select least(coalesce(sum((detail ->> 'bytes_sent')::numeric) filter (where not detail ? 'open'), 0), 1e18) as bytes_sent,
               greatest(count(*) filter (where detail ? 'open') - count(*) filter (where kind = 'disconnect'), 0) as open_connections
        from e";
    let sent: Vec<Sent> = lists.fetch("'connect', 'disconnect'", sent).await?;
    let sessions = format!(
        "select s.id as session, s.name, t.name as team, counts.* from (
             select e.session_id, {OWNER} as owner, count(*) as events,
                    count(*) filter (where kind in ('connect', 'http', 'git') and detail ->> 'verdict' not in ('denied', 'asked')) as passed,
                    count(*) filter (where detail ->> 'verdict' = 'denied') as denied,
                    min(time) as first_at, max(time) as last_at
             from e group by 1, 2
         ) counts join sessions s on s.id = session_id join teams t on t.id = s.team_id order by last_at desc"
);
    Ok(Summary {
        sessions: match search.is_of_one_session() {
            true => Vec::new(),
            false => lists.fetch("kind", &sessions).await?,
        },
        bytes_sent: sent.first().map_or(0, |sent| sent.bytes_sent),
        open_connections: sent.first().map_or(0, |sent| sent.open_connections),
        reads: lists.fetch("'file'", reads).await?,
        pushes: lists.fetch("'git'", pushes).await?,
        files: lists.fetch("'file'", &files).await?,
        destinations: lists.fetch("'connect', 'disconnect'", destinations).await?,
        secrets: lists.fetch("'http', 'api'", secrets).await?,
        gaps: lists.fetch("'gap'", gaps).await?,
        truncated: lists.truncated,
    })
}

pub async fn activity(db: &PgPool, search: &Search) -> Result<Vec<Slice>> {
    let select = format!(
        "select width_bucket(extract(epoch from time), first, last + 0.001, {SLICES}) - 1 as index,
                min(time) as first_at, max(time) as last_at,
                count(*) filter (where source <> 'guest' and verdict <> 'denied') as evidence,
                count(*) filter (where source = 'guest') as claims, count(*) filter (where verdict = 'denied') as denied
         from (select time, source, coalesce(detail ->> 'verdict', '') as verdict,
                      extract(epoch from min(time) over ()) as first, extract(epoch from max(time) over ()) as last from e) e
         group by 1 order by 1"
);
    Lists { db, search, limit: SLICES.into(), truncated: false }.fetch("kind", &select).await
}
