//! Refused requests and logins, as events. Refusals past the limit are only counted, so that nobody fills the trail
//! from outside.

use paddock_protocol::{
    SessionId,
    event::{Action, Detail},
    policy::Verdict,
    text::printable,
};

use crate::{
    error::Result,
    platform::{app::App, requester::Requester},
};

/// The actor of a refusal whose key is unknown. No user can have this name.
const STRANGER: &str = "(unknown)";
const MAX_CHARACTERS: usize = 600;

pub struct Refusal {
    /// [`Detail::Api`] or [`Detail::Ssh`].
    pub kind: fn(Action) -> Detail,
    pub action: &'static str,
    /// What was asked, and why it was refused.
    pub text: String,
    /// The session whose trail is to show the refusal. Without one, only admins see the event.
    pub session: Option<SessionId>,
    pub fingerprint: Option<String>,
}

/// The refusal stands even if it cannot be recorded.
pub async fn record(app: &App, requester: &Requester, refusal: Refusal) {
    let Refusal { kind, action, text, session, fingerprint } = refusal;
    let user = requester.identity.get().map(|identity| identity.user.as_str());
    app.metrics.refusals.add(1, &[]);
    if !app.refusals.admit(user, requester.client_address()) {
        return;
    }
    let text = printable(&text).chars().take(MAX_CHARACTERS).collect();
    let action = Action {
        verdict: Some(Verdict::Denied),
        key: fingerprint,
        ..Action::new(user.unwrap_or(STRANGER), action, Some(text))
    };
    if let Err(error) = super::record_now(&app.db, session, kind(action)).await {
        tracing::warn!("cannot record a refusal: {error}");
    }
}

/// Says how many refusals were past the limit.
pub async fn record_skipped(app: &App) -> Result<()> {
    let skipped = app.refusals.take_skipped();
    if skipped == 0 {
        return Ok(());
    }
    let text = format!("{skipped} more refusals came too fast to be recorded one by one");
    let action = Action {
        verdict: Some(Verdict::Denied),
        ..Action::new(super::TIMER, "refusals.skipped", Some(text))
    };
    super::record_now(&app.db, None, Detail::Api(action)).await
}
