//! What `doctor` checks on this machine, whether `up` or the playbook has set it up.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use paddock_agent_host::{
    config::{Config, DEFAULT_FILE},
    supervisor::Supervisor,
    vm::firecracker::probe,
};
use paddock_client::{
    check::{Check, Status},
    saved::{self, Login},
};

use crate::{
    daemon::Daemon,
    disk_space,
    installation::Location,
    packages::{self, Needs},
    ports, preflight, prepare,
    settings::{Settings, Vmm},
};

/// A laptop that only uses someone else's server gets no checks.
pub async fn checks(location: &Location, is_laptop: bool) -> Result<Vec<Check>> {
    if !location.is_explicit() && Path::new(DEFAULT_FILE).exists() {
        return Ok(packaged_host_checks().await);
    }
    let folder = location.folder()?;
    if is_laptop && !folder.exists() {
        return Ok(Vec::new());
    }
    let settings = Settings::load(&folder)?;
    let kvm = prepare::check_kvm(&settings).await;
    let likely_vmm = if probe::check_machine().is_ok() { Vmm::Kvm } else { Vmm::Emulated };
    let needs = Needs {
        vmm: Some(settings.vmm.unwrap_or(likely_vmm)),
        postgres: settings.database_url.is_none() && saved::variable("DATABASE_URL").is_none(),
    };
    let ports = match Daemon::new(&folder, "server").process() {
        Some(_) => Ok("in use by Paddock".to_owned()),
        None => ports::check(&settings, None)
            .map(|()| format!("{} and {} are free", settings.port, settings.ssh_port)),
    };
    Ok(vec![
        check_programs(needs),
        Check::new("kvm", Status::Warning, kvm.context("sessions run in the slow emulated host")),
        Check::new("disk", Status::Warning, disk_space::check(&folder)),
        Check::new("ports", Status::Failed, ports),
    ])
}

/// Root's login on a server that the playbook has installed.
pub fn packaged_login() -> Option<Login> {
    let token = std::fs::read_to_string("/etc/paddock/admin.token").ok()?.trim().to_owned();
    Some(Login { url: "http://127.0.0.1:7420".parse().ok()?, token, fingerprint: None })
}

async fn packaged_host_checks() -> Vec<Check> {
    let config = match Config::load(Path::new(DEFAULT_FILE)).context("run this as root") {
        Ok(config) => config,
        Err(error) => return vec![Check::new("host", Status::Failed, Err(error))],
    };

    let running =
        Supervisor::running(&config).context("it is not running. See `journalctl -u paddock-host`");
    vec![
        check_programs(Needs { vmm: Some(Vmm::Kvm), postgres: false }),
        Check::new("kvm", Status::Failed, preflight::check_kvm().await),
        Check::new(
            "host",
            Status::Failed,
            running.map(|process| format!("running as process {}", process.pid())),
        ),
        Check::new("disk", Status::Warning, disk_space::check(&config.state_dir.join("store"))),
        preflight::check_clock(0, preflight::follows_time_server().await),
        Check::new("smt", Status::Warning, check_off("/sys/devices/system/cpu/smt/active")),
        Check::new("ksm", Status::Warning, check_off("/sys/kernel/mm/ksm/run")),
    ]
}

fn check_programs(needs: Needs) -> Check {
    let found = packages::check(needs).map(|()| "all are installed".to_owned());
    Check::new("programs", Status::Failed, found)
}

fn check_off(switch: &str) -> Result<String> {
    let is_on = std::fs::read_to_string(switch).is_ok_and(|value| value.trim() == "1");
    ensure!(
        !is_on,
        "it is on, which gives VMs a side channel to each other. The playbook turns it off"
    );
    Ok("off".to_owned())
}
