//! `server.toml`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, anyhow};
use ipnet::IpNet;
use paddock_protocol::{
    Mebibytes, Name, Resources, api::Role, secret::SecretValue, team_ranges::TeamRanges,
    text::shell_word,
};
use serde::{Deserialize, Serialize};
use url::Url;

use super::database_url;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: SocketAddr,
    pub ssh_listen: SocketAddr,
    /// An SSH connection ends when the client's machine has answered nothing for this long.
    pub ssh_timeout_seconds: u32,
    /// Defaults to `DATABASE_URL`. For another machine, its `sslmode` defaults to `verify-full`.
    pub database_url: Option<String>,
    /// Holds the server's keys, which are made for a new database.
    pub state_dir: PathBuf,
    /// The size of a session that asks for none.
    pub defaults: Defaults,
    /// Private or local addresses that registries, webhooks and git hosts may have.
    pub permit_ranges: Vec<IpNet>,
    /// Like `permit_ranges`, for one team.
    #[serde(skip_serializing_if = "TeamRanges::is_empty")]
    pub team_ranges: TeamRanges,
    /// Such as `https://*.preview.example.com:7420`. Without it there are no previews.
    pub preview_url: Option<PreviewUrl>,
    /// Events and recordings are removed up to a week after this. Without it they are kept for good.
    pub audit_retention_days: Option<std::num::NonZeroU32>,
    /// A run whose session is deleted is purged this long after it ended. Without this, runs are kept for good.
    pub run_retention_days: Option<std::num::NonZeroU32>,
    /// A session that has been paused or stopped for this long is deleted. Without this, sessions are kept for good.
    pub session_retention_days: Option<std::num::NonZeroU32>,
    /// A snapshot is deleted this long after it was taken. Without this, snapshots are kept for good.
    pub snapshot_retention_days: Option<std::num::NonZeroU32>,
    pub audit_quota: AuditQuota,
    /// Where browsers reach this server. OIDC needs it.
    pub public_url: Option<Url>,
    pub oidc: Option<Oidc>,
    /// Without it, the object store is the folder `objects` in `state_dir`.
    pub s3: Option<S3>,
    /// A session that has been paused or stopped for this long leaves its host. Defaults to a day
    /// with S3 or several hosts, and otherwise to never.
    pub archive_after_seconds: Option<u32>,
    /// Where these settings are kept, for the commands that messages suggest.
    #[serde(skip)]
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct S3 {
    pub bucket: String,
    /// Defaults to Amazon's.
    pub endpoint: Option<Url>,
    pub region: Option<String>,
    pub access_key_id: String,
    pub secret_access_key: SecretValue,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Oidc {
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<SecretValue>,
    /// For providers that never say whether an address is verified, and let nobody choose their own.
    #[serde(default)]
    pub trust_email: bool,
    #[serde(default)]
    pub join: Vec<Join>,
}

/// Whoever signs in with an address at `domain` becomes a user in `team`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Join {
    pub domain: String,
    pub team: Name,
    pub role: Role,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub cpus: u32,
    pub memory: Mebibytes,
    pub disk: Mebibytes,
}

/// What guests may add to the trail in a day: this much of their claims, and as much again of their traffic.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditQuota {
    pub session: Mebibytes,
    pub team: Mebibytes,
}

/// A URL whose host starts with `*.`, kept without that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PreviewUrl(pub(crate) Url);

impl FromStr for PreviewUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = text
            .trim()
            .split_once("://*.")
            .and_then(|(scheme, rest)| Url::parse(&format!("{scheme}://{rest}")).ok());
        let is_usable = |url: &Url| {
            url.domain().is_some()
                && url.path() == "/"
                && paddock_trust::tls::check_server_url(url).is_ok()
        };
        url.filter(is_usable)
            .map(Self)
            .ok_or("write it as https://*.preview.example.com:7420, or http://*.localhost:7420")
    }
}

