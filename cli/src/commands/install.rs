//! `install`: the playbook, for one machine that is database, server and host.

use std::{
    fs,
    io::IsTerminal,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Progress},
    saved::{self, Login},
    ssh::Gateway,
};
use paddock_protocol::{
    api::{Host, PresetRules},
    policy::{Preset, Source},
};
use serde_json::json;

use super::{input::confirm, presets::Learn};

macro_rules! embedded {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../../../ansible/", $name)))),*] };
}

const PLAYBOOK: &[(&str, &str)] = embedded![
    "ansible.cfg",
    "group_vars/all.yml",
    "roles/paddock_common/defaults/main.yml",
    "roles/paddock_common/tasks/main.yml",
    "roles/paddock_host/defaults/main.yml",
    "roles/paddock_host/handlers/main.yml",
    "roles/paddock_host/tasks/main.yml",
    "roles/paddock_host/vars/main.yml",
    "roles/paddock_postgres/handlers/main.yml",
    "roles/paddock_postgres/tasks/main.yml",
    "roles/paddock_server/defaults/main.yml",
    "roles/paddock_server/files/install-certificate.sh",
    "roles/paddock_server/handlers/main.yml",
    "roles/paddock_server/tasks/main.yml",
    "roles/paddock_server/vars/main.yml",
    "site.yml",
    "templates/settings.toml.j2",
];
const HOST_LIMIT: Duration = Duration::from_secs(900);

#[derive(Args)]
pub struct Install {
    /// The machine, as you would give it to ssh. The user is root, or has sudo
    #[arg(value_name = "USER@HOST")]
    machine: String,
    /// Install this package, from `make package` [default: on Linux, one made of this very build]
    #[arg(long, value_name = "FILE")]
    package: Option<PathBuf>,
    /// Get a certificate for this name from Let's Encrypt, accepting its terms. The challenge needs
    /// port 80
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// More arguments for ansible-playbook, such as --ask-become-pass or --extra-vars @settings.yml
    #[arg(last = true)]
    ansible: Vec<String>,
}

impl Install {
    pub async fn run(self) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("login.toml");
        self.run_playbook(folder.path(), &file).await?;
        let login: Login =
            saved::read_toml(&file)?.context("the playbook did not get as far as the login")?;
        let client = Client::new(login)?;
        let hosts = async || client.all::<Host>(&["hosts"], &()).await;
        hosts().await.context("Paddock is installed, but out of reach. Open ports 7420 and 2222 in any firewall, and run this again")?;
        client.login.save_keeping_other()?;
        let alias = Gateway::prepare(&client, None).await?.install_anywhere()?;
        let connected = async {
            let online = async {
                while !hosts().await?.iter().any(|host| host.online) {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                Ok(())
            };
            tokio::time::timeout(HOST_LIMIT, online)
                .await
                .context("the host did not connect. See `journalctl -u paddock-host` there")?
        };
        Progress::around("Waiting for the host", connected).await?;
        offer_presets(&client).await?;
        output::line(&format!(
            "Paddock is at {}, and you are logged in as admin.",
            client.login.url
        ));
        output::line(&format!("Try `paddock doctor`, `ssh new@{alias}` or `paddock dashboard`."));
        Ok(())
    }

    async fn run_playbook(&self, folder: &Path, login_file: &Path) -> Result<()> {
        let (user, host) = self
            .machine
            .trim()
            .rsplit_once('@')
            .map_or((None, self.machine.trim()), |(user, host)| (Some(user), host));
        let is_plain = |word: &str| {
            !word.starts_with('-')
                && !word.is_empty()
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        ensure!(
            [Some(host), user, self.domain.as_deref()].into_iter().flatten().all(is_plain),
            "write the machine as root@203.0.113.7 or with a name, and a domain as paddock.example.com. A port goes in ~/.ssh/config"
        );
        for (name, content) in PLAYBOOK {
            saved::write_private(&folder.join(name), content)?;
        }
        let mut machine = json!({
            "paddock_address": address_of(host)?,
            "paddock_package": self.package(folder).await?,
            "paddock_common_remember": true,
            "paddock_server_login_file": login_file,
        });
        user.inspect(|user| machine["ansible_user"] = json!(user));
        let group = json!({"hosts": {host: machine}});
        let inventory =
            json!({"paddock_database": group, "paddock_servers": group, "paddock_hosts": group});
        fs::write(folder.join("inventory.yml"), inventory.to_string())?;
        let mut ansible = Command::new("ansible-playbook");
        ansible
            .env("ANSIBLE_CONFIG", folder.join("ansible.cfg"))
            .arg(folder.join("site.yml"))
            .args(
                self.domain
                    .iter()
                    .map(|domain| format!("--extra-vars=paddock_server_domain={domain}")),
            )
            .args(&self.ansible);
        let status = ansible
            .stdout(std::io::stderr())
            .status()
            .context("cannot run ansible-playbook. Install ansible-core")?;
        ensure!(status.success(), "the playbook failed. It is safe to run again");
        Ok(())
    }

    async fn package(&self, folder: &Path) -> Result<PathBuf> {
        if let Some(file) = &self.package {
            return fs::canonicalize(file)
                .with_context(|| format!("cannot read {}", file.display()));
        }
        #[cfg(all(daemons, target_arch = "x86_64"))]
        return Progress::around(
            "Making a package of this build",
            paddock_packaging::build(folder, <crate::Arguments as clap::CommandFactory>::command()),
        )
        .await;
        #[cfg(not(all(daemons, target_arch = "x86_64")))]
        {
            let _ = folder;
            anyhow::bail!(
                "this build is not for a server. Give --package, from `make package` on Linux"
            )
        }
    }
}

/// The name may be an alias in `~/.ssh/config`.
fn address_of(host: &str) -> Result<String> {
    let settings = Command::new("ssh").args(["-G", host]).output().context("cannot run ssh")?;
    let settings = String::from_utf8_lossy(&settings.stdout);
    Ok(settings.lines().find_map(|line| line.strip_prefix("hostname ")).unwrap_or(host).to_owned())
}

async fn offer_presets(client: &Client) -> Result<()> {
    let known: Vec<PresetRules> = client.all(&["presets"], &()).await?;
    let is_unlearned = |preset: &Preset| {
        matches!(preset.source(), Source::Learned)
            && known.iter().any(|rules| rules.name == preset.to_string() && rules.allow.is_none())
    };
    let unlearned: Vec<Preset> = Preset::all().filter(is_unlearned).collect();
    if unlearned.is_empty() {
        return Ok(());
    }
    output::note(&format!(
        "These presets work once `paddock preset learn NAME` has run: {}.",
        super::join_words(&unlearned)
    ));
    if std::io::stdin().is_terminal() && confirm("Learn them now? It takes some minutes.")? {
        for preset in unlearned {
            Learn::with_defaults(preset)
                .run(client, None)
                .await
                .unwrap_or_else(|error| output::print_error(&error));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_of_the_roles_is_embedded() {
        let listed = Command::new("find")
            .args(["roles", "-type", "f"])
            .current_dir("../ansible")
            .output()
            .unwrap();
        let listed = String::from_utf8(listed.stdout).unwrap();
        assert!(listed.lines().count() > 0);
        assert_eq!(
            listed.lines().find(|file| !PLAYBOOK.iter().any(|(name, _)| name == file)),
            None
        );
    }
}
