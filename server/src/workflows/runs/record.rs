//! What an exported trail needs to stand by itself: what the run was asked to do, and what its checks did.

use paddock_protocol::{SessionId, api::Contact, text::shell_word};
use paddock_text::event;

use super::{
    locked::{ACTOR, Locked},
    run::StoredRun,
};
use crate::{
    error::Result,
    platform::app::App,
    sessions::timeline::{self, EVENTS_PATIENCE},
    trail::contacts,
};

const MAX_CONTACTS: usize = 100;

/// Records the prompt or the command of an attempt that is leaving the queue.
pub async fn task(locked: &mut Locked) -> Result<()> {
    let owner = sqlx::query_scalar!("select name from users where id = $1", locked.run.owner.0);
    let owner = owner.fetch_one(&mut *locked.tx).await?;
    let run = &locked.run;
    let command = Vec::from_iter(run.plan.request.command.iter().map(|word| shell_word(word)));
    let command = Some(command.join(" ")).filter(|_| run.profile().is_none());
    for (action, text) in [("run.prompt", run.attempt.prompt.clone()), ("run.command", command)] {
        if let Some(text) = text {
            locked.record(&owner, action, text).await?;
        }
    }
    Ok(())
}

/// Records the traffic of this attempt's checks. Each check has a session and so a chain of its own, which
/// an export of the run's trail does not hold.
pub async fn checks(app: &App, run: &StoredRun) -> Result<()> {
    let session = run.session()?;
    let last = sqlx::query!(
        "select id, changed_at from sessions where check_of = $1 order by created_at desc limit 1",
        session.0
    );
    let Some(last) = last.fetch_optional(&app.db).await?.filter(|_| run.attempt.check.is_some())
    else {
        return Ok(());
    };
    let is_complete =
        timeline::await_events(app, SessionId(last.id), last.changed_at, EVENTS_PATIENCE).await?;
    let mut contacts = contacts::list(&app.db, session, run.attempt.started_at).await?;
    contacts.retain(|contact| contact.is_check);
    let mut traffic = Vec::from_iter(contacts.iter().take(MAX_CONTACTS).map(describe));
    traffic.extend((contacts.len() > MAX_CONTACTS).then(|| "and more".to_owned()));
    traffic.extend((!is_complete).then(|| "events are still arriving".to_owned()));
    if traffic.is_empty() {
        traffic.push("no connections".to_owned());
    }
    let command = run.plan.request.check.as_deref().unwrap_or_default();
    let detail = format!("{}: {}", shell_word(command), traffic.join(", "));
    let mut locked = run.lock(&app.db).await?;
    locked.record(ACTOR, "run.check", detail).await?;
    locked.commit().await
}

fn describe(contact: &Contact) -> String {
    let Contact { destination, what, count, .. } = contact;
    let port = contact.port.map_or(String::new(), |port| format!(":{port}"));
    format!("{} {destination}{port} {what} ({count}×)", event::verdict(contact.verdict).trim_end())
}
