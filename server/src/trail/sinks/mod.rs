//! Sinks: the `sinks` table. A sink is a receiver of OTLP, and two cursors that say how much of the trail and of its
//! signed heads that receiver has taken.

pub mod delivery;

use std::collections::BTreeMap;

use http::{HeaderName, HeaderValue};
use paddock_protocol::{
    Name, TeamId,
    api::{SetSink, Sink, User},
    event::Action,
    secret::SecretValue,
    text::quoted,
};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use url::Url;
use uuid::Uuid;

use crate::{
    error::{Error, Result, SinkError},
    platform::{app::App, outbound::Guard, runner::failures},
};

pub const JOB: &str = "sinks";
const MAX_SINKS: usize = 8;
const MAX_HEADERS: usize = 16;
/// A sink belongs to no team.
const SEALED_FOR: TeamId = TeamId(Uuid::nil());
/// A collector usually runs beside the server, or in its network, and only an admin sets a sink. Link-local
/// addresses, where clouds serve their credentials, stay closed.
const PRIVATE_RANGES: [&str; 6] =
    ["127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "::1/128"];

/// What is sealed of a sink.
#[derive(Serialize, Deserialize)]
struct Receiver {
    url: Url,
    headers: BTreeMap<String, SecretValue>,
}

fn subject(name: &str) -> String {
    format!("sink {name}")
}

fn guard(app: &App) -> Guard {
    let private = PRIVATE_RANGES.iter().filter_map(|range| range.parse().ok());
    Guard::new(&Vec::from_iter(private.chain(app.config.permit_ranges.iter().copied())))
}

pub async fn list(db: &PgPool) -> Result<Vec<Sink>> {
    let sinks = sqlx::query_as!(
        Sink,
        r#"select name, destination, rejected, sent_at, error,
                  coalesce((select max(id) - min(id) + 1 from events where id > event_id), 0) as "pending!"
           from sinks order by name"#
    );
    Ok(sinks.fetch_all(db).await?)
}

pub async fn find(db: &PgPool, name: &Name) -> Result<Sink> {
    let found = list(db).await?.into_iter().find(|sink| sink.name == name.as_str());
    found.ok_or_else(|| SinkError::NotFound { name: name.to_string() }.into())
}

/// A new sink starts at the oldest event that is kept. A sink that is replaced keeps its cursors.
pub async fn set(app: &App, admin: &User, name: &Name, request: SetSink) -> Result<Sink> {
    let receiver = parse(request)?;
    guard(app).check_url(&receiver.url).map_err(Error::invalid)?;
    if list(&app.db).await?.iter().filter(|other| other.name != name.as_str()).count() >= MAX_SINKS
    {
        return Err(Error::invalid(format!("there are at most {MAX_SINKS} sinks")));
    }
    let destination = receiver.url.origin().ascii_serialization();
    let value = SecretValue::new(serde_json::to_string(&receiver)?);
    let sealed =
        app.vault.keyring().and_then(|ring| ring.seal(SEALED_FOR, &subject(name.as_str()), &value));
    let mut tx = app.db.begin().await?;
    sqlx::query!(
        "insert into sinks (id, name, destination, sealed) values ($1, $2, $3, $4)
         on conflict (name) do update set destination = $3, sealed = $4, error = null",
        Uuid::now_v7(),
        name.as_str(),
        destination,
        sealed.map_err(Error::internal)?,
    )
    .execute(&mut *tx)
    .await?;
    let action = Action::new(&admin.name, "sink.set", Some(format!("{name}, to {destination}")));
    super::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    failures::clear(&app.db, JOB, &subject(name.as_str())).await;
    find(&app.db, name).await
}

/// No error repeats the URL or a header's value.
fn parse(SetSink { otlp, headers }: SetSink) -> Result<Receiver> {
    let url = Url::parse(otlp.expose().trim()).ok();
    let url =
        url.filter(|url| ["https", "http"].contains(&url.scheme()) && url.as_str().len() <= 2048);
    let mut url = url.ok_or_else(|| Error::invalid("a sink is an https:// or http:// URL of up to 2048 bytes, such as http://localhost:4318"))?;
    if url.path() == "/" {
        url.set_path("/v1/logs");
    }
    if headers.len() > MAX_HEADERS {
        return Err(Error::invalid(format!("a sink has at most {MAX_HEADERS} headers")));
    }
    for (name, value) in &headers {
        if name.parse::<HeaderName>().is_err() || value.expose().parse::<HeaderValue>().is_err() {
            return Err(Error::invalid(format!(
                "the header {} cannot be sent as it is written",
                quoted(name)
            )));
        }
    }
    Ok(Receiver { url, headers })
}

pub async fn delete(db: &PgPool, admin: &User, name: &Name) -> Result<()> {
    let mut tx = db.begin().await?;
    let deleted = sqlx::query!("delete from sinks where name = $1 returning id", name.as_str());
    deleted
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| SinkError::NotFound { name: name.to_string() })?;
    super::administration(
        &mut tx,
        None,
        Action::new(&admin.name, "sink.delete", Some(name.to_string())),
    )
    .await?;
    tx.commit().await?;
    failures::clear(db, JOB, &subject(name.as_str())).await;
    Ok(())
}

/// Fails while a sink has yet to take an event up to this id.
pub(super) async fn require_sent(db: &PgPool, last_event: Option<i64>) -> Result<()> {
    let behind =
        sqlx::query_scalar!("select name from sinks where event_id < $1 limit 1", last_event);
    behind.fetch_optional(db).await?.map_or(Ok(()), |name| Err(SinkError::Behind { name }.into()))
}

/// How much of the trail a receiver has taken.
#[derive(Clone, Copy, PartialEq)]
struct Cursors {
    event: i64,
    checkpoint: i64,
}

async fn note_sent(tx: &mut PgConnection, id: Uuid, cursors: Cursors, rejected: u64) -> Result<()> {
    sqlx::query!(
        "update sinks set event_id = $2, checkpoint_id = $3, rejected = rejected + $4, sent_at = now(), error = null
         where id = $1",
        id, cursors.event, cursors.checkpoint, rejected as i64,
    ).execute(tx).await?;
    Ok(())
}

async fn note_error(db: &PgPool, id: Uuid, error: &str) -> Result<()> {
    sqlx::query!("update sinks set error = $2 where id = $1", id, error).execute(db).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sink_may_be_at_a_private_address_but_not_at_a_link_local_one() {
        let guard = Guard::new(&PRIVATE_RANGES.map(|range| range.parse().unwrap()));
        let passes =
            |host: &str| guard.check_url(&format!("http://{host}:4318").parse().unwrap()).is_ok();
        assert_eq!(["127.0.0.1", "10.1.2.3", "[::1]"].map(passes), [true; 3]);
        assert_eq!(["169.254.0.1", "[::ffff:169.254.0.1]", "[fe80::1]"].map(passes), [false; 3]);
    }
}
