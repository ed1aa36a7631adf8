//! Where a session has been, from its host's events, and the smallest policy that allows that again.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use paddock_protocol::{
    SessionId,
    api::{Contact, from_wire_name},
    policy::{GitRule, HttpRule, Policy, Rule, Verdict},
};
use sqlx::PgPool;

use crate::{error::Result, sessions::Stored};

/// A guest can make up any number of names.
const MAX_GROUPS: i64 = 2000;
/// With more paths than this for one method, they are joined at their first segment.
const MAX_PATHS: usize = 20;

/// The most frequent first. Requests are listed only where rules on requests decided them.
pub async fn list(
    db: &PgPool,
    session: SessionId,
    since: Option<DateTime<Utc>>,
) -> Result<Vec<Contact>> {
    let rows = sqlx::query!(
        r#"select replace(kind, 'dis', '') as "kind!", coalesce(detail ->> 'destination', detail ->> 'repo') as "destination!",
                  (detail ->> 'port')::int as port,
                  coalesce(detail ->> 'protocol', detail ->> 'ref',
                           (detail ->> 'method') || ' ' || split_part(detail ->> 'path', '?', 1)) as "what!",
                  detail ->> 'verdict' as "verdict!", max(detail ->> 'rule') as rule, max(detail ->> 'reason') as reason,
                  count(*) filter (where kind <> 'disconnect') as "count!", max(time) as "last_at!",
                  coalesce(sum((detail ->> 'bytes_sent')::bigint) filter (where not detail ? 'open'), 0)::bigint as "sent!",
                  coalesce(sum((detail ->> 'bytes_received')::bigint) filter (where not detail ? 'open'), 0)::bigint as "received!"
           from events
           where session_id = $1 and time >= $2 and source = 'host'
             and (kind in ('connect', 'disconnect', 'git')
                  or (kind = 'http' and (detail ->> 'verdict' <> 'allowed' or detail ->> 'rule' like '% %')))
           group by 1, 2, 3, 4, 5 order by 8 desc, 2, 3, 4 limit $3"#,
        session.0,
        since.unwrap_or_default(),
        MAX_GROUPS,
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
            count: row.count,
            bytes_sent: row.sent,
            bytes_received: row.received,
            last_at: row.last_at,
        })
    });
    let mut contacts = contacts.collect::<Result<Vec<_>>>()?;
    // A request on a connection that was itself denied, or only observed, adds nothing to that.
    let key = |it: &Contact| (it.destination.clone(), it.port, it.verdict as u8);
    let connections: BTreeSet<_> = contacts
        .iter()
        .filter(|it| it.kind == "connect" && it.verdict != Verdict::Allowed)
        .map(key)
        .collect();
    contacts.retain(|it| it.kind != "http" || !connections.contains(&key(it)));
    Ok(contacts)
}

/// Allows what went through. What was denied stays out.
pub async fn suggest(db: &PgPool, stored: &Stored) -> Result<Policy> {
    let mut allow = BTreeSet::new();
    let mut requests: BTreeMap<(String, String), BTreeSet<String>> = BTreeMap::new();
    let mut repos: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    let passed = list(db, stored.session.id, None)
        .await?
        .into_iter()
        .filter(|it| it.verdict != Verdict::Denied);
    // A guest must not be able to write wildcards into a policy by asking for them.
    let passed = passed.filter(|it| {
        !it.what.contains('*')
            && !it.what.to_ascii_lowercase().contains("%2a")
            && !it.destination.contains('*')
    });
    for Contact { kind, destination, port, what, .. } in passed {
        let rule = Rule::for_connection(&destination, port.unwrap_or(443))
            .map(|rule| rule.to_string())
            .unwrap_or_default();
        let is_restricted =
            destination.parse().is_ok_and(|destination| stored.policy.restricts(&destination));
        match (kind.as_str(), what.split_once(' ')) {
            ("git", _) => {
                _ = repos
                    .entry(destination)
                    .or_default()
                    .insert(what.trim_start_matches("refs/heads/").to_owned())
            }
            ("http", Some((method, path))) if is_restricted => {
                match ["/info/refs", "/git-upload-pack", "/git-receive-pack"]
                    .iter()
                    .find_map(|suffix| path.strip_suffix(suffix))
                {
                    Some(repo) => {
                        _ = repos
                            .entry(format!(
                                "{rule}{}",
                                repo.to_ascii_lowercase().trim_end_matches(".git")
                            ))
                            .or_default()
                    }
                    None => {
                        _ = requests
                            .entry((rule, method.to_owned()))
                            .or_default()
                            .insert(path.to_owned())
                    }
                }
            }
            _ if !is_restricted => _ = allow.insert(rule),
            _ => {}
        }
    }
    let http = requests.into_iter().filter_map(|((destination, method), mut paths)| {
        if paths.len() > MAX_PATHS {
            paths = paths
                .iter()
                .map(|path| format!("/{}/**", path.split('/').nth(1).unwrap_or_default()))
                .collect();
        }
        // An empty list would mean any path.
        let paths: Vec<_> = paths.iter().filter_map(|path| path.parse().ok()).collect();
        let rule = HttpRule {
            destination: destination.parse().ok()?,
            methods: vec![method.parse().ok()?],
            paths,
        };
        Some(rule).filter(|rule| !rule.paths.is_empty())
    });
    let git = repos.into_iter().filter_map(|(repo, push)| {
        Some(GitRule { repo: repo.parse().ok()?, push: push.into_iter().collect() })
    });
    let allow = allow.iter().filter_map(|rule| rule.parse().ok()).collect();
    Ok(Policy { allow, http: http.collect(), git: git.collect(), ..Policy::default() })
}
