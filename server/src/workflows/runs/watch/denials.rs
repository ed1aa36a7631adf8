//! What a run was denied, apart from its agent's usual calls home.

use paddock_protocol::{SessionId, api::Contact, policy::Verdict};
use sqlx::PgPool;

use crate::{error::Result, trail::contacts, workflows::runs::run::StoredRun};

pub const MAX_NAMED: usize = 5;
/// A guest can make up any number of paths.
const MAX_PATHS: usize = 200;

/// The session's contacts, with the calls home that the run's profile lists marked as such.
pub async fn contacts(db: &PgPool, run: &StoredRun, session: SessionId) -> Result<Vec<Contact>> {
    let mut contacts = contacts::list(db, session, None).await?;
    let Some(profile) = run.profile() else { return Ok(contacts) };
    let is_listed = |destination: &str, path: Option<&str>| {
        profile.calls_home.iter().any(|call| call.matches(destination, path))
    };
    let requests = sqlx::query!(
        r#"select distinct detail ->> 'destination' as "destination!", split_part(detail ->> 'path', '?', 1) as "path!"
           from events where session_id = $1 and source = 'host' and kind = 'http' and detail ->> 'verdict' = 'denied'
           limit $2"#,
        session.0,
        MAX_PATHS as i64,
    );
    let requests = requests.fetch_all(db).await?;
    // A denied connection stands for all the requests that came over such connections.
    let has_only_listed_requests = |destination: &str| {
        let mut made = requests.iter().filter(|it| it.destination == destination).peekable();
        requests.len() < MAX_PATHS
            && made.peek().is_some()
            && made.all(|request| is_listed(destination, Some(&request.path)))
    };
    for contact in contacts.iter_mut().filter(|it| it.verdict == Verdict::Denied && !it.is_check) {
        let destination = contact.destination.as_str();
        contact.is_call_home = matches!(contact.port, Some(80 | 443))
            && match contact.kind.as_str() {
                "connect" => is_listed(destination, None) || has_only_listed_requests(destination),
                "http" => is_listed(destination, contact.what.split_once(' ').map(|(_, it)| it)),
                _ => false,
            };
    }
    Ok(contacts)
}

/// The first few destinations whose denial, in this attempt, a person should hear of.
pub async fn notable(db: &PgPool, run: &StoredRun, session: SessionId) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let since = run.attempt.started_at.filter(|_| run.attempt.number > 1);
    let mut contacts = contacts(db, run, session).await?;
    contacts.retain(|contact| Some(contact.last_at) >= since);
    for contact in contacts {
        // A request from which a tool was removed went through.
        if !contact.verdict.went_through()
            && contact.kind != "tool"
            && !contact.is_call_home
            && names.len() < MAX_NAMED
            && !names.contains(&contact.destination)
        {
            names.push(contact.destination);
        }
    }
    Ok(names)
}
