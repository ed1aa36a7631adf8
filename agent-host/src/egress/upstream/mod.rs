//! Dials a destination that policy has allowed.

mod guard;
mod tunnel;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use hickory_resolver::{
    Hosts, TokioResolver,
    config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig},
    net::runtime::TokioRuntimeProvider,
    proto::{
        op::ResponseCode,
        rr::{RData, RecordType},
    },
};
use paddock_protocol::policy::{Destination, Hostname};
use paddock_trust::address::{has_only_ipv6, is_local};
use percent_encoding::percent_decode_str;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use tokio::{io::BufReader, net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{error::ProxyError, rules::Rules, settings::Settings, sockets::tune};
use crate::config;

const MAX_ADDRESSES: usize = 4;
/// TLS by itself would make a system call for each record.
const READ_BYTES: usize = 64 * 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub type SecureStream = TlsStream<BufReader<TcpStream>>;

pub struct Upstream {
    resolver: TokioResolver,
    network: config::Egress,
    proxy: Option<SocketAddr>,
    tls: Arc<ClientConfig>,
}

pub struct Dialled {
    pub stream: TcpStream,
    /// Where the stream leads. Through the operator's proxy, the peer may be any address of the
    /// name.
    pub addresses: Vec<IpAddr>,
    /// The stream leads to the operator's proxy, and is no tunnel. Each request must name its host
    /// in full, and have the [`Upstream::proxy_login`].
    pub is_proxy: bool,
}

/// Loads the CAs, which must happen before the process is confined.
pub fn trusted_roots(operators_cas: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.add_parsable_certificates(
        CertificateDer::pem_slice_iter(operators_cas.as_bytes()).flatten(),
    );
    roots
}

impl Upstream {
    pub fn new(settings: &Settings, roots: RootCertStore) -> Result<Self> {
        let servers = settings.network.resolvers.iter().copied().map(NameServerConfig::udp_and_tcp);
        let config = ResolverConfig::from_name_servers(servers.collect());
        let mut builder =
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let options = builder.options_mut();
        // Some large sites refuse the IPv6 ranges of hosting companies.
        options.ip_strategy = match has_only_ipv6() {
            true => LookupIpStrategy::Ipv6thenIpv4,
            false => LookupIpStrategy::Ipv4thenIpv6,
        };
        // A stateless firewall, such as Hetzner's, lets answers in only to the system's range of ports.
        options.os_port_selection = true;
        options.negative_max_ttl = Some(Duration::from_secs(5));
        options.use_hosts_file = ResolveHosts::Never;
        let mut resolver = builder.build()?;
        let mut hosts = Hosts::default();
        hosts.read_hosts_conf(settings.hosts.as_bytes())?;
        resolver.set_hosts(Arc::new(hosts));
        let tls = ClientConfig::builder_with_provider(super::ciphers::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self {
            resolver,
            network: settings.network.clone(),
            proxy: settings.proxy,
            tls: Arc::new(tls),
        })
    }

    /// With `is_plain_http`, a proxy is not asked for a tunnel, which most allow only for TLS.
    pub async fn dial(
        &self,
        rules: &Rules,
        destination: &Destination,
        port: u16,
        is_plain_http: bool,
    ) -> Result<Dialled, ProxyError> {
        let is_direct = self.network.no_proxy.iter().any(|rule| rule.covers(destination));
        let Some(proxy) = self.proxy.filter(|_| !is_direct) else {
            return self.dial_directly(rules, destination, port).await;
        };
        // Behind a proxy, outside names often do not resolve here. The names that do resolve must
        // pass the guard.
        let addresses = match destination {
            Destination::Address(address) => vec![*address],
            Destination::Name(name) => self.resolve(&format!("{name}.")).await.unwrap_or_default(),
        };
        addresses.iter().try_for_each(|address| self.check(rules, *address, port))?;
        let open = async {
            let mut stream = TcpStream::connect(proxy).await?;
            tune(&stream);
            if !is_plain_http {
                tunnel::open(&mut stream, &format!("{destination}:{port}"), self.proxy_login())
                    .await?;
            }
            anyhow::Ok(Dialled { stream, addresses, is_proxy: is_plain_http })
        };
        let opened =
            timeout(3 * CONNECT_TIMEOUT, open).await.unwrap_or_else(|late| Err(late.into()));
        opened.map_err(|error| ProxyError::Failed(format!("the operator's proxy failed: {error}")))
    }

    /// `None` if the destination is an address, or cannot be resolved here.
    pub async fn addresses_of(&self, destination: &Destination) -> Option<Vec<IpAddr>> {
        let Destination::Name(name) = destination else { return None };
        self.resolve(&format!("{name}.")).await.ok()
    }

    /// A name's records of one type, without the aliases that led to them.
    pub async fn records(
        &self,
        name: &Hostname,
        kind: RecordType,
    ) -> Result<Vec<RData>, ResponseCode> {
        match self.resolver.lookup(format!("{name}."), kind).await {
            Ok(found) => {
                let records = found.answers().iter().filter(|record| record.record_type() == kind);
                Ok(records.map(|record| record.data.clone()).collect())
            }
            // Not `NXDomain`, which a guest could remember for the name's made-up address too.
            Err(error) if error.is_no_records_found() => Ok(Vec::new()),
            Err(_) => Err(ResponseCode::ServFail),
        }
    }

    /// Starts TLS, and verifies the destination's certificate.
    pub async fn secure(
        &self,
        stream: TcpStream,
        destination: &Destination,
        protocols: &[&[u8]],
    ) -> Result<SecureStream, ProxyError> {
        let name = ServerName::try_from(destination.to_string())
            .map_err(|error| ProxyError::Tls(error.to_string()))?;
        let connector = TlsConnector::from(self.tls.clone());
        let protocols = protocols.iter().map(|name| name.to_vec()).collect();
        let handshake = connector
            .with_alpn(protocols)
            .connect(name, BufReader::with_capacity(READ_BYTES, stream));
        match timeout(3 * CONNECT_TIMEOUT, handshake).await {
            Ok(secured) => secured.map_err(|error| ProxyError::Tls(error.to_string())),
            Err(_) => Err(ProxyError::Failed("it did not finish its TLS handshake".to_owned())),
        }
    }

    fn check(&self, rules: &Rules, address: IpAddr, port: u16) -> Result<(), ProxyError> {
        rules.check_addresses(&[address], port)?;
        guard::check(address, &self.network, rules.spec.team.as_ref(), is_local)
            .map_err(ProxyError::Refused)
    }

    pub fn proxy_login(&self) -> Option<String> {
        let url = self.network.proxy.as_ref().filter(|url| !url.username().is_empty())?;
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        Some(format!(
            "Basic {}",
            BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<u8>>())
        ))
    }

    async fn dial_directly(
        &self,
        rules: &Rules,
        destination: &Destination,
        port: u16,
    ) -> Result<Dialled, ProxyError> {
        let name = match destination {
            Destination::Address(address) => return self.dial_any(rules, &[*address], port).await,
            // With the final dot, no search domain can change the name.
            Destination::Name(name) => format!("{name}."),
        };
        let addresses = self.resolve(&name).await?;
        let failure = match self.dial_any(rules, &addresses, port).await {
            Err(failure @ ProxyError::Failed(_)) => failure,
            done => return done,
        };
        // The name may have moved since the lookup was cached.
        for kind in [RecordType::A, RecordType::AAAA] {
            self.resolver.clear_lookup_cache(name.as_str(), kind);
        }
        match self.resolve(&name).await {
            Ok(fresh) if fresh != addresses => self.dial_any(rules, &fresh, port).await,
            _ => Err(failure),
        }
    }

    async fn resolve(&self, name: &str) -> Result<Vec<IpAddr>, ProxyError> {
        match self.resolver.lookup_ip(name).await {
            Ok(found) => Ok(found.iter().take(MAX_ADDRESSES).collect()),
            Err(error) if error.is_no_records_found() => {
                Err(ProxyError::Failed("the name does not exist".into()))
            }
            Err(error) => Err(ProxyError::Failed(format!("the name cannot be resolved: {error}"))),
        }
    }

    /// The address that was checked is the address that is dialled, so a name cannot change in
    /// between.
    async fn dial_any(
        &self,
        rules: &Rules,
        addresses: &[IpAddr],
        port: u16,
    ) -> Result<Dialled, ProxyError> {
        let mut refusal = None;
        let mut failure = None;
        for &address in addresses {
            if let Err(error) = self.check(rules, address, port) {
                refusal = Some(error);
                continue;
            }
            let address = SocketAddr::new(address.to_canonical(), port);
            match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => {
                    tune(&stream);
                    return Ok(Dialled { stream, addresses: vec![address.ip()], is_proxy: false });
                }
                Ok(Err(error)) => failure = Some(ProxyError::Failed(format!("{address}: {error}"))),
                Err(_) => failure = Some(ProxyError::Failed(format!("{address} did not answer"))),
            }
        }
        Err(failure
            .or(refusal)
            .unwrap_or_else(|| ProxyError::Failed("the name has no address".into())))
    }
}
