//! One host's connection: intents go down, and reports and events come up.
//!
//! A failure of the connection or the database ends the whole link. The host dials again, and both
//! sides send all that they know. A message that cannot be read ends nothing.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::{SinkExt, StreamExt};
use hyper::{client::conn::http2, upgrade::Upgraded};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use paddock_protocol::{
    HostId,
    host_link::{self, BatchStored, EventBatch, FromHost, Stream, ToHost, messages},
};
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    catalog::{
        hosts::{self, SILENCE_LIMIT},
        secrets,
    },
    platform::{app::App, changes::Change, clock, links::Link},
    sessions::{
        hosts::{
            intents::desired_of,
            reports::{UnsavedReports, save_unreadable},
        },
        restored,
    },
    trail::{self, ingest, ingest::ParsedBatch},
    workflows::restoration,
};

const AUTHORITY_RENEWAL: TimeDelta = TimeDelta::days(1);
const RENEWAL_CHECK: Duration = Duration::from_secs(60);
const KEEPALIVE: Duration = Duration::from_secs(10);

pub async fn serve(app: Arc<App>, host: HostId, connection: Upgraded) -> Result<()> {
    // The first intent after a restore would overwrite what the host knows.
    restoration::suspend_if_restored(&app.db).await?;
    let (requests, driver) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(SILENCE_LIMIT)
        .max_frame_size(host_link::FRAME_BYTES)
        .initial_stream_window_size(host_link::STREAM_WINDOW)
        .initial_connection_window_size(host_link::CONNECTION_WINDOW)
        .handshake(connection)
        .await?;
    let _driver = AbortOnDropHandle::new(tokio::spawn(driver));
    let link = app.links.insert(host, requests);
    tracing::info!(%host, "a host connected");

    let ended = tokio::select! {
        () = link.replaced.cancelled() => return Ok(()),
        ended = control(&app, host, &link) => ended,

        ended = receive_events(&app, host, &link) => ended,

        ended = until_revoked(&app, host) => ended,
    };
    if app.links.remove(host, &link) {
        hosts::note_closed(&app, host).await?;
    }
    ended
}

/// A certificate's dates go by the wall clock, so its renewal does too, also when that clock is set.
fn is_due(issued_at: DateTime<Utc>) -> bool {
    (clock::now() - issued_at).abs() >= AUTHORITY_RENEWAL
}

fn is_for(host: HostId) -> impl Fn(Change) -> bool {
    move |change| matches!(change, Change::Intent { host: theirs, .. } | Change::Intents { host: theirs } if theirs == host)
}

async fn until_revoked(app: &App, host: HostId) -> Result<()> {
    let mut changes = app.changes.subscribe(|change| change == Change::Access);
    while !hosts::is_revoked(&app.db, host).await? {
        changes.next().await;
    }
    anyhow::bail!("it has been revoked")
}

async fn control(app: &App, host: HostId, link: &Link) -> Result<()> {
    let (mut intents, mut reports) =
        messages::<_, FromHost, ToHost>(link.open(Stream::Control).await?).split();
    let (declared, mut declaration) = watch::channel(None);
    let send = async {
        // No intent goes out before the host has said which intents it can read.
        let capabilities = declaration.wait_for(Option::is_some).await?.clone().unwrap_or_default();
        let mut changes = app.changes.subscribe(is_for(host));
        let mut only = None;
        let mut issued_at = None;
        loop {
            if issued_at.is_none_or(is_due) {
                intents.send(ToHost::Authority(app.keys.ca.issue_to(host)?)).await?;
                issued_at = Some(clock::now());
            }
            for mut desired in desired_of(app, host, &capabilities, only).await? {
                if !desired.goal.is_removal() {
                    secrets::tokens::attach_all(app, &mut desired.spec.secrets).await?;
                    desired.secret_values = secrets::values(app, &desired.spec.secrets).await?;
                }
                intents.send(ToHost::Desired(Box::new(desired))).await?;
            }

            only = loop {
                match clock::timeout(RENEWAL_CHECK, changes.next()).await {
                    Some(Change::Intent { session, .. }) => break Some(session),
                    None if !issued_at.is_some_and(is_due) => {}
                    _ => break None,
                }
            };
        }
    };
    let receive = async {
        let mut unsaved = UnsavedReports::default();
        while let Some(message) = reports.next().await {
            match message? {
                Ok(FromHost::Status(status)) => {
                    let earlier = declared.send_replace(Some(status.capabilities.clone()));
                    hosts::save_status(app, host, status).await?;
                    unsaved.retry(app, host).await?;
                    // A host reports every session that it has between its first two heartbeats.
                    if earlier.is_some() && unsaved.is_empty() {
                        restored::hold_unreported(&app.db, host).await?;
                    }
                }
                Ok(FromHost::Report(report)) => unsaved.save(app, host, report).await?,
                Err(message) => {
                    if let Some(capabilities) = message.part("/status/capabilities") {
                        declared.send_replace(Some(capabilities));
                    }
                    save_unreadable(app, host, &message).await?;
                }
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = send => ended,
        ended = receive => ended,
    }
}

/// One batch is received and parsed while the batch before it is being stored.
async fn receive_events(app: &App, host: HostId, link: &Link) -> Result<()> {
    let (mut answers, mut batches) =
        messages::<_, EventBatch, BatchStored>(link.open(Stream::Events).await?).split();
    let (parsed, mut unstored) = mpsc::channel(1);
    let parse = async move {
        while let (place, Some(batch)) = (parsed.reserve().await?, batches.next().await) {
            place.send(match batch? {
                Ok(batch) => {
                    app.metrics.events.add(batch.events.len() as u64, &[]);
                    Ok((batch.complete_until, ParsedBatch::parse(batch).await?))
                }
                Err(unreadable) => Err(unreadable),
            });
        }
        anyhow::Ok(())
    };
    let store = async {
        while let Some(batch) = unstored.recv().await {
            match batch {
                Ok((complete_until, batch)) => {
                    if let Some(time) = complete_until {
                        hosts::note_events_until(&app.db, host, time).await?;
                    }
                    ingest::ingest(&app.db, app.config.audit_quota, host, batch).await?;
                }
                Err(batch) => {
                    tracing::error!(%host, "cannot read a batch of events: {batch}");
                    trail::record_lost_batch(&app.db, host).await?;
                }
            }
            answers.send(BatchStored {}).await?;
        }
        Ok(())
    };
    tokio::try_join!(parse, store).map(drop)
}
