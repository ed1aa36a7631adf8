//! Keeps a session from answering its own questions with an API key that it has been given.

use paddock_protocol::api::User;

use crate::{
    catalog::secrets::{self, env},
    error::{ApprovalError, Result},
    identity::caller::Lookup,
    platform::app::App,
    sessions::StoredSession,
};

/// Fails if the user acts by a key that is among the session's secrets or variables, or by a token of such a key.
pub async fn require_not_held(app: &App, user: &User, stored: &StoredSession) -> Result<()> {
    let Some(key) = user.key else { return Ok(()) };
    let own_hash = sqlx::query_scalar!("select secret_hash from api_keys where id = $1", key.0);
    let own_hash = own_hash.fetch_optional(&app.db).await?;
    let granted = secrets::values(app, &stored.bindings).await?;
    let variables = env::open(&app.vault, stored.team, &stored.session.env)?;
    let texts =
        granted.values().map(|value| value.expose()).chain(variables.values().map(String::as_str));
    let mut is_held = false;
    for word in texts
        .flat_map(|text| text.split(|it: char| !it.is_ascii_alphanumeric() && !"_-.".contains(it)))
    {
        is_held |= match Lookup::of_bearer(app, word)? {
            Lookup::Id(id) => id == key,
            Lookup::Bearer(hash) | Lookup::Browser(hash) => Some(hash) == own_hash,
        };
    }
    match is_held {
        true => Err(ApprovalError::SessionsToken { session: stored.session.name.clone() }.into()),
        false => Ok(()),
    }
}
