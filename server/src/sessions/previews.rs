//! Links that open a session's web server in a browser.

use chrono::TimeDelta;
use paddock_protocol::{
    SessionId, TokenId,
    api::Preview,
    event::{self, Detail},
};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    error::{Error, PreviewError, Result},
    identity::{
        caller::Caller,
        tokens::{JWT_ISSUER, sign},
    },
    platform::{app::App, clock},
    trail,
};

pub const AUDIENCE: &str = "paddock-preview";
pub const LIFETIME: TimeDelta = TimeDelta::hours(12);
pub const SIGN_IN_PATH: &str = "/.paddock/sign-in";

#[derive(Serialize, Deserialize)]
pub struct Pass {
    iss: String,
    aud: String,
    exp: i64,
    pub key: TokenId,
    pub session: SessionId,
    pub port: u16,
}

impl Pass {
    pub fn origin(&self, base: &Url) -> String {
        format!(
            "{}://{}-{}.{}",
            base.scheme(),
            self.port,
            self.session.0.simple(),
            base.authority()
        )
    }
}

pub async fn link(app: &App, caller: &Caller, session: SessionId, port: u16) -> Result<Preview> {
    caller.require_api_key()?;
    let base =
        app.config.preview_url.as_ref().ok_or_else(|| Error::from(PreviewError::NotConfigured))?;
    let action = event::Action::new(&caller.user.name, "port.preview", Some(port.to_string()));
    trail::record_now(&app.db, session, Detail::Api(action)).await?;
    let expires_at = clock::now() + LIFETIME;
    let pass = Pass {
        iss: JWT_ISSUER.to_owned(),
        aud: AUDIENCE.to_owned(),
        exp: expires_at.timestamp(),
        key: caller.key,
        session,
        port,
    };
    Ok(Preview {
        url: format!(
            "{}{SIGN_IN_PATH}?{}",
            pass.origin(&base.0),
            sign(&app.keys.signing.jwt()?, &pass)?
        ),
        expires_at,
    })
}
