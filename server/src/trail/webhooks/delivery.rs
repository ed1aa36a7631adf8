//! Delivering webhooks: the `deliveries` table. Each webhook has a task of its own, so a receiver that
//! hangs holds up no other webhook.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::join_all;
use hmac::{Hmac, KeyInit, Mac};
use paddock_protocol::{
    TeamId,
    api::{Run, WebhookFormat, from_wire_name},
    text::printable,
};
use paddock_text::RunText;
use serde_json::{Value, json};
use sha2::Sha256;
use sqlx::PgConnection;
use url::Url;
use uuid::Uuid;

use super::sealed_name;
use crate::{
    error::{Result, WebhookError},
    platform::{
        app::App,
        changes::{Change, announce},
        clock, database,
        leases::Fence,
        outbound::{Guard, root_cause},
        runner::{Round, failures},
    },
};

/// The pause between attempts doubles from two seconds, so the last attempt is about five hours after the
/// first.
const MAX_ATTEMPTS: i64 = 14;
/// The most deliveries that one webhook is sent at once.
const MAX_CONCURRENT_DELIVERIES: i64 = 64;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

struct Delivery {
    id: Uuid,
    team_id: Uuid,
    name: String,
    format: String,
    sealed: Vec<u8>,
    payload: Value,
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
    queue_data(tx, team, event, json!({"text": printable(&text), "run": run})).await
}

/// `data` has a `text`, which is all that Slack is sent.
pub async fn queue_data(
    tx: &mut PgConnection,
    team: TeamId,
    event: &str,
    data: Value,
) -> Result<()> {
    let payload = json!({"type": event, "timestamp": clock::now(), "data": data});
    sqlx::query!(
        "insert into deliveries (webhook_id, payload) select id, $2 from webhooks where team_id = $1",
        team.0,
        database::without_nul(&payload)?
    )
    .execute(&mut *tx)
    .await?;
    announce(tx, Change::Deliveries).await
}

pub async fn deliver_all(round: Round) -> Result<()> {
    let due = sqlx::query!(
        "select id, team_id, name from webhooks where id in (select webhook_id from deliveries where next_at <= now())"
    );
    for webhook in due.fetch_all(&round.app.db).await? {
        round.spawn(super::subject(webhook.team_id.into(), &webhook.name), webhook.id, deliver);
    }
    Ok(())
}

async fn deliver(app: Arc<App>, webhook: Uuid, fence: Fence) -> Result<()> {
    let due = sqlx::query_as!(
        Delivery,
        "select d.id, w.team_id, w.name, w.format, w.sealed, d.payload
         from deliveries d join webhooks w on w.id = d.webhook_id
         where w.id = $1 and d.next_at <= now() order by d.next_at limit $2",
        webhook,
        MAX_CONCURRENT_DELIVERIES,
    );
    let due = due.fetch_all(&app.db).await?;
    let attempts = due.iter().map(|delivery| attempt(&app, webhook, delivery, fence));
    join_all(attempts).await.into_iter().collect()
}

async fn attempt(app: &App, webhook: Uuid, delivery: &Delivery, fence: Fence) -> Result<()> {
    let error = send(app, delivery).await.err().map(|error| printable(&format!("{error:#}")));
    let subject = super::subject(delivery.team_id.into(), &delivery.name);
    let sent =
        error.as_ref().map_or(Ok(()), |it| Err(WebhookError::Undelivered(it.to_string()).into()));
    failures::record(&app.db, super::JOB, &subject, &sent).await;
    let mut tx = fence.begin(&app.db).await?;
    super::note_outcome(&mut tx, webhook, error.as_deref()).await?;
    sqlx::query!(
        "with done as (delete from deliveries where id = $1 and ($2 or attempts + 1 >= $3))
         update deliveries set attempts = attempts + 1, next_at = now() + make_interval(secs => 2 ^ (attempts + 1))
         where id = $1 and not $2 and attempts + 1 < $3",
        delivery.id,
        error.is_none(),
        MAX_ATTEMPTS,
    )
    .execute(&mut *tx)
    .await?;
    Ok(tx.commit().await?)
}

async fn send(app: &App, delivery: &Delivery) -> anyhow::Result<()> {
    let opened = app.vault.keyring()?.unseal(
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
    let id = delivery.id;
    let now = clock::now().timestamp();
    let signature = Hmac::<Sha256>::new_from_slice(&BASE64_STANDARD.decode(secret)?)?
        .chain_update(format!("{id}.{now}.{body}"))
        .finalize();

    let guard = Guard::for_team(app, delivery.team_id.into()).await?;
    let url = Url::parse(url)?;
    guard.check_url(&url).map_err(|reason| anyhow!(reason))?;
    let request = guard
        .client()
        .timeout(ANSWER_TIMEOUT)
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