impl TryFrom<String> for PreviewUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<PreviewUrl> for String {
    fn from(PreviewUrl(url): PreviewUrl) -> Self {
        format!("{}://*.{}", url.scheme(), url.authority())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7420).into(),
            ssh_listen: (Ipv4Addr::LOCALHOST, 2222).into(),
            ssh_timeout_seconds: 60,
            database_url: None,
            state_dir: "/var/lib/paddock/server".into(),
            defaults: Defaults::default(),
            permit_ranges: Vec::new(),
            team_ranges: TeamRanges::default(),
            preview_url: None,
            audit_retention_days: None,
            run_retention_days: None,
            session_retention_days: None,
            snapshot_retention_days: None,
            audit_quota: AuditQuota::default(),
            public_url: None,
            oidc: None,
            s3: None,
            archive_after_seconds: None,
            file: None,
        }
    }
}

impl Default for Defaults {
    fn default() -> Self {
        Self { cpus: 2, memory: Mebibytes::gib(2), disk: Mebibytes::gib(10) }
    }
}

impl Default for AuditQuota {
    fn default() -> Self {
        Self { session: Mebibytes::gib(2), team: Mebibytes::gib(64) }
    }
}

impl AuditQuota {
    fn check(self) -> Result<()> {
        let Self { session, team } = self;
        anyhow::ensure!(session.0 > 0, "[audit_quota]: `session` must be at least 1M");
        anyhow::ensure!(
            team.bytes() >= 2 * session.bytes(),
            "[audit_quota]: one session of {session} could use most of a team's {team}. Set `team` to at least twice `session`"
        );
        Ok(())
    }
}

impl Config {
    /// The address of one of the dashboard's pages, for a message. With no `public_url`, the dashboard is reached
    /// on the server's own machine or through `ssh -L`.
    pub fn link_to(&self, path: &str) -> String {
        match &self.public_url {
            Some(url) => format!("{}{path}", url.origin().ascii_serialization()),
            None => format!("http://localhost:{}{path}", self.listen.port()),
        }
    }

    pub fn load(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let config: Self = paddock_text::config::parse(&std::fs::read(path)?)?;
            let Defaults { cpus, memory, disk } = config.defaults;
            Resources { cpus, memory, disk }
                .check()
                .map_err(|error| anyhow!("[defaults]: {error}"))?;
            config.audit_quota.check()?;
            anyhow::ensure!(
                config.oidc.is_none() || config.public_url.is_some(),
                "[oidc] needs `public_url`"
            );
            config
                .public_url
                .iter()
                .try_for_each(paddock_trust::tls::check_server_url)
                .map_err(|error| anyhow!("`public_url`: {error}"))?;
            Ok(Self { file: Some(std::path::absolute(path)?), ..config })
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// The command that runs a server with these settings.
    pub(crate) fn serve_command(&self) -> String {
        match &self.file {
            Some(file) => format!("paddock serve --config {}", shell_word(&file.to_string_lossy())),
            None => "paddock serve".to_owned(),
        }
    }

    pub(crate) fn database_url(&self) -> Result<String> {
        let url = self.database_url.clone().or_else(|| std::env::var("DATABASE_URL").ok());
        let url = url.context("there is no database. Set `database_url` or DATABASE_URL")?;
        database_url::secured(&url, |name| std::env::var(name).ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_audit_quota_is_empty_or_lets_one_session_fill_its_teams() {
        let load = |keys: &str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(file.path(), format!("[audit_quota]\n{keys}")).unwrap();
            Config::load(file.path()).map_err(|error| format!("{error:#}"))
        };
        let quota = load("session = '32G'").unwrap().audit_quota;
        assert_eq!(quota, AuditQuota { session: Mebibytes::gib(32), team: Mebibytes::gib(64) });
        assert!(load("session = '33G'").unwrap_err().contains("at least twice"));
        assert!(load("session = 0").unwrap_err().contains("at least 1M"));
    }
}
