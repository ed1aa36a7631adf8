//! Requests that the server makes to addresses that users choose. These requests obey the same guard as
//! egress.

use std::{
    error::Error as _,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use paddock_trust::address::{is_local, is_special};
use reqwest::{
    Client, ClientBuilder,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};
use url::{Host, Url};

use crate::error::Result;

const IO_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Guard(Arc<[IpNet]>);

impl Guard {
    pub fn new(permitted: &[IpNet]) -> Self {
        Self(permitted.into())
    }

    /// Builds a client that follows no redirect. Each URL must still pass [`Self::check_url`].
    pub fn client(&self) -> ClientBuilder {
        Client::builder()
            .no_proxy()
            .dns_resolver(self.clone())
            .redirect(redirect::Policy::none())
            .user_agent("paddock")
            .connect_timeout(IO_TIMEOUT)
            .read_timeout(IO_TIMEOUT)
    }

    fn check(&self, address: IpAddr) -> Result<(), String> {
        let is_permitted = self.0.iter().any(|range| range.contains(&address.to_canonical()));
        if !is_permitted && (is_special(address) || is_local(address)) {
            return Err(format!(
                "{address} is a private or local address. An operator can list it in `permit_ranges`"
            ));
        }
        Ok(())
    }

    /// Checks a URL whose host is an IP address. Names are checked as they are resolved.
    pub fn check_url(&self, url: &Url) -> Result<(), String> {
        match url.host() {
            Some(Host::Ipv4(address)) => self.check(address.into()),
            Some(Host::Ipv6(address)) => self.check(address.into()),
            _ => Ok(()),
        }
    }
}

impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.clone();
        Box::pin(async move {
            let found: Vec<SocketAddr> =
                tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            found.iter().try_for_each(|address| guard.check(address.ip()))?;
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

pub fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes.last().map_or_else(|| error.to_string(), ToString::to_string)
}
