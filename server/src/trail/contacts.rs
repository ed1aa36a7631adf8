//! Where sessions have been and what they were denied, summed up from their hosts' events. The API, the
//! dashboard, reports and webhooks all read these sums.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use paddock_protocol::{SessionId, api::Contact, policy::Verdict};
use serde::Deserialize;
use sqlx::{PgPool, QueryBuilder};

use super::search::Search;
use crate::error::Result;

/// A guest can make up any number of names.
const MAX_GROUPS: i64 = 2000;

/// SQL that groups the table `seen`. Each tool that was removed from a request to a model counts as a
/// denial.
const GROUPS: &str = "
    entries as (
        select session_id, is_check, kind, time, detail from seen where is_listed
        union all
        select session_id, is_check, 'tool', time, jsonb_build_object(
            'destination', detail -> 'destination', 'port', detail -> 'port', 'protocol', tool,
            'verdict', 'denied', 'reason', 'the tool was removed from requests to a model',
            'remedy', case when detail ->> 'verdict' = 'allowed' then detail -> 'remedy' end)
        from seen, jsonb_array_elements_text(detail -> 'removed_tools') as tool
    )
    select to_jsonb(contact) from (
        select session_id as session, replace(kind, 'dis', '') as kind,
            coalesce(detail ->> 'destination', detail ->> 'repo') as destination,
            (detail ->> 'port')::int as port,
            coalesce(detail ->> 'protocol', detail ->> 'ref', detail ->> 'tool',
                (detail ->> 'method') || ' ' || split_part(detail ->> 'path', '?', 1)) as what,
            detail ->> 'verdict' as verdict,
            -- A run's helpers are gone by now, and the next ones get the rules of the run's own session.
            case when detail ->> 'remedy' ~ '^paddock allow (check|install)-'
                then regexp_replace(detail ->> 'remedy', '^(paddock allow) [^ ]+',
                    'paddock allow ' || (select name from sessions where id = entries.session_id))
                else detail ->> 'remedy' end as remedy, is_check,
            max(detail ->> 'rule') as rule, max(detail ->> 'reason') as reason,
            count(*) filter (where kind <> 'disconnect') as count, max(time) as last_at,
            coalesce(sum((detail ->> 'bytes_sent')::bigint) filter (where not detail ? 'open'), 0) as bytes_sent,
            coalesce(sum((detail ->> 'bytes_received')::bigint) filter (where not detail ? 'open'), 0) as bytes_received
        from entries group by 1, 2, 3, 4, 5, 6, 7, 8
    ) contact";

#[derive(Deserialize)]
pub struct SessionContact {
    pub session: SessionId,
    #[serde(flatten)]
    pub contact: Contact,
}

/// A session's contacts, the most frequent first. Requests are listed only where rules on requests decided
/// them.
pub async fn list(
    db: &PgPool,
    session: SessionId,
    since: Option<DateTime<Utc>>,
) -> Result<Vec<Contact>> {
    list_with_requests_to(db, session, since, &[]).await
}

/// The contacts of a session that did not go through.
pub async fn denied(db: &PgPool, session: SessionId) -> Result<Vec<Contact>> {
    let mut contacts = list(db, session, None).await?;
    contacts.retain(|contact| !contact.verdict.went_through());
    Ok(contacts)
}

/// Like [`list`], with every request to these destinations.
pub async fn list_with_requests_to(
    db: &PgPool,
    session: SessionId,
    since: Option<DateTime<Utc>>,
    destinations: &[String],
) -> Result<Vec<Contact>> {
    let search = Search::of_session(session, since);
    let found = sum_up(db, &search, destinations, "count desc, destination, port, what").await?;
    Ok(found.into_iter().map(|found| found.contact).collect())
}

/// One entry for each session and place, the latest first. An entry tells of the lowest level at which
/// the place was contacted, and of the latest contact at that level.
pub async fn latest_by_place(
    db: &PgPool,
    search: &Search,
    limit: usize,
) -> Result<Vec<SessionContact>> {
    let mut places: Vec<SessionContact> = Vec::new();
    for next in sum_up(db, search, &[], "last_at desc").await? {
        match places.iter_mut().find(|listed| listed.place() == next.place()) {
            None => places.push(next),
            Some(listed) if listed.contact.kind == next.contact.kind => {
                listed.contact.count += next.contact.count
            }
            Some(listed) if next.contact.kind < listed.contact.kind => *listed = next,
            Some(_) => {}
        }
    }
    places.sort_by_key(|listed| std::cmp::Reverse(listed.contact.last_at));
    places.truncate(limit);
    Ok(places)
}

impl SessionContact {
    fn place(&self) -> (SessionId, &str, Option<u16>) {
        (self.session, &self.contact.destination, self.contact.port)
    }
}

async fn sum_up(
    db: &PgPool,
    search: &Search,
    with_requests_to: &[String],
    order: &str,
) -> Result<Vec<SessionContact>> {
    let mut query = QueryBuilder::new(
        "with seen as not materialized (
             select coalesce(check_of, session_id) as session_id, is_check, kind, time, detail,
                 kind <> 'http' or detail ->> 'verdict' <> 'allowed' or detail ->> 'rule' like '% %'
                     or detail ->> 'destination' = any(",
    );
    query.push_bind(with_requests_to).push(") as is_listed from ");
    search.push_matches(&mut query, |query| {
        query.push(
            " and e.source = 'host' and e.kind in ('connect', 'disconnect', 'git', 'http', 'mcp')",
        );
        // What waits for a person has neither gone through nor been denied.
        query.push(" and e.detail ->> 'verdict' <> 'asked'");
    });
    query.push(format!("), {GROUPS} order by {order} limit {MAX_GROUPS}"));
    let rows = query.build_query_scalar().fetch_all(db).await?;
    let mut contacts: Vec<SessionContact> =
        rows.into_iter().map(serde_json::from_value).collect::<Result<_, _>>()?;

    // A request on a connection that was itself denied, or only observed, adds nothing to the connection.
    let key = |SessionContact { session, contact }: &SessionContact| {
        (
            *session,
            contact.destination.clone(),
            contact.port,
            contact.verdict as u8,
            contact.reason.clone(),
            contact.is_check,
        )
    };
    let is_refused_connection = |it: &&SessionContact| {
        it.contact.kind == "connect" && it.contact.verdict != Verdict::Allowed
    };
    let connections: BTreeSet<_> = contacts.iter().filter(is_refused_connection).map(key).collect();
    // Nor does the request that carried a refused call add anything to the call.
    let is_refused_call =
        |it: &&SessionContact| it.contact.kind == "mcp" && it.contact.reason.is_some();
    let calls: BTreeSet<_> = contacts.iter().filter(is_refused_call).map(key).collect();
    contacts.retain(|it| {
        it.contact.kind != "http" || !(connections.contains(&key(it)) || calls.contains(&key(it)))
    });
    Ok(contacts)
}
