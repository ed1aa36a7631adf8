//! The scripted host's end of the link: an upgrade, and then HTTP/2 with the host as the server.

use std::{collections::HashSet, convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::{Method, Request, Response, StatusCode};
use http_body_util::Empty;
use hyper::{body::Incoming, server::conn::http2, service::service_fn, upgrade::Upgraded};
use hyper_util::rt::{TokioExecutor, TokioIo};
use paddock_protocol::{
    SpoolId,
    host_link::{
        BatchStored, EventBatch, FromHost, Observed, PATH, STREAM_HEADER, Stream, ToHost, VERSIONS,
        chunks, messages,
    },
};
use serde_json::value::to_raw_value;
use tokio::time::{interval, timeout};
use uuid::Uuid;

use super::Host;
use crate::{platform::clock, tests::harness::Client};

/// A real host says each second that it has shipped every event. Runs wait for that word as they end.
const EVENTS_INTERVAL: Duration = Duration::from_millis(200);
const HEARTBEAT: Duration = Duration::from_secs(5);

type Io = TokioIo<Upgraded>;

/// Ends when the server refuses the host.
pub async fn keep_dialling(host: Host, client: Client) {
    let mut changes = host.state.subscribe();
    loop {
        drop(changes.wait_for(|state| state.is_connected).await);
        tokio::select! {
            is_welcome = dial(&host, &client) => if !is_welcome { return },
            _ = changes.wait_for(|state| !state.is_connected) => {}
        }
    }
}

/// Serves one link to its end. While the server is stopped, the connection waits in its backlog.
async fn dial(host: &Host, client: &Client) -> bool {
    let request = client.request(Method::GET, PATH);
    let request = request.header("connection", "upgrade").header("upgrade", VERSIONS.join(", "));
    let Ok(response) = request.send().await else { return true };
    if response.status().is_client_error() {
        return false;
    }
    if let Ok(connection) = response.upgrade().await {
        let host = host.clone();
        let service = service_fn(move |request| open(host.clone(), request));
        let server = http2::Builder::new(TokioExecutor::new());
        let _ = server.serve_connection(TokioIo::new(connection), service).await;
    }
    true
}

async fn open(
    host: Host,
    request: Request<Incoming>,
) -> Result<Response<Empty<Bytes>>, Infallible> {
    let stream = serde_json::from_slice(request.headers()[STREAM_HEADER].as_bytes()).unwrap();
    let mut response = Response::new(Empty::new());
    if let Stream::Guest(session) = stream
        && host.state.borrow().vms.get(&session).and_then(|vm| vm.state())
            != Some(Observed::Running)
    {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        return Ok(response);
    }
    if let Stream::RemoveSnapshot(id) = stream {
        host.change(|state| state.inventory.retain(|stored| stored.id != id.0));
    }
    // A stream fails only when the server has gone, which tests bring about on purpose.
    tokio::spawn(async move {
        serve(&host, stream, TokioIo::new(hyper::upgrade::on(request).await?)).await
    });
    Ok(response)
}

async fn serve(host: &Host, stream: Stream, io: Io) -> Result<()> {
    match stream {
        Stream::Control => control(host, io).await,
        Stream::Events => ship_events(host, io).await,
        Stream::Guest(session) => {
            let guest = host.state.borrow().vms[&session].guest.clone();
            Ok(guest.serve(io).await?)
        }
        Stream::Intent(session) => {
            let intent = host.state.borrow().vms[&session].intent.clone();
            Ok(messages::<_, (), _>(io).send(intent).await?)
        }
        Stream::Inventory => {
            let inventory = host.state.borrow().inventory.clone();
            Ok(messages::<_, (), _>(io).send(inventory).await?)
        }
        Stream::Export(snapshot) => {
            let mut pack = chunks(io);
            pack.send(Bytes::from(snapshot.to_string())).await?;
            pack.send(Bytes::new()).await?;
            pack.next().await;
            Ok(())
        }
        Stream::Import { .. } => {
            let mut pack = chunks(io);
            while !pack.next().await.context("the pack broke off")??.is_empty() {}
            pack.send(Bytes::new()).await?;
            pack.next().await;
            Ok(())
        }
        Stream::Marks | Stream::Usage(_) | Stream::RemoveSnapshot(_) | Stream::RemoveVolume(_) => {
            Ok(())
        }
    }
}

async fn control(host: &Host, io: Io) -> Result<()> {
    let mut link = messages::<_, ToHost, FromHost>(io);
    let mut changes = host.state.subscribe();
    let status = FromHost::Status(host.state.borrow().status.clone());
    link.send(status.clone()).await?;
    // Its first tick is at once, so every session is reported between the first two heartbeats.
    let mut heartbeat = interval(HEARTBEAT);
    let mut sent = HashSet::new();
    loop {
        let reports = {
            let state = changes.borrow_and_update();
            let of_vms = state.vms.values().filter_map(|vm| vm.report.as_ref());
            Vec::from_iter(state.extra_reports.iter().chain(of_vms).cloned())
        };
        for report in reports {
            if sent.insert((report.session, report.seq)) {
                link.send(FromHost::Report(report)).await?;
            }
        }
        tokio::select! {
            message = link.next() => match message.context("the link has ended")??.unwrap() {
                ToHost::Desired(intent) => host.accept(*intent),
                ToHost::Authority(authority) => host.change(|state| state.authority = Some(authority)),
            },
            _ = heartbeat.tick() => link.send(status.clone()).await?,
            _ = changes.changed() => {}
        }
    }
}

/// Each link ships the spool from its start, and leaves it to the server to drop repeats.
async fn ship_events(host: &Host, io: Io) -> Result<()> {
    let mut link = messages::<_, BatchStored, EventBatch>(io);
    let mut changes = host.state.subscribe();
    let mut shipped = 0;
    loop {
        let unshipped = {
            let state = changes.wait_for(|state| !state.withholds_events).await?;
            let events = state.events.iter().map(|event| to_raw_value(event).unwrap());
            Vec::from_iter((1..).zip(events).skip(shipped))
        };
        shipped += unshipped.len();
        let complete_until = unshipped.is_empty().then(clock::now);
        link.send(EventBatch { spool: SpoolId(Uuid::nil()), events: unshipped, complete_until })
            .await?;
        link.next().await.context("the link has ended")??.unwrap();
        if complete_until.is_some() {
            let _ = timeout(EVENTS_INTERVAL, changes.changed()).await;
        }
    }
}
