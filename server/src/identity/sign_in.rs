//! Signed-in browsers.
//!
//! A browser sends a cookie to every port of a host, and a guest's server may be forwarded to one of those
//! ports. So a sign-in has a second half, the *proof*. Our script keeps the proof in `localStorage`, which
//! only our own origin can read, and adds the proof to each request. The API key behind the sign-in is
//! found by the hash of both halves and the `Host`, so no part is of any use alone.

use chrono::TimeDelta;
use paddock_protocol::{
    UserId,
    api::{ExpiringToken, from_wire_name},
    event::Action,
};
use sqlx::{PgConnection, PgPool};

use super::{
    api_keys::{self, NewKey},
    authorization,
    caller::Caller,
    tokens::{hash, new_secret},
};
use crate::{
    error::{AccessError, Error, Result},
    platform::clock,
    trail,
};

pub const PROOF_PREFIX: &str = "pdp_";
pub const LIFETIME: TimeDelta = TimeDelta::days(7);
const CODE_LIFETIME: TimeDelta = TimeDelta::minutes(15);

/// A browser's credential.
pub struct SignIn {
    pub host: String,
    pub cookie: String,
    pub proof: String,
}

impl SignIn {
    /// `host` is the `Host` that the request was sent to.
    pub fn generate(host: String) -> Self {
        Self { host, cookie: new_secret("pdb_"), proof: new_secret(PROOF_PREFIX) }
    }

    pub fn hash(&self) -> Vec<u8> {
        hash(&format!("{}\n{}\n{}", self.host, self.cookie, self.proof))
    }
}

pub async fn new_code(db: &PgPool, caller: &Caller) -> Result<ExpiringToken> {
    caller.require_api_key()?;
    authorization::require_wider_than_own(&caller.user)?;
    if caller.is_browser {
        return Err(AccessError::BrowserCannotInvite.into());
    }
    let token = new_secret("pdc_");
    let expires_at = clock::now() + CODE_LIFETIME;
    sqlx::query!(
        "with old as (delete from sign_in_codes where expires_at < now()) insert into sign_in_codes values ($1, $2, $3)",
        hash(&token),
        caller.key.0,
        expires_at,
    )
    .execute(db)
    .await?;
    Ok(ExpiringToken { token, expires_at })
}

pub async fn redeem(db: &PgPool, code: &str, browser: &SignIn) -> Result<()> {
    let mut tx = db.begin().await?;
    let parent = sqlx::query!(
        "delete from sign_in_codes c using api_keys k where c.secret_hash = $1 and c.expires_at > now() and k.id = c.key_id
         returning k.id, k.user_id, k.scope, k.expires_at",
        hash(code.trim()),
    );
    let used = || Error::from(AccessError::LinkUsed);
    let parent = parent.fetch_optional(&mut *tx).await?.ok_or_else(used)?;
    let key = NewKey {
        scope: from_wire_name(&parent.scope)?,
        expires_at: parent.expires_at,
        parent: Some(parent.id.into()),
        ..NewKey::default()
    };
    open(&mut tx, parent.user_id.into(), browser, key, "a link").await?;
    Ok(tx.commit().await?)
}

pub async fn open(
    tx: &mut PgConnection,
    user: UserId,
    browser: &SignIn,
    key: NewKey<'_>,
    how: &str,
) -> Result<()> {
    let key = NewKey {
        name: "browser",
        hash: Some(browser.hash()),
        browser_until: Some(clock::now() + LIFETIME),
        ..key
    };
    api_keys::insert(tx, user, key).await?;
    api_keys::remove_browsers(tx, None).await?;
    let name = sqlx::query_scalar!("select name from users where id = $1", user.0);
    let action =
        Action::new(name.fetch_one(&mut *tx).await?, "browser.sign_in", Some(format!("by {how}")));
    trail::administration(tx, None, action).await
}

pub async fn close(db: &PgPool, caller: &Caller) -> Result<()> {
    let mut tx = db.begin().await?;
    api_keys::remove_browsers(&mut tx, Some(caller.key)).await?;
    trail::administration(&mut tx, None, Action::new(&caller.user.name, "browser.sign_out", None))
        .await?;
    Ok(tx.commit().await?)
}

pub async fn remove_all_codes(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("delete from sign_in_codes").execute(tx).await?;
    Ok(())
}
