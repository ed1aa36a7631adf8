//! Answers the host, one request to a connection.

use std::{fs, sync::Arc, time::Duration};

use anyhow::Result;
use paddock_protocol::guest::{Frame, Link, Reply, Request, VSOCK_PORT};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::UnixListener,
    time::{sleep, timeout},
};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

use crate::{
    Machine, activity, auditd, channels::Channels, identity, services, sys, trust, volumes,
    vsock::ShortWrites,
};

const REQUEST_DEADLINE: Duration = Duration::from_secs(120);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(20);

struct Agent {
    machine: Machine,
    channels: Arc<Channels>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn serve(machine: Machine) -> Result<()> {
    // A session that runs out of memory must stay reachable. Containers may not allow this.
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");
    sys::use_builtin_resolver();
    let agent = Arc::new(Agent { machine, channels: Arc::default() });
    match &agent.machine {
        Machine::Virtual => {
            auditd::start()?;
            watch_launches();
            tokio::spawn(services::start());
            let listener = VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, VSOCK_PORT))?;
            loop {
                match listener.accept().await {
                    Ok((stream, peer)) if peer.cid() == VMADDR_CID_HOST => {
                        agent.spawn(ShortWrites(stream));
                    }
                    Ok(_) => {}
                    Err(_) => sleep(ACCEPT_BACKOFF).await,
                }
            }
        }
        Machine::Container { socket } => {
            watch_launches();
            let _ = fs::remove_file(socket);
            let listener = UnixListener::bind(socket)?;
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => agent.spawn(stream),
                    Err(_) => sleep(ACCEPT_BACKOFF).await,
                }
            }
        }
    }
}

/// Comes after auditd's start, so that the thread is exempt from auditing as the agent is.
fn watch_launches() {
    if let Err(error) = trust::launches::watch() {
        eprintln!("{error:#}");
    }
}

impl Agent {
    fn spawn(self: &Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let agent = self.clone();
        // Connections break with every snapshot, and the caller knows better what that means.
        tokio::spawn(async move { agent.answer(stream).await.ok() });
    }

    async fn answer(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
        let (mut link, request) = timeout(REQUEST_DEADLINE, Link::accept(stream)).await??;
        let reply = match request {
            Request::Attach(attach) => return self.channels.attach(link, *attach).await,
            Request::FollowAudit { offset } => return auditd::follow(link, offset).await,
            Request::Identify(identity) => {
                identity::assume(&identity, &self.machine).map(|()| Reply::Done)
            }
            Request::Sync => {
                tokio::task::spawn_blocking(volumes::sync).await?.map(|()| Reply::Done)
            }
            Request::Settle(patience) => {
                if matches!(self.machine, Machine::Virtual) {
                    let _ = timeout(patience, services::started()).await;
                }
                Ok(Reply::Done)
            }
            Request::MeasureAudit => auditd::settled_length().await.map(Reply::Length),
            Request::IsBusy => Ok(Reply::Busy(self.channels.were_used() || activity::has_jobs())),
            Request::Jobs { prefix, signal } => Ok(self.channels.jobs.supervise(&prefix, signal)),
            Request::PowerOff => {
                let _ = link.send(Frame::Reply(Reply::Done)).await;
                std::process::exit(0)
            }
        };
        let reply = reply.unwrap_or_else(|error| Reply::Refused(format!("{error:#}")));
        Ok(link.send(Frame::Reply(reply)).await?)
    }
}
