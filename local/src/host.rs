//! The installation's one host: on KVM where that works, and emulated otherwise.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Result, ensure};
use chrono::Utc;
use paddock_agent_host::{
    config::{Config, Egress},
    images::build_id,
};
use paddock_client::{api::Client, output::Progress, saved};
use paddock_protocol::api::{ExpiringToken, Host};

use crate::{
    daemon::log_variables,
    emulated,
    installation::Installation,
    prepare::Prepared,
    root,
    settings::{Settings, Vmm},
};

/// Where Debian keeps the CAs that this machine's owner has added.
const LOCAL_CAS: &str = "/usr/local/share/ca-certificates";
const START_TIMEOUT: Duration = Duration::from_secs(900);
const KVM_CONFIG: &str = "run/host.toml";

/// Starts the host unless it is running and current, and waits until it has reached the server.
pub async fn start(
    installation: &Installation,
    settings: &Settings,
    prepared: &Prepared,
    client: &Client,
) -> Result<()> {
    let name = settings.host_name();
    let mut config = Config {
        server: Some(client.login.url.clone()),
        fingerprint: client.login.fingerprint,
        name: Some(name.parse()?),
        state_dir: installation.path("host"),
        store_size: settings.store_size,
        firecracker_dir: Some(prepared.firecracker.clone()),
        trusted_cas: local_cas(Path::new(LOCAL_CAS), 3),
        egress: Egress {
            permit_ranges: settings.permit_ranges.clone(),
            team_ranges: settings.team_ranges.clone(),
            forbid_ranges: settings.forbid_ranges.clone(),
            name_range: settings.name_range,
            proxy: settings.egress_proxy.clone(),
            ..Egress::default()
        },
        ..Config::default()
    };
    let mut inputs =
        toml::to_string(&config)? + &fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    for image in prepared.templates.iter().chain([&prepared.toolbox]) {
        inputs += &build_id(image)?;
    }
    let mut daemon = installation.daemon("host");
    let started = Utc::now();
    let find_host = async || {
        let hosts = client.all::<Host>(&["hosts"], &()).await.unwrap_or_default();
        hosts.into_iter().find(|host| host.name == name)
    };
    let is_running = match prepared.vmm {
        Vmm::Kvm => root::run(kvm_command(installation, "status")?).await.is_ok(),
        Vmm::Emulated => daemon.process().is_some(),
    };
    let enrolled = find_host().await;
    let is_current = is_running && enrolled.is_some() && daemon.is_current(&inputs)?;
    if is_current && enrolled.as_ref().is_some_and(|host| host.online) {
        return Ok(());
    }

    if !is_current {
        if enrolled.is_none() {
            let ExpiringToken { token, .. } = client.post(&["enrolment-tokens"], &()).await?;
            config.enrolment_token = Some(token);
        }
        // An emulated host is never updated in place, and must also stop before a KVM host starts.
        emulated::stop(installation).await?;
        match prepared.vmm {
            Vmm::Emulated => {
                daemon.start(&emulated::command(installation, settings, prepared, config).await?)?
            }
            Vmm::Kvm => {
                saved::write_private(&installation.path(KVM_CONFIG), &toml::to_string(&config)?)?;
                start_on_kvm(installation, daemon.prepare_log()?)?;
            }
        }
        daemon.mark_current(&inputs)?;
    }
    let has_connected = async || {
        find_host().await.is_some_and(|host| host.online && host.last_seen > Some(started))
    };
    let title = if prepared.vmm == Vmm::Kvm {
        "Starting the host"
    } else {
        "Booting the emulated host (about 1 min)"
    };
    Progress::around(title, daemon.wait_until(START_TIMEOUT, has_connected)).await?;
    if prepared.vmm == Vmm::Emulated {
        emulated::set_clock(installation).await?;
    }
    Ok(())
}

/// The supervisor keeps its own record of its process, so sudo need not stay around.
fn start_on_kvm(installation: &Installation, log: &Path) -> Result<()> {
    let mut serve = root::command("env", "run VMs")?;
    serve.args(log_variables()).arg("setsid");
    // sudo may put a terminal of its own in place of the outputs, so the redirection comes after sudo.
    serve.args(["--fork", "sh", "-c", r#"exec "$@" </dev/null >>"$0" 2>&1"#]).arg(log);
    serve.arg(std::env::current_exe()?).args(["host", "serve", "--replace", "--config"]);
    let status =
        serve.arg(installation.path(KVM_CONFIG)).current_dir("/").stdin(Stdio::null()).status()?;
    ensure!(status.success(), "cannot start the host: setsid ended with {status}");
    Ok(())
}

fn kvm_command(installation: &Installation, verb: &str) -> Result<Command> {
    let mut command = root::host_command(&[verb, "--config"], "manage VMs")?;
    command.arg(installation.path(KVM_CONFIG));
    Ok(command)
}

pub async fn stop(installation: &Installation) -> Result<()> {
    emulated::stop(installation).await?;
    let config = installation.path(KVM_CONFIG);
    if config.exists() {
        Progress::around("Pausing the sessions", root::run(kvm_command(installation, "stop")?))
            .await?;
        fs::remove_file(config)?;
    }
    Ok(())
}

fn local_cas(folder: &Path, depth: u8) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let is_certificate =
            |text: String| text.contains("BEGIN CERTIFICATE") && !text.contains("PRIVATE KEY");
        if path.is_dir() && depth > 0 {
            found.extend(local_cas(&path, depth - 1));
        } else if path.extension().is_some_and(|end| end == "crt")
            && fs::read_to_string(&path).is_ok_and(is_certificate)
        {
            found.push(path);
        }
    }
    found.sort();
    found
}
