//! Answers the host, one request to a connection.

use std::{fs, sync::Arc, time::Duration};

use anyhow::Result;
use paddock_protocol::{
    Mebibytes,
    guest::{Frame, Link, Reply, Request, VSOCK_PORT},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::UnixListener,
    time::{sleep, timeout},
};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

use crate::{
    Machine, activity,
    auditd::{self, shortages},
    channels::Channels,
    clock, identity, pam, services, sys, trust, volumes,
    vsock::ShortWrites,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(20);

struct Agent {
    machine: Machine,
    channels: Arc<Channels>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn serve(machine: Machine) -> Result<()> {
    // A session that runs out of memory must stay reachable.
    sys::disable_oom_kill();
    sys::use_builtin_resolver();
    pam::limits::raise_own();
    shortages::start(matches!(machine, Machine::Virtual));
    let agent = Arc::new(Agent { machine, channels: Arc::default() });
    match &agent.machine {
        Machine::Virtual => {
            auditd::start()?;
            start_exec_hook();
            tokio::spawn(services::start_all());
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
            start_exec_hook();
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

/// Must come after auditd's start, so that the hook's thread is exempt from auditing as the agent is.
fn start_exec_hook() {
    if let Err(error) = trust::exec_hook::start() {
        eprintln!("{error:#}");
    }
}

impl Agent {
    fn spawn(self: &Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let agent = self.clone();
        // Connections break with every snapshot, and only the caller knows whether that matters.
        tokio::spawn(async move { agent.handle(stream).await.ok() });
    }

    async fn handle(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
        let (mut link, request) = timeout(REQUEST_TIMEOUT, Link::accept(stream)).await??;
        shortages::refresh();
        let reply = match request {
            Request::Attach(attach) => return self.channels.attach(link, *attach).await,
            Request::FollowAudit { offset } => return auditd::follow(link, offset).await,
            Request::Identify(identity) => {
                let applied = identity::apply(&identity, &self.machine);
                if applied.is_ok() && !identity.is_template {
                    services::start_dev_container().await;
                }
                applied.map(|()| Reply::Done)
            }
            Request::AdjustClock(time) => match self.machine {
                Machine::Virtual => clock::adjust(time).map(|()| Reply::Done),
                Machine::Container { .. } => Ok(Reply::Done),
            },
            Request::Sync => {
                tokio::task::spawn_blocking(volumes::sync).await?.map(|()| Reply::Done)
            }
            Request::Settle(limit) => {
                if matches!(self.machine, Machine::Virtual) {
                    let _ = timeout(limit, services::wait_until_started()).await;
                }
                Ok(Reply::Done)
            }
            Request::MeasureAudit => auditd::settled_length().await.map(Reply::Length),
            Request::MeasureMemory => {
                let info = rustix::system::sysinfo();
                Ok(Reply::FreeMemory(Mebibytes(
                    ((info.freeram * u64::from(info.mem_unit)) >> 20) as u32,
                )))
            }
            Request::IsBusy => {
                Ok(Reply::Busy(self.channels.were_used() || activity::has_user_processes()))
            }
            Request::Jobs { prefix, signal } => Ok(self.channels.jobs.summarize(&prefix, signal)),
            Request::PowerOff => {
                let _ = link.send(Frame::Reply(Reply::Done)).await;
                std::process::exit(0)
            }
        };
        let reply = reply.unwrap_or_else(|error| Reply::Refused(format!("{error:#}")));
        Ok(link.send(Frame::Reply(reply)).await?)
    }
}
