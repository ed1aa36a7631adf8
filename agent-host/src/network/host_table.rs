//! Keeps the host's nftables table in place. Reloading a machine's firewall usually flushes every
//! table.

use std::{convert::Infallible, os::fd::OwnedFd, time::Duration};

use anyhow::{Context, Result};
use rustix::{
    io::Errno,
    net::{
        AddressFamily, SocketFlags, SocketType,
        netlink::{self, SocketAddrNetlink},
    },
};
use tokio::{io::unix::AsyncFd, time::sleep};

use super::firewall::{self, EgressGuard};
use crate::platform::{
    programs::{command, run},
    sys,
};

/// The kernel tells this netlink group of every change to a ruleset.
const NFNLGRP_NFTABLES: u32 = 7;
/// The pause between checks, for a machine whose other tables change all the time.
const PAUSE: Duration = Duration::from_millis(200);

pub struct HostTable {
    guard: EgressGuard,
    /// How `nft` lists the table while the table is intact.
    listing: String,
    changes: AsyncFd<OwnedFd>,
}

impl HostTable {
    pub async fn load(guard: EgressGuard) -> Result<Self> {
        let changes = subscribe().context("cannot watch the host's firewall")?;
        firewall::guard_egress(&guard).await?;
        Ok(Self { guard, listing: list().await?, changes })
    }

    pub async fn keep_loaded(self) -> Infallible {
        loop {
            self.until_changed().await;
            while let Err(error) = self.repair().await {
                tracing::error!("{error:#}");
                sleep(10 * PAUSE).await;
            }
            sleep(PAUSE).await;
        }
    }

    async fn repair(&self) -> Result<()> {
        if list().await.is_ok_and(|listing| listing == self.listing) {
            return Ok(());
        }
        tracing::warn!("the host's firewall table was changed or removed, and is loaded again");
        firewall::guard_egress(&self.guard).await
    }

    async fn until_changed(&self) {
        let Ok(mut ready) = self.changes.readable().await else { return };
        // The messages' content does not matter, so neither does an overflow.
        while let Ok(_) | Err(Errno::NOBUFS) = rustix::io::read(&self.changes, &mut [0; 64][..]) {}
        ready.clear_ready();
    }
}

async fn list() -> Result<String> {
    run(command("nft").args(["list", "table", "inet", firewall::TABLE])).await
}

fn subscribe() -> Result<AsyncFd<OwnedFd>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        flags,
        Some(netlink::NETFILTER),
    )?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (NFNLGRP_NFTABLES - 1)))?;
    Ok(sys::readable(socket)?)
}
