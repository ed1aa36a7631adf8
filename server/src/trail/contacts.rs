//! Where a session has been, from its host's events.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use paddock_protocol::{
    SessionId,
    api::{Contact, from_wire_name},
    policy::Verdict,
};
use sqlx::PgPool;

use crate::error::Result;

/// A guest can make up any number of names.
const MAX_GROUPS: i64 = 2000;

/// The most frequent first. Requests are listed only where rules on requests decided them.
pub async fn list(
    db: &PgPool,
    session: SessionId,
    since: Option<DateTime<Utc>>,
) -> Result<Vec<Contact>> {
    list_with_requests_to(db, session, since, &[]).await
}

/// The same, with every request to these destinations.
pub async fn list_with_requests_to(
    db: &PgPool,
    session: SessionId,
    since: Option<DateTime<Utc>>,
    destinations: &[String],
) -> Result<Vec<Contact>> {
    let rows = sqlx::query!(
        r#"with seen as not materialized (
               select kind, time, detail,
                      kind <> 'http' or detail ->> 'verdict' <> 'allowed' or detail ->> 'rule' like '% %'
                          or detail ->> 'destination' = any($4) as is_listed
               from events
               where session_id = $1 and time >= $2 and source = 'host' and kind in ('connect', 'disconnect', 'git', 'http')
           ), entries as (
               select kind, time, detail from seen where is_listed
               union all
               select 'tool', time, jsonb_build_object(
                   'destination', detail -> 'destination', 'port', detail -> 'port', 'protocol', tool, 'verdict', 'denied',
                   'reason', 'the tool was removed from requests to a model',
                   'remedy', case when detail ->> 'verdict' = 'allowed' then detail -> 'remedy' end)
               from seen, jsonb_array_elements_text(detail -> 'removed_tools') as tool
           )
           select replace(kind, 'dis', '') as "kind!", coalesce(detail ->> 'destination', detail ->> 'repo') as "destination!",
                  (detail ->> 'port')::int as port,
                  coalesce(detail ->> 'protocol', detail ->> 'ref',
                           (detail ->> 'method') || ' ' || split_part(detail ->> 'path', '?', 1)) as "what!",
                  detail ->> 'verdict' as "verdict!", detail ->> 'remedy' as remedy,
                  max(detail ->> 'rule') as rule, max(detail ->> 'reason') as reason,
                  count(*) filter (where kind <> 'disconnect') as "count!", max(time) as "last_at!",
                  coalesce(sum((detail ->> 'bytes_sent')::bigint) filter (where not detail ? 'open'), 0)::bigint as "sent!",
                  coalesce(sum((detail ->> 'bytes_received')::bigint) filter (where not detail ? 'open'), 0)::bigint as "received!"
           from entries group by 1, 2, 3, 4, 5, 6 order by 9 desc, 2, 3, 4 limit $3"#,
        session.0,
        since.unwrap_or_default(),
        MAX_GROUPS,
        destinations,
    );
    let contacts = rows.fetch_all(db).await?.into_iter().map(|row| {
        Ok(Contact {
            kind: row.kind,
            destination: row.destination,
            port: row.port.map(|port| port as u16),
            what: row.what,
            verdict: from_wire_name(&row.verdict)?,
            rule: row.rule,
            reason: row.reason,
            remedy: row.remedy,
            count: row.count,
            bytes_sent: row.sent,
            bytes_received: row.received,
            last_at: row.last_at,
        })
    });
    let mut contacts = contacts.collect::<Result<Vec<_>>>()?;
    // A request on a connection that was itself denied, or only observed, adds nothing to that.
    let key = |it: &Contact| (it.destination.clone(), it.port, it.verdict as u8, it.reason.clone());
    let connections: BTreeSet<_> = contacts
        .iter()
        .filter(|it| it.kind == "connect" && it.verdict != Verdict::Allowed)
        .map(key)
        .collect();
    contacts.retain(|it| it.kind != "http" || !connections.contains(&key(it)));
    Ok(contacts)
}
