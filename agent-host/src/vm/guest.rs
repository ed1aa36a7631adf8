//! Talking to a VM's guest agent.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream::FuturesUnordered};
use paddock_protocol::guest::{Feature, Hello, Link, Reply, Request};
use tokio::{
    net::UnixStream,
    sync::watch,
    time::{sleep, timeout},
};

use super::vmm::Vmm;
use crate::{platform::deadlines::Deadlines, storage::Folder};

#[derive(Clone)]
pub struct Guest {
    pub(super) vmm: Arc<dyn Vmm>,
    pub(super) folder: Folder,
    pub deadlines: Deadlines,
    /// The VMM's process id.
    pub pid: i32,
    pub(super) resets: watch::Sender<()>,
}

impl Guest {
    /// Changes after each snapshot. The guest has then dropped all connections, but Firecracker
    /// leaves the host's ends open.
    pub fn resets(&self) -> watch::Receiver<()> {
        self.resets.subscribe()
    }

    /// One attempt at a connection whose bytes are for someone else.
    pub async fn connect(&self) -> Result<UnixStream> {
        self.deadlines.within(3.0, "the guest did not answer", self.vmm.connect(&self.folder)).await
    }

    /// Tries until the agent greets us. The caller sets the deadline.
    pub async fn link(&self) -> Link<UnixStream> {
        self.handshake().await.0
    }

    /// The first connection after a restore is often reset or hangs. A connection may also be
    /// merely slow, so the next attempt starts without cancelling the last.
    pub(super) async fn handshake(&self) -> (Link<UnixStream>, Hello) {
        let attempt =
            async || anyhow::Ok(Link::handshake(self.vmm.connect(&self.folder).await?).await?);
        let mut attempts = FuturesUnordered::new();
        let mut hedge_after = 0.003;
        let mut pause = 0.001;
        loop {
            attempts.push(timeout(self.deadlines.seconds(2.0), attempt()));
            match timeout(self.deadlines.seconds(hedge_after), attempts.next()).await {
                Ok(Some(Ok(Ok(greeted)))) => return greeted,
                Ok(_) => {
                    sleep(self.deadlines.seconds(pause)).await;
                    pause = f64::min(pause * 1.5, 0.05);
                }
                Err(_) => hedge_after = f64::min(hedge_after * 2.0, 1.0),
            }
        }
    }

    /// Makes a request that is safe to repeat. The request is built anew for each attempt, as it
    /// may hold the time.
    pub async fn call(&self, request: impl Fn() -> Request) -> Result<Reply> {
        self.exchange(request).await.map(|(_, reply)| reply)
    }

    /// Like [`Self::call`], and also returns the agent's greeting.
    pub(super) async fn exchange(&self, request: impl Fn() -> Request) -> Result<(Hello, Reply)> {
        loop {
            let (mut link, hello) = self.handshake().await;
            match link.call(request()).await {
                Ok(Reply::Refused(reason) | Reply::Missing(reason)) => {
                    bail!("the guest says: {reason}")
                }
                Ok(reply) => return Ok((hello, reply)),
                Err(error) => match Feature::missing_in(&error) {
                    Some(missing) => bail!("the guest's agent is too old to {missing}"),
                    None => sleep(self.deadlines.seconds(0.02)).await,
                },
            }
        }
    }
}
