//! The one-time tokens with which hosts enrol: the `enrolment_tokens` table.

use chrono::TimeDelta;
use paddock_protocol::{
    api::{EnrolHost, ExpiringToken, User},
    event::Action,
};
use sqlx::{PgConnection, PgPool};

use crate::{
    error::{Error, HostError, Result},
    identity::tokens::{hash, new_secret},
    platform::clock,
    trail,
};

pub const TOKEN_LIFETIME: TimeDelta = TimeDelta::hours(24);

const MIN_SECRET_CHARS: usize = 32;

pub async fn create_token(db: &PgPool, admin: &User) -> Result<ExpiringToken> {
    let token = new_secret("pde_");
    let expires_at = clock::now() + TOKEN_LIFETIME;
    let mut tx = db.begin().await?;
    sqlx::query!(
        "with expired as (delete from enrolment_tokens where expires_at < now())
         insert into enrolment_tokens values ($1, $2)",
        hash(&token),
        expires_at,
    )
    .execute(&mut *tx)
    .await?;
    trail::administration(&mut tx, None, Action::new(&admin.name, "host.token", None)).await?;
    tx.commit().await?;
    Ok(ExpiringToken { token, expires_at })
}

/// Enrols a host. `request` is an error if the body was unreadable, and only a holder of a good token gets
/// that error.
pub async fn enrol(db: &PgPool, token: &str, request: Result<EnrolHost>) -> Result<()> {
    let mut tx = db.begin().await?;
    let used = sqlx::query!(
        "delete from enrolment_tokens where secret_hash = $1 and expires_at > now()",
        hash(token)
    );
    if used.execute(&mut *tx).await?.rows_affected() == 0 {
        return Err(HostError::BadEnrolmentToken.into());
    }
    let request = request?;
    if request.secret.len() < MIN_SECRET_CHARS {
        return Err(Error::invalid(format!(
            "a host's secret has at least {MIN_SECRET_CHARS} characters"
        )));
    }
    super::insert(&mut tx, &request).await?;
    let action = Action::new("host", "host.enrol", Some(request.name.to_string()));
    trail::administration(&mut tx, None, action).await?;
    Ok(tx.commit().await?)
}

/// Removes the tokens of a restored database, since they may have been used since the backup.
pub async fn remove_all_tokens(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("delete from enrolment_tokens").execute(tx).await?;
    Ok(())
}
