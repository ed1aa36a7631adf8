//! `host.toml`.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, ensure};
use ipnet::{IpNet, Ipv4Net};
use paddock_protocol::{Mebibytes, Name, api::Labels, policy::Rule, team_ranges::TeamRanges};
use paddock_trust::tls::Fingerprint;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::platform::machine;

pub const DEFAULT_FILE: &str = "/etc/paddock/host.toml";
pub const DEFAULT_CACHE_DIR: &str = "/var/cache/paddock";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Option<Url>,
    /// More servers of the same installation, which the host dials too.
    pub other_servers: Vec<Url>,
    /// Without a fingerprint, the server's certificate must come from a CA that this machine
    /// trusts.
    pub fingerprint: Option<Fingerprint>,
    /// Needed until the first connection.
    pub enrolment_token: Option<String>,
    /// A file that holds the token instead. The file is read only when the host must enrol.
    pub enrolment_token_file: Option<PathBuf>,
    /// Defaults to the machine's hostname.
    pub name: Option<Name>,
    pub state_dir: PathBuf,
    pub cache_dir: PathBuf,
    /// The size of the XFS image, when `state_dir` has no reflinks. Defaults to half of what is
    /// free. A larger size grows the image when the host next starts.
    pub store_size: Option<Mebibytes>,
    /// A folder with the operator's own `firecracker` and `jailer`.
    pub firecracker_dir: Option<PathBuf>,
    /// PEM files that guests and the proxy trust, beside the usual CAs.
    pub trusted_cas: Vec<PathBuf>,
    /// The egress process runs as this uid, and VMs as those after it.
    pub first_uid: u32,
    /// Multiplies every wait for a VM, for slow machines.
    pub deadline_factor: f64,
    /// Firecracker calls diff snapshots a developer preview. Without diffs, each snapshot writes
    /// all memory.
    pub diff_snapshots: bool,
    /// Marks the emulated host, where a Firecracker that is out of support is tolerated.
    pub emulated: bool,
    pub labels: Labels,
    pub capacity: Capacity,
    pub limits: Limits,
    pub egress: Egress,
}

/// What sessions may add up to. Each defaults to a share of the machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capacity {
    pub cpus: Option<u32>,
    pub memory: Option<Mebibytes>,
    pub disk: Option<Mebibytes>,
}

/// The most that one disk of one session may do in a second.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub disk_rate: Mebibytes,
    pub disk_iops: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { disk_rate: Mebibytes(500), disk_iops: 20_000 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Egress {
    /// Private or local addresses that an allowed name may lead to.
    pub permit_ranges: Vec<IpNet>,
    /// Like `permit_ranges`, for the sessions of one team.
    #[serde(skip_serializing_if = "TeamRanges::is_empty")]
    pub team_ranges: TeamRanges,
    /// Addresses that nothing may lead to. Beats `permit_ranges` and `team_ranges`.
    pub forbid_ranges: Vec<IpNet>,
    /// More addresses of this machine, such as one that it has behind NAT.
    pub own_addresses: Vec<IpAddr>,
    /// Defaults to those of `/etc/resolv.conf`.
    pub resolvers: Vec<IpAddr>,
    /// A corporate proxy to go through, as `http://USER:PASSWORD@HOST:PORT`.
    pub proxy: Option<Url>,
    /// Destinations that are dialled directly all the same.
    pub no_proxy: Vec<Rule>,
    /// Lookups, connections and requests of one session. A guest that wants more has to wait.
    pub events_per_second: Option<std::num::NonZeroU32>,
    /// For guests' programs that refuse to connect to the default range.
    pub name_range: Option<NameRange>,
    /// The most that the egress process may take. Defaults to a share of the machine.
    pub memory: Option<Mebibytes>,
}

impl Egress {
    const LEAST_MEMORY: Mebibytes = Mebibytes(128);

    pub(crate) fn memory_limit(&self) -> Mebibytes {
        self.memory.unwrap_or_else(|| Mebibytes(1024 + machine::memory().0 / 32))
    }
}

/// The addresses that guests are given for names. No packet to them leaves a VM.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Ipv4Net", into = "Ipv4Net")]
pub struct NameRange(Ipv4Net);

impl NameRange {
    /// Room for several times as many addresses as a guest's table remembers.
    const LONGEST_PREFIX: u8 = 18;
    /// A guest's kernel does not send these to its gateway as it does other addresses.
    const UNROUTED: [Ipv4Net; 4] = [
        Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 8),
        Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8),
        Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
        Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 3),
    ];

    pub fn contains(self, address: IpAddr) -> bool {
        IpNet::V4(self.0).contains(&address)
    }
}

