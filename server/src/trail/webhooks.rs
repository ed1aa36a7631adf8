//! Webhooks, signed as in the Standard Webhooks specification.
//!
//! A delivery is a row, written in the transaction that it tells of and removed when it has arrived.
//! So it arrives at least once, and its id lets the receiver drop repeats.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::join_all;
use hmac::{Hmac, KeyInit, Mac};
use paddock_protocol::{
    Name, TeamId,
    api::{Run, SetWebhook, User, Webhook, WebhookFormat, from_wire_name, wire_name},
    event::Action,
    secret::SecretValue,
    text::printable,
};
use paddock_text::RunText;
use serde_json::{Value, json};
use sha2::Sha256;
use sqlx::{PgConnection, PgPool};
use url::Url;
use uuid::Uuid;

use crate::{
    error::{Error, Result},
    platform::{
        app::App,
        changes::{Change, announce},
        clock, database,
        job_failures::{self, WHOLE_JOB},
        outbound::{Guard, root_cause},
    },
};

pub const ENDED: &str = "run.ended";
pub const NEEDS_ATTENTION: &str = "run.needs_attention";
const JOB: &str = "webhooks";
const MAX_WEBHOOKS: usize = 20;
/// The pause doubles from two seconds, so the last is about five hours after the first.
const MAX_ATTEMPTS: i64 = 14;
const ANSWER_LIMIT: Duration = Duration::from_secs(15);
const INTERVAL: Duration = Duration::from_secs(2);

struct Delivery {
    id: Uuid,
    webhook_id: Uuid,
    team_id: Uuid,
    name: String,
    format: String,
    sealed: Vec<u8>,
    payload: Value,
}

fn missing(name: &Name) -> Error {
    Error::not_found(format!("there is no webhook {name}. `paddock webhook ls` lists yours"))
}

fn subject(team: TeamId, name: &str) -> String {
    format!("webhook {name} of team {team}")
}

/// No secret can have such a name, so neither opens as the other.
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
    Guard::new(&app.config.permit_ranges).check_url(&url).map_err(Error::invalid)?;
    if list(&app.db, team).await?.iter().filter(|other| other.name != name.as_str()).count()
        >= MAX_WEBHOOKS
    {
        return Err(Error::invalid(format!("a team has at most {MAX_WEBHOOKS} webhooks")));
    }
    let (secret, destination) = (
        BASE64_STANDARD.encode(rand::random::<[u8; 32]>()),
        url.host_str().unwrap_or_default().to_owned(),
    );
    let value = SecretValue::new(format!("{secret} {url}"));
    let sealed = app
        .vault
        .ring()
        .and_then(|ring| ring.seal(team, &sealed_name(name.as_str()), &value))
        .map_err(Error::internal)?;
    let mut tx = app.db.begin().await?;
    sqlx::query!(
        "insert into webhooks values ($1, $2, $3, $4, $5, $6)
         on conflict (team_id, name) do update set destination = $4, format = $5, sealed = $6, error = null",
        Uuid::now_v7(), team.0, name.as_str(), destination, wire_name(&format), sealed,
    ).execute(&mut *tx).await?;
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
    job_failures::clear(db, JOB, &subject(team, name.as_str())).await;
    Ok(())
}

pub async fn queue(
    tx: &mut PgConnection,
    team: TeamId,
    event: &str,
    run: &Run,
    note: Option<&str>,
) -> Result<()> {
    let text = match note {
        Some(note) => format!("{} needs attention: {note}", run.name),
        None => {
            let reason =
                run.reason.as_deref().and_then(|reason| reason.lines().next()).unwrap_or_default();
            let warnings = run.warnings.iter().map(|it| format!(" Warning: {}.", it.text));
            let warnings: String = warnings.collect();
            format!(
                "{} {}: {reason}.{warnings} Changes: {}. Cost: {}",
                run.name,
                run.status(),
                run.changes(),
                run.cost()
            )
        }
    };
    let payload = json!({"type": event, "timestamp": clock::now(), "data": {"text": printable(&text), "run": run}});
    sqlx::query!("insert into deliveries (webhook_id, payload) select id, $2 from webhooks where team_id = $1", team.0, database::without_nul(&payload)?)
        .execute(&mut *tx).await?;
    announce(tx, Change::Deliveries).await
}

