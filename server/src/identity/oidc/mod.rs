//! Signing in through OpenID Connect, with PKCE.
//!
//! What must be remembered between [`begin`] and [`finish`] is in a signed cookie, so any server can finish
//! what another began. An email address identifies a user only at the first sign-in. From then on the
//! provider's subject identifies the user.

mod provider;

use chrono::{TimeDelta, Utc};
use paddock_protocol::{Name, UserId, api::wire_name, event::Action, text::printable};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use self::provider::{Attempt, Provider};
use super::{
    api_keys::NewKey,
    members, sign_in, teams,
    tokens::{self, JWT_ISSUER},
    users,
};
use crate::{
    error::{AccessError, Error, Result},
    platform::{app::App, config::Oidc},
    trail,
};

pub const CALLBACK: &str = "/sign-in/callback";
pub const LIFETIME: TimeDelta = TimeDelta::minutes(10);
const AUDIENCE: &str = "paddock-oidc";

#[derive(Serialize, Deserialize)]
pub struct Pending {
    iss: String,
    aud: String,
    exp: i64,
    #[serde(flatten)]
    attempt: Attempt,
    next: String,
}

fn failed(error: anyhow::Error) -> Error {
    AccessError::SignInFailed { cause: printable(&format!("{error:#}")) }.into()
}

/// The provider is asked afresh each time, so the server follows the provider's keys as they rotate.
async fn discover(app: &App) -> Result<(Provider, &Oidc)> {
    let (oidc, url) = app
        .config
        .oidc
        .as_ref()
        .zip(app.config.public_url.as_ref())
        .ok_or(AccessError::NoProvider)?;
    let callback = url.join(CALLBACK).map_err(Error::internal)?;
    Ok((Provider::discover(oidc, callback).await.map_err(failed)?, oidc))
}

/// Returns where to send the browser, and the cookie that the browser must bring back.
pub async fn begin(app: &App, next: String) -> Result<(String, String)> {
    let (provider, _) = discover(app).await?;
    let pending = Pending {
        iss: JWT_ISSUER.to_owned(),
        aud: AUDIENCE.to_owned(),
        exp: (Utc::now() + LIFETIME).timestamp(),
        attempt: Attempt::generate(),
        next,
    };
    let url = provider.authorization_url(&pending.attempt);
    Ok((url.into(), tokens::sign(&app.keys.signing.jwt()?, &pending)?))
}

/// Signs the browser in, and returns the page that the browser had asked for.
pub async fn finish(
    app: &App,
    cookie: Option<&str>,
    state: &str,
    code: String,
    browser: &sign_in::SignIn,
) -> Result<String> {
    let key = app.keys.signing.jwt()?;
    let pending = cookie
        .and_then(|cookie| tokens::verify::<Pending>(&key, cookie, AUDIENCE))
        .filter(|it| it.attempt.state == state);
    let pending = pending.ok_or_else(|| Error::from(AccessError::SignInExpired))?;
    let (provider, oidc) = discover(app).await?;
    let account = provider.redeem(&code, &pending.attempt).await.map_err(failed)?;
    let email = account
        .email
        .filter(|_| account.email_verified == Some(true) || oidc.trust_email)
        .map(|email| printable(&email.to_lowercase()));
    let identity = printable(&format!("{} {}", provider.issuer(), account.sub));

    let mut tx = app.db.begin().await?;
    let user = find_or_admit(&mut tx, oidc, &identity, email.as_deref()).await?;
    sign_in::open(&mut tx, user, browser, NewKey::default(), "OIDC").await?;
    tx.commit().await?;
    Ok(pending.next)
}

async fn find_or_admit(
    tx: &mut PgConnection,
    oidc: &Oidc,
    identity: &str,
    email: Option<&str>,
) -> Result<UserId> {
    // A user who has been removed stays out, until an admin adds their address again.
    let known = sqlx::query!(
        r#"select id, is_restored, is_suspended, removed_at is null and coalesce(identity = $1, true) as "may_enter!" from users
           where identity = $1 or email = $2 order by 3 desc, identity nulls last limit 1"#,
        identity,
        email,
    )
    .fetch_optional(&mut *tx)
    .await?;
    let email = match (known, email) {
        (Some(user), _) if user.may_enter && user.is_restored => {
            return Err(AccessError::AwaitsAdoption.into());
        }
        (Some(user), _) if user.may_enter && user.is_suspended => {
            return Err(AccessError::UserSuspended.into());
        }
        (Some(user), _) if user.may_enter => {
            users::save_identity(tx, user.id.into(), identity).await?;
            return Ok(user.id.into());
        }
        (Some(_), _) => {
            return Err(AccessError::AccountMismatch.into());
        }
        (None, None) => {
            return Err(AccessError::EmailUnverified.into());
        }
        (None, Some(email)) => email,
    };
    let (local, domain) = email.rsplit_once('@').unwrap_or_default();
    let unknown = || Error::from(AccessError::EmailUnknown { email: email.to_string() });
    let join = oidc
        .join
        .iter()
        .find(|join| join.domain.trim().eq_ignore_ascii_case(domain))
        .ok_or_else(unknown)?;
    let plain: String =
        local.chars().take(40).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    let name = plain.trim_matches('-').parse::<Name>().map_err(|_| unknown())?;
    let team = teams::id_of(&mut *tx, join.team.as_str()).await?.ok_or_else(unknown)?;
    let id = users::insert_from_provider(tx, &name, email, identity).await?;
    members::save_role(tx, team, id, join.role).await?;
    trail::administration(
        tx,
        Some(team),
        Action::new("oidc", "user.create", Some(format!("{email} as {}", wire_name(&join.role)))),
    )
    .await?;
    Ok(id)
}
