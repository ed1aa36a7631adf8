//! Requests that the server makes to addresses that users choose. These requests obey the same guard as
//! egress.

use std::{
    error::Error as _,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use paddock_protocol::{
    TeamId,
    policy::{Denial, Destination, Rule},
};
use paddock_trust::address::{is_local, is_special};
use reqwest::{
    Client, ClientBuilder,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};
use sqlx::PgExecutor;
use url::{Host, Url};

use super::app::App;
use crate::error::Result;

const IO_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Guard {
    permitted: Arc<[IpNet]>,
    blocked: Arc<[Rule]>,
}

/// What an admin has blocked for the whole installation.
pub async fn blocked_rules(db: impl PgExecutor<'_>) -> Result<Vec<Rule>> {
    let rules = sqlx::query_scalar!("select rule from blocks order by rule").fetch_all(db).await?;
    rules.iter().map(|rule| rule.parse().map_err(crate::error::Error::internal)).collect()
}

impl Guard {
    pub fn new(permitted: &[IpNet]) -> Self {
        Self { permitted: permitted.into(), blocked: Arc::default() }
    }

    /// The guard for what the server fetches or sends on a team's behalf.
    pub async fn for_team(app: &App, team: TeamId) -> Result<Self> {
        let name = sqlx::query_scalar!("select name from teams where id = $1", team.0);
        let name = name.fetch_one(&app.db).await?.parse().ok();
        let permitted = [&app.config.permit_ranges, app.config.team_ranges.of(name.as_ref())];
        Ok(Self {
            permitted: permitted.concat().into(),
            blocked: blocked_rules(&app.db).await?.into(),
        })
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

    fn check_blocks(&self, destination: &Destination, port: Option<u16>) -> Result<(), String> {
        match self.blocked.iter().find(|rule| rule.denies(destination, port)) {
            Some(rule) => Err(Denial::Blocked(rule.clone()).to_string()),
            None => Ok(()),
        }
    }

    fn check(&self, address: IpAddr, port: Option<u16>) -> Result<(), String> {
        self.check_blocks(&Destination::Address(address.to_canonical()), port)?;
        let is_permitted =
            self.permitted.iter().any(|range| range.contains(&address.to_canonical()));
        if !is_permitted && (is_special(address) || is_local(address)) {
            return Err(format!(
                "{address} is a private or local address. An operator can list it in `team_ranges` or `permit_ranges`"
            ));
        }
        Ok(())
    }

    /// Checks a URL's host. The addresses of a name are checked as the name is resolved.
    pub fn check_url(&self, url: &Url) -> Result<(), String> {
        let port = url.port_or_known_default();
        match url.host() {
            Some(Host::Ipv4(address)) => self.check(address.into(), port),
            Some(Host::Ipv6(address)) => self.check(address.into(), port),
            Some(Host::Domain(name)) => {
                name.parse().map_or(Ok(()), |name| self.check_blocks(&name, port))
            }
            None => Ok(()),
        }
    }
}

impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.clone();
        Box::pin(async move {
            let found: Vec<SocketAddr> =
                tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            found.iter().try_for_each(|address| guard.check(address.ip(), None))?;
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

pub fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes.last().map_or_else(|| error.to_string(), ToString::to_string)
}