pub async fn deliver(app: Arc<App>) -> Infallible {
    let mut changes = app.changes.subscribe(|change| change == Change::Deliveries);
    loop {
        job_failures::record(&app.db, JOB, WHOLE_JOB, &deliver_due(&app).await).await;
        let _ = tokio::time::timeout(INTERVAL, changes.next()).await;
    }
}

async fn deliver_due(app: &App) -> Result<()> {
    // Moving the time on is what claims a delivery.
    let due = sqlx::query_as!(
        Delivery,
        "update deliveries d set attempts = attempts + 1, next_at = now() + interval '1 minute' from webhooks w
         where w.id = d.webhook_id
           and d.id in (select id from deliveries where next_at <= now() order by next_at limit 64 for update skip locked)
         returning d.id, d.webhook_id, w.team_id, w.name, w.format, w.sealed, d.payload"
    );
    let attempts = due.fetch_all(&app.db).await?.into_iter().map(|delivery| async move {
        let error = send(app, &delivery).await.err().map(|error| printable(&format!("{error:#}")));
        let subject = subject(delivery.team_id.into(), &delivery.name);
        let sent = error.as_ref().map_or(Ok(()), |it| Err(Error::unavailable("undelivered", it)));
        job_failures::record(&app.db, JOB, &subject, &sent).await;
        sqlx::query!(
            "with noted as (update webhooks set error = $3 where id = $2),
                  done as (delete from deliveries where id = $1 and ($3 is null or attempts >= $4))
             update deliveries set next_at = now() + make_interval(secs => 2 ^ attempts) where id = $1 and $3 is not null and attempts < $4",
            delivery.id, delivery.webhook_id, error, MAX_ATTEMPTS,
        ).execute(&app.db).await
    });
    Ok(join_all(attempts).await.into_iter().try_for_each(|saved| saved.map(drop))?)
}

async fn send(app: &App, delivery: &Delivery) -> anyhow::Result<()> {
    let opened = app.vault.ring()?.unseal(
        delivery.team_id.into(),
        &sealed_name(&delivery.name),
        &delivery.sealed,
    )?;
    let (secret, url) = opened.expose().split_once(' ').context("it has no URL")?;
    let body = match from_wire_name(&delivery.format)? {
        WebhookFormat::Json => delivery.payload.to_string(),
        WebhookFormat::Slack => {
            // Slack would otherwise follow a name that the guest made up, or mention everyone.
            let text = delivery.payload["data"]["text"].as_str().unwrap_or_default();
            let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false})
                .to_string()
        }
    };
    let (id, now) = (delivery.id, clock::now().timestamp());
    let signature = Hmac::<Sha256>::new_from_slice(&BASE64_STANDARD.decode(secret)?)?
        .chain_update(format!("{id}.{now}.{body}"))
        .finalize();

    let (guard, url) = (Guard::new(&app.config.permit_ranges), Url::parse(url)?);
    guard.check_url(&url).map_err(|reason| anyhow!(reason))?;
    let request = guard
        .client()
        .timeout(ANSWER_LIMIT)
        .build()?
        .post(url)
        .header("content-type", "application/json")
        .header("webhook-id", id.to_string())
        .header("webhook-timestamp", now)
        .header(
            "webhook-signature",
            format!("v1,{}", BASE64_STANDARD.encode(signature.into_bytes())),
        );
    let status = request
        .body(body)
        .send()
        .await
        .map_err(|error| anyhow!(root_cause(&error.without_url())))?
        .status();
    ensure!(status.is_success(), "it answered {status}");
    Ok(())
}
