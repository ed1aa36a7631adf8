//! What to do about the denials of a build that failed. The proxy's remedies are commands for the build's
//! session, which is deleted by then, so each becomes a flag.

use std::{collections::BTreeSet, time::Duration};

use paddock_protocol::SessionId;

use crate::{
    error::Result,
    platform::{app::App, clock},
    sessions::{self, timeline},
    trail::contacts,
};

const EVENTS_PATIENCE: Duration = Duration::from_secs(10);
const MAX_FLAGS: usize = 10;

pub async fn explain(app: &App, session: SessionId) -> Result<String> {
    timeline::await_events(app, session, clock::now(), EVENTS_PATIENCE).await?;
    let name = sessions::load(&app.db, session).await?.session.name;
    let mut contacts = contacts::list(&app.db, session, None).await?;
    contacts.retain(|contact| !contact.verdict.went_through());
    if contacts.is_empty() {
        return Ok(format!("`paddock audit {name}` shows all that it did"));
    }
    let remedies = contacts.iter().filter_map(|contact| contact.remedy.as_deref());
    let flags: BTreeSet<String> = remedies.filter_map(flag_for).collect();
    let flags = Vec::from_iter(flags.into_iter().take(MAX_FLAGS)).join(" ");
    let advice = match flags.is_empty() {
        true => "To allow it, add to `requests` in the template".to_owned(),
        false => format!("To allow it, add `{flags}`, or the same keys in the template"),
    };
    Ok(format!("`paddock denials {name}` shows what was denied. {advice}"))
}

/// Takes `paddock allow NAME …`, whose words are quoted for a shell already.
fn flag_for(remedy: &str) -> Option<String> {
    match Vec::from_iter(remedy.strip_prefix("paddock allow ")?.split(' ').skip(1))[..] {
        [rule] => Some(format!("--allow {rule}")),
        [rule, "--passthrough"] => Some(format!("--passthrough {rule}")),
        _ => None,
    }
}
