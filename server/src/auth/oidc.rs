//! Signing in through OpenID Connect, with PKCE.
//!
//! What must be remembered between the two halves is in a signed cookie, so any server can finish what
//! another began. An address counts only the first time. From then on the provider's subject does.

use std::time::Duration;

use chrono::{TimeDelta, Utc};
use openidconnect::{
    AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet, EndpointNotSet,
    EndpointSet, HttpRequest, HttpResponse, IssuerUrl, Nonce, OAuth2TokenResponse,
    PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope,
    core::{CoreAuthenticationFlow, CoreClient, CoreProviderMetadata, CoreUserInfoClaims},
};
use paddock_protocol::{Name, UserId, api::wire_name, event::Action, text::printable};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use super::{
    browser,
    credentials::{self, JWT_ISSUER, NewKey},
};
use crate::{
    App,
    config::Oidc,
    error::{Error, Result},
    events,
};

pub const CALLBACK: &str = "/sign-in/callback";
pub const LIFETIME: TimeDelta = TimeDelta::minutes(10);
const AUDIENCE: &str = "paddock-oidc";
const ANSWER_LIMIT: Duration = Duration::from_secs(20);

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

#[derive(Serialize, Deserialize)]
struct Pending {
    iss: String,
    aud: String,
    exp: i64,
    state: String,
    nonce: String,
    verifier: String,
    next: String,
}

fn failed(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::unauthenticated(&printable(&format!(
        "signing in failed: {:#}",
        anyhow::Error::new(error)
    )))
}

/// The operator chose the provider, so it needs no address guard.
async fn send(request: HttpRequest) -> Result<HttpResponse, reqwest::Error> {
    let client = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .timeout(ANSWER_LIMIT)
        .build()?;
    let answer = client.execute(request.try_into()?).await?;
    let mut response = HttpResponse::default();
    (*response.status_mut(), *response.headers_mut()) = (answer.status(), answer.headers().clone());
    *response.body_mut() = answer.bytes().await?.into();
    Ok(response)
}

/// Asked afresh each time, which follows the provider's keys as they rotate.
async fn client(app: &App) -> Result<(Client, &Oidc)> {
    let (oidc, url) = app
        .config
        .oidc
        .as_ref()
        .zip(app.config.public_url.as_ref())
        .ok_or_else(|| Error::not_found("this server has no OIDC provider"))?;
    let provider = CoreProviderMetadata::discover_async(
        IssuerUrl::new(oidc.issuer.trim().to_owned()).map_err(failed)?,
        &send,
    )
    .await
    .map_err(failed)?;
    let secret = oidc
        .client_secret
        .as_ref()
        .map(|secret| ClientSecret::new(secret.expose().trim().to_owned()));
    let client = CoreClient::from_provider_metadata(
        provider,
        ClientId::new(oidc.client_id.trim().to_owned()),
        secret,
    );
    Ok((client.set_redirect_uri(RedirectUrl::from_url(url.join(CALLBACK).map_err(failed)?)), oidc))
}

/// Returns where to send the browser, and the cookie that it must bring back.
pub async fn begin(app: &App, next: String) -> Result<(String, String)> {
    let ((client, _), (challenge, verifier)) =
        (client(app).await?, PkceCodeChallenge::new_random_sha256());
    let request = client.authorize_url(
        CoreAuthenticationFlow::AuthorizationCode,
        CsrfToken::new_random,
        Nonce::new_random,
    );
    let (url, state, nonce) =
        request.add_scope(Scope::new("email".to_owned())).set_pkce_challenge(challenge).url();
    let pending = Pending {
        iss: JWT_ISSUER.to_owned(),
        aud: AUDIENCE.to_owned(),
        exp: (Utc::now() + LIFETIME).timestamp(),
        state: state.into_secret(),
        nonce: nonce.secret().clone(),
        verifier: verifier.into_secret(),
        next,
    };
    Ok((url.into(), credentials::sign(&app.keys.jwt, &pending)?))
}

