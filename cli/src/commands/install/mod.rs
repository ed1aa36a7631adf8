//! `install`: one machine that is database, server and host. The playbook is in the package, and runs on
//! that machine, so this side needs only ssh.

mod arguments;
mod machine;

use std::{
    fs,
    io::{IsTerminal, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use paddock_client::{
    api::Client,
    check::{self, Check, Status},
    output::{self, Progress},
    saved::Login,
    ssh::Gateway,
};
use paddock_protocol::{
    api::{Host, PresetRules},
    firecracker::PINNED,
    policy::{Preset, Source},
    text::shell_word,
};
use serde_json::json;

use self::{
    arguments::Arguments,
    machine::{Destination, Machine, is_plain},
};
use super::{
    doctor::{names::Names, probe},
    hosts,
    input::confirm,
    presets::Learn,
};

const DEB_MAGIC: &[u8] = b"!<arch>\ndebian-binary";
const HOST_LIMIT: Duration = Duration::from_secs(900);
const DOWNLOAD_LIMIT: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct Install {
    /// The machine, as you would give it to ssh. The user is root, or has sudo
    #[arg(value_name = "USER@HOST")]
    machine: Destination,
    /// Install this package, from `make dist` [default: on x86-64 Linux, one made of this very build]
    #[arg(long, value_name = "FILE")]
    package: Option<PathBuf>,
    /// Get a certificate for this name from Let's Encrypt, accepting its terms. The challenge needs
    /// port 80
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// Start a new machine from this file, from `paddock backup create`
    #[arg(long, value_name = "FILE")]
    restore: Option<PathBuf>,
    /// More arguments for ansible-playbook, such as --extra-vars @settings.yml
    #[arg(last = true)]
    ansible: Vec<String>,
}

impl Install {
    pub async fn run(self) -> Result<()> {
        let client = Client::new(self.run_playbook().await?)?;
        let reached = hosts::list(&client).await;
        reached.context("Paddock is installed, but out of reach. Open ports 7420 and 2222 in any firewall, and run this again")?;
        client.login.save_keeping_other()?;
        let alias = Gateway::prepare(&client, None).await?.install_anywhere()?;
        if self.restore.is_some() {
            output::note(
                "The backup is restored. If its host is gone, run `paddock host fence NAME` now, which frees that name for this machine. Then run `paddock adopt`.",
            );
        }
        Progress::around("Waiting for the host", wait_for_host(&client)).await?;
        // An upgrade has not failed because its users' sessions take all the room.
        let is_in_use =
            hosts::list(&client).await?.iter().any(|host| host.online && host.sessions > 0);
        let when_full = if is_in_use { Status::Warning } else { Status::Failed };
        let checks = probe::check(&client, &Names::random()?.session, None, when_full).await;
        output::table(checks.iter().map(Check::row));
        ensure!(
            check::all_pass(&checks),
            "Paddock is installed, but its test VM failed. `paddock doctor` tries again"
        );
        offer_presets(&client).await?;
        output::line(&format!(
            "Paddock is at {}, and you are logged in as admin.",
            client.login.url
        ));
        output::line(&format!(
            "Try `paddock doctor --full`, `ssh new@{alias}` or `paddock dashboard`."
        ));
        Ok(())
    }

    async fn run_playbook(&self) -> Result<Login> {
        ensure!(
            self.domain.as_deref().is_none_or(is_plain),
            "write the domain as paddock.example.com"
        );
        let scratch = tempfile::tempdir()?;
        let arguments = Arguments::sort(&self.ansible)?;
        let mut files = arguments.files.clone();
        files.extend(self.restore.clone().map(|file| ("backup.tar".to_owned(), file)));
        files.push(("paddock.deb".to_owned(), self.package(scratch.path()).await?));
        for (_, path) in &files {
            ensure!(path.is_file(), "{} is not a file", path.display());
        }

        let machine = Machine::connect(self.machine.clone(), arguments.ssh.clone())?;
        let mut written = vec![
            ("inventory.yml".to_owned(), self.inventory(&machine)?.into_bytes()),
            ("bootstrap.sh".to_owned(), self.bootstrap(&machine, &arguments).into_bytes()),
        ];
        if !machine.has_ipv4 && !arguments.mention("firecracker_dir") {
            written.extend(
                download_firecracker().await.map(|archive| (PINNED.archive_name(), archive)),
            );
        }
        for (name, content) in written {
            let path = scratch.path().join(&name);
            fs::write(&path, content)?;
            files.push((name, path));
        }
        Progress::around("Sending the package", async { machine.send(&files) }).await?;
        ensure!(machine.run("bootstrap.sh")?, "the install stopped. It is safe to run again");
        let login = machine
            .read(&format!("echo '# login'; cat {}/login.toml", shell_word(&machine.folder)));
        let login = login.context("the playbook did not get as far as the login")?;
        Ok(toml::from_str(login.rsplit("# login").next().unwrap_or_default())?)
    }

    fn inventory(&self, machine: &Machine) -> Result<String> {
        let there = |name: &str| format!("{}/{name}", machine.folder);
        let mut variables = json!({
            "ansible_connection": "local",
            "ansible_become": false,
            "paddock_address": machine.address()?,
            "paddock_package": there("paddock.deb"),
            "paddock_common_check": false,
            "paddock_common_remember": true,
            "paddock_server_login_file": there("login.toml"),
        });
        if self.restore.is_some() {
            variables["paddock_server_backup"] = there("backup.tar").into();
        }
        let group = json!({"hosts": {&self.machine.host: variables}});
        Ok(json!({"paddock_database": group, "paddock_servers": group, "paddock_hosts": group})
            .to_string())
    }

    /// The arguments go into the script, since they may hold secrets and a command line is public.
    fn bootstrap(&self, machine: &Machine, arguments: &Arguments) -> String {
        let mut flags = format!("--clock-offset={} --port=7420", machine.clock_offset);
        if !arguments.mention("ssh_listen") {
            flags += " --port=2222";
        }
        let mut words = arguments.ansible.clone();
        if let Some(domain) = &self.domain {
            flags += " --port=80";
            words.insert(0, format!("--extra-vars=paddock_server_domain={domain}"));
        }
        let words = Vec::from_iter(words.iter().map(|word| shell_word(word))).join(" ");
        format!("CHECK_FLAGS='{flags}'\nset -- {words}\n{}", include_str!("bootstrap.sh"))
    }

    async fn package(&self, folder: &Path) -> Result<PathBuf> {
        if let Some(file) = &self.package {
            let mut start = Vec::new();
            let read = fs::File::open(file)
                .and_then(|file| file.take(DEB_MAGIC.len() as u64).read_to_end(&mut start));
            read.with_context(|| format!("cannot read {}", file.display()))?;
            ensure!(
                start == DEB_MAGIC,
                "{} is not a Debian package. Give the file that ends in _amd64.deb",
                file.display()
            );
            return Ok(file.clone());
        }
        #[cfg(all(daemons, target_arch = "x86_64"))]
        return Progress::around(
            "Making a package of this build",
            paddock_packaging::build(folder, crate::interface()),
        )
        .await;
        #[cfg(not(all(daemons, target_arch = "x86_64")))]
        {
            let _ = folder;
            anyhow::bail!(
                "this is only the client. Give --package, with the .deb that came with it, or one from `make package` on x86-64 Linux"
            )
        }
    }
}

/// GitHub has no IPv6. The host checks the archive's hash, and says so if it needs the archive and has none.
async fn download_firecracker() -> Option<Vec<u8>> {
    let download = async {
        let request =
            reqwest::Client::builder().timeout(DOWNLOAD_LIMIT).build()?.get(PINNED.archive_url());
        Ok(request.send().await?.error_for_status()?.bytes().await?.into())
    };
    let archive =
        Progress::around("Downloading Firecracker, for a machine with no IPv4", download).await;
    archive.inspect_err(|error| output::note(&format!("That failed: {error:#}"))).ok()
}

async fn wait_for_host(client: &Client) -> Result<()> {
    let is_ready = |host: &Host| host.online && !host.needs_upgrade;
    let online = async {
        while !hosts::list(client).await?.iter().any(is_ready) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    };
    let waited = tokio::time::timeout(HOST_LIMIT, online).await;
    waited.context("the host did not connect. See `journalctl -u paddock-host` there")?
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
