//! `up.toml`.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::ValueEnum;
use ipnet::IpNet;
use paddock_agent_host::platform::machine;
use paddock_client::saved;
use paddock_protocol::{Mebibytes, team_ranges::TeamRanges};
use paddock_server::config::{Defaults, PreviewUrl};
use serde::{Deserialize, Serialize};

const FILE: &str = "up.toml";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Vmm {
    /// Firecracker on this machine
    Kvm,
    /// Firecracker inside an emulated machine. Slow, and for trying Paddock only
    Emulated,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: IpAddr,
    pub port: u16,
    pub ssh_port: u16,
    /// Kept once chosen, because sessions' disks stay with the host that they were made on.
    pub vmm: Option<Vmm>,
    pub permit_ranges: Vec<IpNet>,
    #[serde(skip_serializing_if = "TeamRanges::is_empty")]
    pub team_ranges: TeamRanges,
    pub forbid_ranges: Vec<IpNet>,
    pub name_range: Option<paddock_agent_host::config::NameRange>,
    pub preview_url: Option<PreviewUrl>,
    pub egress_proxy: Option<url::Url>,
    pub public_url: Option<url::Url>,
    /// `oidc`, `s3`, `archive_after_seconds` and `audit_quota` have no flag, and are written into the
    /// file by hand.
    pub oidc: Option<paddock_server::config::Oidc>,
    pub s3: Option<paddock_server::config::S3>,
    pub archive_after_seconds: Option<u32>,
    pub audit_quota: Option<paddock_server::config::AuditQuota>,
    pub audit_retention_days: Option<std::num::NonZeroU32>,
    pub run_retention_days: Option<std::num::NonZeroU32>,
    pub session_retention_days: Option<std::num::NonZeroU32>,
    pub snapshot_retention_days: Option<std::num::NonZeroU32>,
    pub store_size: Option<Mebibytes>,
    pub firecracker_dir: Option<PathBuf>,
    /// Replaces the private cluster. The URL is saved, or an `up` without `DATABASE_URL` would see no
    /// sessions.
    pub database_url: Option<String>,
    /// Ends this installation's host names, so that two installations can share a database.
    pub id: String,
}

impl Default for Settings {
    fn default() -> Self {
        let server = paddock_server::config::Config::default();
        Self {
            listen: server.listen.ip(),
            port: server.listen.port(),
            ssh_port: server.ssh_listen.port(),
            vmm: None,
            permit_ranges: Vec::new(),
            team_ranges: TeamRanges::default(),
            forbid_ranges: Vec::new(),
            name_range: None,
            preview_url: None,
            egress_proxy: None,
            public_url: None,
            oidc: None,
            s3: None,
            archive_after_seconds: None,
            audit_quota: None,
            audit_retention_days: None,
            run_retention_days: None,
            session_retention_days: None,
            snapshot_retention_days: None,
            store_size: None,
            firecracker_dir: None,
            database_url: None,
            id: uuid::Uuid::new_v4().simple().to_string()[..4].to_owned(),
        }
    }
}

impl Settings {
    pub fn load(folder: &Path) -> Result<Self> {
        Ok(saved::read_toml(&folder.join(FILE))?.unwrap_or_default())
    }

    /// A file that already says the same is left alone, with its comments.
    pub fn save(&self, folder: &Path) -> Result<()> {
        if Self::load(folder)? == *self {
            return Ok(());
        }
        let text = format!(
            "# Flags of `paddock up`. Run it again after editing.\n{}",
            toml::to_string(self)?
        );
        saved::write_private(&folder.join(FILE), &text)
    }

    pub fn host_name(&self) -> String {
        format!("{}-{}", if self.vmm == Some(Vmm::Kvm) { "local" } else { "emulated" }, self.id)
    }

    /// The size of a session that asks for none, such that a few sessions fit on this machine.
    pub fn session_size(&self) -> Defaults {
        let default = match self.vmm {
            Some(Vmm::Emulated) => {
                Defaults { cpus: 1, memory: Mebibytes(512), disk: Mebibytes::gib(4) }
            }
            _ => Defaults::default(),
        };
        let quarter = |whole: Mebibytes, step: u32| Mebibytes((whole.0 / 4 / step).max(1) * step);
        Defaults {
            memory: default.memory.min(quarter(machine::memory(), 512)),
            disk: self
                .store_size
                .map_or(default.disk, |store| default.disk.min(quarter(store, 1024))),
            ..default
        }
    }

    /// Where this machine finds the API.
    pub fn api(&self) -> SocketAddr {
        let address =
            if self.listen.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { self.listen };
        SocketAddr::new(address, self.port)
    }
}