/// Returns the browser's key, and the page that it had asked for.
pub async fn finish(
    app: &App,
    cookie: Option<&str>,
    state: &str,
    code: String,
) -> Result<(String, String)> {
    let pending = cookie
        .and_then(|cookie| credentials::verify::<Pending>(&app.keys.jwt, cookie, AUDIENCE))
        .filter(|it| it.state == state);
    let pending = pending.ok_or_else(|| {
        Error::unauthenticated(
            "this sign-in was not begun in this browser, or took too long. Try again",
        )
    })?;
    let (client, oidc) = client(app).await?;
    let exchange = client.exchange_code(AuthorizationCode::new(code)).map_err(failed)?;
    let tokens = exchange
        .set_pkce_verifier(PkceCodeVerifier::new(pending.verifier))
        .request_async(&send)
        .await
        .map_err(failed)?;
    let id_token = tokens
        .extra_fields()
        .id_token()
        .ok_or_else(|| Error::unauthenticated("the provider gave no ID token"))?;
    let claims = id_token
        .claims(&client.id_token_verifier(), &Nonce::new(pending.nonce))
        .map_err(failed)?
        .clone();
    let (email, is_verified) = match claims.email() {
        Some(email) => (Some(email.to_string()), claims.email_verified()),
        None => {
            let ask = client
                .user_info(tokens.access_token().clone(), Some(claims.subject().clone()))
                .map_err(failed)?;
            let info: CoreUserInfoClaims = ask.request_async(&send).await.map_err(failed)?;
            (info.email().map(|email| email.to_string()), info.email_verified())
        }
    };
    let email = email
        .filter(|_| is_verified == Some(true) || oidc.trust_email)
        .map(|email| printable(&email.to_lowercase()));
    let identity =
        printable(&format!("{} {}", claims.issuer().as_str(), claims.subject().as_str()));

    let mut tx = app.db.begin().await?;
    let user = find_or_admit(&mut tx, oidc, &identity, email.as_deref()).await?;
    let secret = browser::sign_in(&mut tx, user, NewKey::default(), "OIDC").await?;
    tx.commit().await?;
    Ok((secret, pending.next))
}

async fn find_or_admit(
    tx: &mut PgConnection,
    oidc: &Oidc,
    identity: &str,
    email: Option<&str>,
) -> Result<UserId> {
    // A user who has been removed stays out, until an admin adds their address again.
    let known = sqlx::query!(
        r#"select id, removed_at is null and coalesce(identity = $1, true) as "may_enter!" from users
           where identity = $1 or email = $2 order by 2 desc, identity nulls last limit 1"#,
        identity, email,
    ).fetch_optional(&mut *tx).await?;
    let email = match (known, email) {
        (Some(user), _) if user.may_enter => {
            sqlx::query!("update users set identity = $2 where id = $1", user.id, identity)
                .execute(tx)
                .await?;
            return Ok(user.id.into());
        }
        (Some(_), _) => {
            return Err(Error::forbidden(
                "your user has been removed, or belongs to another account. Ask an admin",
            ));
        }
        (None, None) => {
            return Err(Error::forbidden("the provider gave no verified address for you"));
        }
        (None, Some(email)) => email,
    };
    let (local, domain) = email.rsplit_once('@').unwrap_or_default();
    let unknown = || {
        Error::forbidden(&format!(
            "there is no user for {email}. An admin can run `paddock user create NAME --email {email}`"
        ))
    };
    let join = oidc
        .join
        .iter()
        .find(|join| join.domain.trim().eq_ignore_ascii_case(domain))
        .ok_or_else(unknown)?;
    let plain: String =
        local.chars().take(40).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    let (id, name) =
        (UserId::generate(), plain.trim_matches('-').parse::<Name>().map_err(|_| unknown())?);
    let team = sqlx::query_scalar!(
        "with new as (
             insert into users (id, name, admin, email, identity)
             select $1, $2::text || case when exists (select from users where name = $2) then '-' || right($1::uuid::text, 4) else '' end, false, $3, $4
         )
         insert into memberships (user_id, team_id, role) select $1, id, $6 from teams where name = $5 and removed_at is null returning team_id",
        id.0, name.as_str(), email, identity, join.team.as_str(), wire_name(&join.role),
    );
    let team = team.fetch_optional(&mut *tx).await?.ok_or_else(unknown)?;
    events::administration(
        tx,
        Some(team.into()),
        Action::new("oidc", "user.create", Some(format!("{email} as {}", wire_name(&join.role)))),
    )
    .await?;
    Ok(id)
}
