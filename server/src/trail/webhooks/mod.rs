//! Webhooks, signed as in the Standard Webhooks specification.
//!
//! A delivery is a row. The row is written in the transaction that the delivery tells of, and is removed
//! when the delivery has arrived. So a delivery arrives at least once, and its id lets the receiver drop
//! repeats.

pub mod delivery;

use base64::{Engine, prelude::BASE64_STANDARD};
use paddock_protocol::{
    Name, TeamId,
    api::{SetWebhook, User, Webhook, from_wire_name, wire_name},
    event::Action,
    secret::SecretValue,
};
use sqlx::{PgConnection, PgPool};
use url::Url;
use uuid::Uuid;

pub use self::delivery::{queue, queue_data};
use crate::{
    error::{Error, Result, WebhookError},
    platform::{app::App, outbound::Guard, runner::failures},
};

pub const ENDED: &str = "run.ended";
pub const NEEDS_ATTENTION: &str = "run.needs_attention";
pub const APPROVAL_REQUESTED: &str = "approval.requested";
pub const JOB: &str = "webhooks";
const MAX_WEBHOOKS: usize = 20;

fn missing(name: &Name) -> Error {
    WebhookError::NotFound { name: name.to_string() }.into()
}

fn subject(team: TeamId, name: &str) -> String {
    format!("webhook {name} of team {team}")
}

/// The name that a webhook's URL and signing secret are encrypted under. No team's secret can have such a
/// name, so neither kind of value opens as the other.
fn sealed_name(name: &str) -> String {
    format!("webhook/{name}")
}

pub async fn list(db: &PgPool, team: TeamId) -> Result<Vec<Webhook>> {
    let rows = sqlx::query!(
        r#"select name, destination, format, error, (select count(*) from deliveries where webhook_id = w.id) as "pending!"
           from webhooks w where team_id = $1 order by name"#,
        team.0
    );
    let webhooks = rows.fetch_all(db).await?.into_iter().map(|row| {
        let format = from_wire_name(&row.format)?;
        Ok(Webhook {
            name: row.name,
            destination: row.destination,
            format,
            pending: row.pending,
            error: row.error,
            signing_secret: None,
        })
    });
    webhooks.collect()
}

pub async fn exist(db: &PgPool, team: TeamId) -> Result<bool> {
    Ok(!list(db, team).await?.is_empty())
}

pub async fn set(
    app: &App,
    user: &User,
    team: TeamId,
    name: &Name,
    SetWebhook { url, format }: SetWebhook,
) -> Result<Webhook> {
    let url = Url::parse(url.expose().trim())
        .ok()
        .filter(|url| ["https", "http"].contains(&url.scheme()) && url.as_str().len() <= 2048);
    let url = url.ok_or_else(|| {
        Error::invalid("a webhook is an https:// or http:// URL of up to 2048 bytes")
    })?;
    Guard::for_team(app, team).await?.check_url(&url).map_err(Error::invalid)?;
    if list(&app.db, team).await?.iter().filter(|other| other.name != name.as_str()).count()
        >= MAX_WEBHOOKS
    {
        return Err(Error::invalid(format!("a team has at most {MAX_WEBHOOKS} webhooks")));
    }
    let secret = BASE64_STANDARD.encode(rand::random::<[u8; 32]>());
    let destination = url.host_str().unwrap_or_default().to_owned();
    let value = SecretValue::new(format!("{secret} {url}"));
    let sealed = app
        .vault
        .keyring()
        .and_then(|ring| ring.seal(team, &sealed_name(name.as_str()), &value))
        .map_err(Error::internal)?;
    let mut tx = app.db.begin().await?;
    sqlx::query!(
        "insert into webhooks values ($1, $2, $3, $4, $5, $6)
         on conflict (team_id, name) do update set destination = $4, format = $5, sealed = $6, error = null",
        Uuid::now_v7(),
        team.0,
        name.as_str(),
        destination,
        wire_name(&format),
        sealed,
    )
    .execute(&mut *tx)
    .await?;
    super::administration(
        &mut tx,
        Some(team),
        Action::new(&user.name, "webhook.set", Some(format!("{name}, to {destination}"))),
    )
    .await?;
    tx.commit().await?;
    Ok(Webhook {
        name: name.to_string(),
        destination,
        format,
        pending: 0,
        error: None,
        signing_secret: Some(format!("whsec_{secret}")),
    })
}

pub async fn delete(db: &PgPool, user: &User, team: TeamId, name: &Name) -> Result<()> {
    let mut tx = db.begin().await?;
    let deleted = sqlx::query!(
        "delete from webhooks where team_id = $1 and name = $2 returning id",
        team.0,
        name.as_str()
    );
    deleted.fetch_optional(&mut *tx).await?.ok_or_else(|| missing(name))?;
    super::administration(
        &mut tx,
        Some(team),
        Action::new(&user.name, "webhook.delete", Some(name.to_string())),
    )
    .await?;
    tx.commit().await?;
    failures::clear(db, JOB, &subject(team, name.as_str())).await;
    Ok(())
}

async fn note_outcome(tx: &mut PgConnection, webhook: Uuid, error: Option<&str>) -> Result<()> {
    sqlx::query!("update webhooks set error = $2 where id = $1", webhook, error)
        .execute(tx)
        .await?;
    Ok(())
}