impl Default for NameRange {
    /// Set aside for benchmarks, so nobody's address. Every such range is on the lists of programs that
    /// refuse private addresses, and this is the one that some of them have an exception for.
    fn default() -> Self {
        Self(Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15))
    }
}

impl TryFrom<Ipv4Net> for NameRange {
    type Error = anyhow::Error;

    fn try_from(range: Ipv4Net) -> Result<Self> {
        let longest = Self::LONGEST_PREFIX;
        ensure!(range.prefix_len() <= longest, "{range} is too small. Give a /{longest} or larger");
        for other in Self::UNROUTED {
            let overlaps = other.contains(&range) || range.contains(&other);
            ensure!(!overlaps, "{range} overlaps {other}, which cannot stand for names");
        }
        Ok(Self(range.trunc()))
    }
}

impl From<NameRange> for Ipv4Net {
    fn from(range: NameRange) -> Self {
        range.0
    }
}

impl FromStr for NameRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let range: Ipv4Net =
            text.trim().parse().context("write an IPv4 range, like 198.18.0.0/15")?;
        range.try_into()
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            server: None,
            other_servers: Vec::new(),
            enrolment_token_file: None,
            labels: Labels::default(),
            fingerprint: None,
            enrolment_token: None,
            name: None,
            state_dir: "/var/lib/paddock/host".into(),
            cache_dir: DEFAULT_CACHE_DIR.into(),
            store_size: None,
            firecracker_dir: None,
            trusted_cas: Vec::new(),
            // Above what distributions and systemd hand out to users and containers.
            first_uid: 2_000_000_000,
            deadline_factor: 1.0,
            diff_snapshots: true,
            emulated: false,
            capacity: Capacity::default(),
            limits: Limits::default(),
            egress: Egress::default(),
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let mut config: Self = paddock_text::config::parse(&std::fs::read(path)?)?;
            ensure!(
                (0.01..=1000.0).contains(&config.deadline_factor),
                "`deadline_factor` goes from 0.01 to 1000"
            );
            ensure!(
                (100_000..=2_100_000_000).contains(&config.first_uid),
                "`first_uid` goes from 100000 to 2100000000"
            );
            let Limits { disk_rate, disk_iops } = config.limits;
            ensure!(disk_rate.0 > 0 && disk_iops > 0, "a limit under [limits] cannot be 0");
            ensure!(
                config.egress.proxy.as_ref().is_none_or(|url| url.scheme() == "http"),
                "`proxy` is an http:// URL"
            );
            let least = Egress::LEAST_MEMORY;
            ensure!(
                config.egress.memory_limit() >= least,
                "`memory` under [egress] is at least {least}"
            );
            config.state_dir = std::path::absolute(&config.state_dir)?;
            Ok(config)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_range_is_large_and_reaches_the_gateway() {
        let parse = |range| {
            paddock_text::config::parse::<Config>(
                format!("egress.name_range = '{range}'").as_bytes(),
            )
        };
        assert_eq!(parse("198.19.0.1/15").unwrap().egress.name_range, Some(NameRange::default()));
        for range in ["10.0.0.0/19", "127.1.0.0/16", "168.0.0.0/7", "240.0.0.0/8", "fd00::/8"] {
            assert!(parse(range).is_err(), "{range}");
        }
    }
}
