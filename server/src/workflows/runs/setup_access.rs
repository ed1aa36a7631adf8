//! What a run may reach only while it installs and sets up. No agent's code has run by then, so a registry or a
//! key that the agent must not have can be used.

use paddock_protocol::{
    TeamId, UserId,
    api::{CreateSession, StartRun},
};
use sqlx::PgPool;

use crate::{catalog::secrets, error::Result, sessions::access::SetupAccess};

pub async fn of(
    db: &PgPool,
    team: TeamId,
    owner: UserId,
    request: &StartRun,
) -> Result<SetupAccess> {
    let secrets =
        secrets::ids(&mut *db.acquire().await?, team, owner, &request.setup_secrets).await?;
    Ok(SetupAccess { secrets: secrets.into_iter().collect(), ..without_secrets(request) })
}

/// For a set-up that runs again over the agent's changes, and so runs the agent's code.
pub fn without_secrets(request: &StartRun) -> SetupAccess {
    SetupAccess {
        allow: request.setup_allow.clone(),
        presets: request.setup_presets.clone(),
        ..SetupAccess::default()
    }
}

/// The run's session as it is during the set-up.
pub fn session_during(request: &StartRun) -> CreateSession {
    let mut session = request.session.clone();
    session.allow.extend(request.setup_allow.clone());
    session.presets.extend(request.setup_presets.clone());
    session.secrets.extend(request.setup_secrets.clone());
    session
}
