//! Hosts that speak the real link and run nothing. They report each intent as carried out.

use std::{convert::Infallible, env, fs, time::Duration};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use chrono::Utc;
use futures_util::{SinkExt, StreamExt, future::try_join_all};
use http::{Request, Response, header};
use http_body_util::Empty;
use hyper::{body::Incoming, server::conn::http2, service::service_fn, upgrade::Upgraded};
use hyper_util::rt::{TokioExecutor, TokioIo};
use paddock_protocol::{
    HostId, Mebibytes, Resources, SessionId, SpoolId,
    api::{EnrolHost, ExpiringToken},
    event::Source,
    host_link::{
        self, BatchStored, Capabilities, EventBatch, FromHost, Goal, HostEvent, HostStatus,
        Messages, Observed, Report, Stream, ToHost, messages,
    },
};
use serde_json::{json, value::to_raw_value};

/// While this file holds a session's id, the hosts ship that session's events as fast as the server takes them.
pub const FLOOD_FILE: &str = "flooded";

const BATCH_BYTES: usize = 2 << 20;
const HEARTBEAT: Duration = Duration::from_secs(10);

#[tokio::main(flavor = "current_thread")]
pub async fn run(hosts: usize) -> Result<()> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    try_join_all((0..hosts).map(|index| host(&client, index))).await.map(drop)
}

async fn host(client: &reqwest::Client, index: usize) -> Result<()> {
    let url = env::var("PADDOCK_URL")?;
    let secret = format!("{index:064}");
    let asked =
        client.post(format!("{url}/v1/enrolment-tokens")).bearer_auth(env::var("PADDOCK_TOKEN")?);
    let ExpiringToken { token, .. } = asked.send().await?.json().await?;
    let host = EnrolHost {
        id: HostId::generate(),
        name: format!("host-{index}").parse()?,
        secret: secret.clone(),
    };
    client
        .post(format!("{url}/v1/hosts"))
        .bearer_auth(token)
        .json(&host)
        .send()
        .await?
        .error_for_status()?;
    let link =
        client.get(url + host_link::PATH).bearer_auth(secret).header(header::CONNECTION, "upgrade");
    let link = link.header(header::UPGRADE, host_link::VERSIONS[0]).send().await?.upgrade().await?;
    let answer = service_fn(async |request| {
        tokio::spawn(serve(request));
        Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new()))
    });
    http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(link), answer).await?;
    bail!("the server has ended the link of {}", host.name)
}

async fn serve(request: Request<Incoming>) -> Result<()> {
    let stream: Stream =
        serde_json::from_slice(request.headers()[host_link::STREAM_HEADER].as_bytes())?;
    let connection = TokioIo::new(hyper::upgrade::on(request).await?);
    match stream {
        Stream::Control => obey(messages(connection)).await,
        Stream::Events => ship(messages(connection)).await,
        _ => Ok(()),
    }
}

/// Floods for as long as [`FLOOD_FILE`] exists. Like a real host, this one says nothing of a spool that has long
/// been idle.
async fn ship(mut server: Messages<TokioIo<Upgraded>, BatchStored, EventBatch>) -> Result<()> {
    loop {
        let Some(session) =
            fs::read_to_string(FLOOD_FILE).ok().and_then(|id| id.trim().parse().ok())
        else {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        server.send(full_batch(session)?).await?;
        server.next().await.transpose()?.context("the server left")??;
    }
}

fn full_batch(session: SessionId) -> Result<EventBatch> {
    let detail = json!({
        "kind": "http", "destination": "api.origin.test", "port": 443, "method": "GET", "path": "/",
        "status": 200, "verdict": "allowed", "rule": "api.origin.test", "secrets": [],
    });
    let detail = serde_json::from_value(detail)?;
    let event = to_raw_value(&HostEvent {
        session,
        time: Utc::now(),
        source: Source::Host,
        detail,
        mark: None,
    })?;
    let ends = (event.get().len()..BATCH_BYTES).step_by(event.get().len());
    let events = ends.map(|end| (end as i64, event.clone())).collect();
    Ok(EventBatch { spool: SpoolId::generate(), events, complete_until: None })
}

async fn obey(mut server: Messages<TokioIo<Upgraded>, ToHost, FromHost>) -> Result<()> {
    let status = HostStatus {
        machine: String::new(),
        store: None,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        vmm: "simulated".to_owned(),
        capacity: Resources { cpus: 1024, memory: Mebibytes::gib(512), disk: Mebibytes::gib(4096) },
        labels: serde_json::from_value(json!({"simulated": "yes"}))?,
        built_ins: vec!["base".to_owned()],
        kind: "simulated".to_owned(),
        capabilities: Capabilities::current(),
    };
    let mut heartbeat = tokio::time::interval(HEARTBEAT);
    let mut seq = 0;
    loop {
        let desired = tokio::select! {
            _ = heartbeat.tick() => {
                server.send(FromHost::Status(status.clone())).await?;
                continue;
            }
            message = server.next() => match message.transpose()?.transpose()? {
                Some(ToHost::Desired(desired)) => desired,
                Some(ToHost::Authority(_)) => continue,
                None => return Ok(()),
            },
        };
        let state = match desired.goal {
            Goal::Running => Observed::Running,
            Goal::Paused => Observed::Paused,
            Goal::Stopped => Observed::Stopped,
            Goal::Deleted => Observed::Deleted,
            Goal::Released => Observed::Released,
        };
        seq += 1;
        let session = desired.session;
        let revision = desired.revision;
        let report = Report {
            approvals: None,
            asleep_since: None,
            session,
            revision,
            seq,
            state,
            has_run: true,
            is_held: false,
            cutoff: None,
            outcomes: Vec::new(),
            detail: None,
            disk_used: None,
        };
        server.send(FromHost::Report(report)).await?;
    }
}
