//! The control loop: intents come in, and reports and heartbeats go out.
//!
//! Every session depends on this loop, so it touches only memory.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{SinkExt, StreamExt};
use paddock_protocol::host_link::{FromHost, HostStatus, ToHost, Unreadable, messages};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{lock, sessions::Sessions};

pub const HEARTBEAT: Duration = Duration::from_secs(10);

/// Returns when the stream ends.
pub async fn run(
    sessions: &Arc<Sessions>,
    status: &HostStatus,
    server: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<()> {
    let (mut outgoing, mut incoming) = messages::<_, ToHost, FromHost>(server).split();
    let receive = async {
        while let Some(message) = incoming.next().await {
            dispatch(sessions, message?);
        }
        Ok(())
    };
    let send = async {
        let mut heartbeat = tokio::time::interval(HEARTBEAT);
        let mut last_sent = 0;
        loop {
            tokio::select! {
                biased;
                _ = heartbeat.tick() => {
                    let built_ins = sessions.host.templates.ready();
                    let store = lock(&sessions.host.store_usage).clone();
                    let status = HostStatus { built_ins, store, ..status.clone() };
                    outgoing.send(FromHost::Status(status)).await?;
                }
                reports = sessions.host.reports.after(last_sent) => for report in reports {
                    last_sent = report.seq;
                    outgoing.send(FromHost::Report(report)).await?;
                },
            }
        }
    };
    tokio::select! {
        result = receive => result,
        result = send => result,
    }
}

fn dispatch(sessions: &Arc<Sessions>, message: Result<ToHost, Unreadable>) {
    match message {
        Ok(ToHost::Authority(authority)) => sessions.host.egress.set_authority(authority),
        Ok(ToHost::Desired(desired)) => sessions.apply(*desired),
        Err(unreadable) => match unreadable.as_intent(|session| sessions.intent(session)) {
            Some(faulty) => sessions.apply(faulty),
            // The parser's error is not logged, since it could quote the CA's key.
            None => tracing::error!("cannot read a server's message. Upgrade this host"),
        },
    }
}
