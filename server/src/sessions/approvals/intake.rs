//! Taking in what a host's report says of a session's questions.

use paddock_protocol::{
    SessionId,
    approval::{Logbook, MAX_WAITING},
};
use serde_json::json;
use sqlx::PgConnection;

use super::store::{self, StoredApproval};
use crate::{
    error::Result,
    platform::config::Config,
    sessions::{StoredSession, intent},
    trail::webhooks,
};

pub async fn save(
    tx: &mut PgConnection,
    config: &Config,
    session: SessionId,
    logbook: &Logbook,
) -> Result<()> {
    let stored = intent::lock(tx, session).await?;
    for question in logbook.waiting.iter().take(MAX_WAITING) {
        if let Some(approval) = store::insert(tx, session, question).await? {
            notify(tx, config, &stored, &approval).await?;
        }
    }
    store::note_deliveries(tx, session, &logbook.deliveries).await
}

/// A receiver may post any field to a chat. So the only text of the guest's is the destination, and not as an address.
async fn notify(
    tx: &mut PgConnection,
    config: &Config,
    stored: &StoredSession,
    approval: &StoredApproval,
) -> Result<()> {
    let session = &stored.session;
    let id = approval.record.id;
    let link = config.link_to(&format!("/approvals/{id}"));
    let what = paddock_text::approval::what_for_chat(&approval.subject);
    let text = format!(
        "{} of {} asks for approval of {what}. Look and answer at {link}",
        session.name, session.owner
    );
    let approval = json!({
        "id": id,
        "session": session.name,
        "team": session.team,
        "owner": session.owner,
        "what": what,
        "asked_at": approval.record.asked_at,
        "expires_at": approval.expires_at,
        "link": link,
    });
    let data = json!({"text": text, "approval": approval});
    webhooks::queue_data(tx, stored.team, webhooks::APPROVAL_REQUESTED, data).await
}
