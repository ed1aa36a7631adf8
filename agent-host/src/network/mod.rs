//! A VM's network: a namespace that holds its tap and nothing else.
//!
//! There is no uplink, so nothing can be forwarded. The only way out is through sockets that the
//! supervisor opens in the namespace and hands to the egress process. The namespace has no name,
//! and ends with its last VM or socket, so it cannot leak.

pub(crate) mod firewall;
pub(crate) mod host_table;
pub(crate) mod nflog;

use std::{
    fs::{self, File},
    net::{SocketAddrV4, TcpListener, UdpSocket},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use paddock_protocol::guest::{GATEWAY, GATEWAY_V6};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::platform::{
    process::Process,
    programs::{Started, command},
    sys, threads,
};

pub const TAP: &str = "tap0";
/// Fixed, so that the neighbour cache in a snapshot stays right.
const TAP_MAC: &str = "06:00:00:00:00:01";
const DNS_PORT: u16 = 53;
const PROXY_PORT: u16 = 3128;
const SETUP_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(crate) struct Namespace(Arc<File>);

/// What the egress process needs of a namespace.
pub(crate) struct Sockets {
    pub proxy: OwnedFd,
    pub dns_udp: OwnedFd,
    pub dns_tcp: OwnedFd,
    pub rejections: OwnedFd,
}

impl Namespace {
    /// `add_tap` is the line for `ip -batch` that creates [`TAP`].
    pub async fn create(add_tap: &str) -> Result<Self> {
        // The thread ends with the work, so no other code ever runs in the wrong namespace.
        let namespace = threads::run(async {
            sys::unshare_network().context("cannot create a network namespace")?;
            // A refusal must be instant every time, and the kernel would send only one ICMP error a
            // second.
            fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0")?;
            let _ = fs::write("/proc/sys/net/ipv6/icmp/ratemask", "\n");
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0");
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/accept_ra", "0");
            anyhow::Ok(Self(Arc::new(File::open("/proc/thread-self/ns/net")?)))
        })
        .await??;
        let mut script = format!(
            "{add_tap}\n\
             link set {TAP} address {TAP_MAC} up\n\
             link set lo up\n\
             address add {GATEWAY}/30 dev {TAP}\n"
        );
        if fs::exists("/proc/sys/net/ipv6")? {
            script.push_str(&format!("address add {GATEWAY_V6}/64 dev {TAP}\n"));
        }
        let (ip, nft) = namespace
            .enter(|| Ok((Started::new(command("ip").args(["-batch", "-"]))?, firewall::nft()?)))
            .await?;
        let rules = firewall::for_vm()?;
        tokio::try_join!(
            ip.finish(script.as_bytes(), SETUP_TIMEOUT),
            nft.finish(&rules, SETUP_TIMEOUT)
        )?;
        Ok(namespace)
    }

    pub fn of(process: &Process) -> Result<Self> {
        Ok(Self(Arc::new(File::open(format!("/proc/{}/ns/net", process.pid()))?)))
    }

    /// Tells this namespace from every other that exists.
    pub fn id(&self) -> Result<u64> {
        Ok(self.0.metadata()?.ino())
    }

    /// Runs `work` in the namespace. The sockets and processes that `work` creates stay there.
    pub async fn enter<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let namespace = self.0.clone();
        threads::run(async move {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        })
        .await?
    }

    pub async fn listen(&self) -> Result<Sockets> {
        let at = |port| SocketAddrV4::new(GATEWAY, port);
        self.enter(move || {
            let proxy = TcpListener::bind(at(PROXY_PORT))?;
            // Package managers open hundreds of connections at once.
            rustix::net::listen(&proxy, 1024)?;
            Ok(Sockets {
                proxy: proxy.into(),
                dns_udp: UdpSocket::bind(at(DNS_PORT))?.into(),
                dns_tcp: TcpListener::bind(at(DNS_PORT))?.into(),
                rejections: nflog::subscribe(firewall::LOG_GROUP)?,
            })
        })
        .await
        .context("cannot listen in the VM's network")
    }
}
