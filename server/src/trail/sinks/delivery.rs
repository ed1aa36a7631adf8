//! Sending the trail to sinks. A cursor moves only after its receiver has answered with success, so a record arrives
//! at least once. Whatever else the answer is, the same records are sent again.

use std::{sync::Arc, time::Duration};

use anyhow::{anyhow, bail};
use http::StatusCode;
use paddock_protocol::text::printable;
use paddock_text::otlp;
use reqwest::Client;
use serde_json::{Value, json};
use tokio::time::Instant;
use uuid::Uuid;

use super::{Cursors, Receiver, SEALED_FOR};
use crate::{
    error::{Error, Result, SinkError},
    platform::{app::App, leases::Fence, outbound::root_cause, runner::Round},
    trail::search::Search,
};

const MAX_RECORDS: i64 = 500;
/// A request takes no further event once it has this many bytes.
const FULL_BYTES: usize = 1 << 20;
const MAX_ANSWER_BYTES: usize = 64 << 10;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one task sends, before it leaves a backlog to the next round.
const TURN: Duration = Duration::from_secs(60);

struct Batch {
    records: Vec<Value>,
    /// The cursors once the records are taken.
    end: Cursors,
}

enum Answer {
    Taken { rejected: u64 },
    TooLarge,
}

pub async fn send_all(round: Round) -> Result<()> {
    let behind = sqlx::query_scalar!(
        "select name from sinks
         where event_id < (select max(id) from events) or checkpoint_id < (select max(id) from event_checkpoints)"
    );
    round
        .spawn_each(
            behind.fetch_all(&round.app.db).await?,
            |name| super::subject(name),
            send_backlog,
        )
        .await
}

async fn send_backlog(app: Arc<App>, name: String, fence: Fence) -> Result<()> {
    let client =
        super::guard(&app).client().timeout(ANSWER_TIMEOUT).build().map_err(Error::internal)?;
    let started = Instant::now();
    let mut size = MAX_RECORDS;
    while started.elapsed() < TURN {
        let sink = sqlx::query!(
            "select id, sealed, event_id, checkpoint_id from sinks where name = $1",
            name
        );
        let Some(sink) = sink.fetch_optional(&app.db).await? else { break };
        let start = Cursors { event: sink.event_id, checkpoint: sink.checkpoint_id };
        let Batch { records, end } = next_batch(&app, start, size).await?;
        if records.is_empty() {
            break;
        }
        match post(&app, &client, &name, &sink.sealed, records).await {
            Ok(Answer::Taken { rejected }) => {
                let mut tx = fence.begin(&app.db).await?;
                super::note_sent(&mut tx, sink.id, end, rejected).await?;
                tx.commit().await?;
            }
            Ok(Answer::TooLarge) if size > 1 => size /= 2,
            Ok(Answer::TooLarge) => {
                return fail(&app, sink.id, "it takes no request as large as one event").await;
            }
            Err(error) => return fail(&app, sink.id, &printable(&format!("{error:#}"))).await,
        }
    }
    Ok(())
}

async fn fail(app: &App, sink: Uuid, error: &str) -> Result<()> {
    super::note_error(&app.db, sink, error).await?;
    Err(SinkError::Undelivered(error.to_owned()).into())
}

/// Heads and events have a cursor each, so that a backlog of events does not hold up what vouches for those events.
async fn next_batch(app: &App, start: Cursors, size: i64) -> Result<Batch> {
    let mut batch = Batch { records: Vec::new(), end: start };
    let mut bytes = 0;
    for (id, event) in Search::stored_after(&app.db, start.event, size).await? {
        let record = otlp::event_record(&serde_json::to_value(event)?);
        bytes += record.to_string().len();
        batch.records.push(record);
        batch.end.event = id;
        if bytes >= FULL_BYTES {
            break;
        }
    }
    let heads = sqlx::query!(
        r#"select id as "id!", session_id, seq, time, signature, hash as "hash!" from event_checkpoints
           where id > $1 order by id limit $2"#,
        start.checkpoint,
        size,
    );
    for head in heads.fetch_all(&app.db).await? {
        batch.records.push(otlp::head_record(&json!({
            "trail": head.session_id, "seq": head.seq, "time": head.time,
            "hash": hex::encode(head.hash), "signature": hex::encode(head.signature),
        })));
        batch.end.checkpoint = head.id;
    }
    Ok(batch)
}

async fn post(
    app: &App,
    client: &Client,
    name: &str,
    sealed: &[u8],
    records: Vec<Value>,
) -> anyhow::Result<Answer> {
    let opened = app.vault.keyring()?.unseal(SEALED_FOR, &super::subject(name), sealed)?;
    let Receiver { url, headers } = serde_json::from_str(opened.expose())?;
    let count = records.len() as u64;
    let request = headers
        .iter()
        .fold(client.post(url), |request, (name, value)| request.header(name, value.expose()));
    let sent = request.json(&otlp::request(records)).send().await;
    let mut response = sent.map_err(|error| anyhow!(root_cause(&error.without_url())))?;
    match response.status() {
        StatusCode::PAYLOAD_TOO_LARGE => return Ok(Answer::TooLarge),
        status if !status.is_success() => bail!("it answered {status}"),
        _ => {}
    }
    let mut body = Vec::new();
    while body.len() < MAX_ANSWER_BYTES
        && let Ok(Some(bytes)) = response.chunk().await
    {
        body.extend(bytes);
    }
    Ok(Answer::Taken {
        rejected: otlp::rejected(&serde_json::from_slice(&body).unwrap_or_default()).min(count),
    })
}
