//! Hosts that speak the real link and run nothing. They report each intent as carried out.

use std::{convert::Infallible, env, time::Duration};

use anyhow::{Result, bail};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, future::try_join_all};
use http::{Request, Response, header};
use http_body_util::Empty;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use paddock_protocol::{
    HostId, Mebibytes, Resources,
    api::{EnrolHost, ExpiringToken},
    host_link::{
        self, Capabilities, FromHost, Goal, HostStatus, Observed, Report, Stream, ToHost, messages,
    },
};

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
    let mut server =
        messages::<_, ToHost, FromHost>(TokioIo::new(hyper::upgrade::on(request).await?));
    let status = HostStatus {
        machine: String::new(),
        store: None,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        vmm: "simulated".to_owned(),
        capacity: Resources { cpus: 1024, memory: Mebibytes::gib(512), disk: Mebibytes::gib(4096) },
        labels: Default::default(),
        built_ins: vec!["base".to_owned()],
        kind: "simulated".to_owned(),
        capabilities: Capabilities::current(),
    };
    let mut heartbeat = tokio::time::interval(HEARTBEAT);
    let mut seq = 0;
    loop {
        let desired = tokio::select! {
            _ = heartbeat.tick(), if stream == Stream::Control => {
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
