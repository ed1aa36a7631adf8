//! What an image starts at boot: systemd if its template asked for that, or else its start scripts.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::{fs::symlink, process::CommandExt},
    path::Path,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Gid, Uid};
use tokio::time::{sleep, timeout};

use crate::{
    auditd, pam,
    program::{self, PATH},
    sys::spawn::{self, Login, LoginId},
    trust,
};

pub const WANTS_SYSTEMD: &str = "/etc/paddock/systemd";
pub const UNIT: &str = "paddock-guest.service";
const UNITS: &str = "/run/systemd/system";
const MANAGER_SETTINGS: &str = "/run/systemd/system.conf.d";
/// The agent does the work of these units, or a VM has nothing for them to do.
const MASKED_UNITS: &[&str] = &[
    "auditd.service",
    "audit-rules.service",
    "systemd-journald-audit.socket",
    "systemd-networkd.service",
    "systemd-networkd.socket",
    "systemd-resolved.service",
    "systemd-timesyncd.service",
    "systemd-firstboot.service",
    "getty.target",
];
const SCRIPTS: &str = "/etc/paddock/start.d";
const SCRIPTS_LOG: &str = "/run/paddock/start.log";
const STARTED: &str = "/run/paddock/started";
const SERVICES_PATIENCE: Duration = Duration::from_secs(45);
const DEV_CONTAINER: &str = "/etc/paddock/devcontainer/start";
const DEV_CONTAINER_LOG: &str = "/run/paddock/devcontainer.log";
const DEV_CONTAINER_PATIENCE: Duration = Duration::from_secs(3);

pub fn find_systemd() -> Option<&'static str> {
    ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"]
        .into_iter()
        .find(|path| Path::new(path).exists())
}

/// Returns only if the image does not want systemd, or systemd cannot be run.
pub fn hand_over_to_systemd() -> Result<()> {
    let Some(systemd) = find_systemd().filter(|_| Path::new(WANTS_SYSTEMD).exists()) else {
        return Ok(());
    };
    let [soft, hard] = pam::limits::open_files();
    // The agent starts first, so a boot that hangs can be looked into. Rebooting is how this VM ends.
    let unit = format!(
        "[Unit]\nDefaultDependencies=no\nIgnoreOnIsolate=yes\nSuccessAction=reboot\n\
         [Service]\nExecStart={} serve\nRestart=on-failure\nKillMode=process\nOOMPolicy=continue\n\
         TasksMax=infinity\nLimitNOFILE={soft}:{hard}\nIgnoreSIGPIPE=no\n",
        program::path(),
    );
    fs::create_dir_all(format!("{UNITS}/sysinit.target.wants"))?;
    fs::write(format!("{UNITS}/{UNIT}"), unit)?;
    fs::create_dir_all(MANAGER_SETTINGS)?;
    let limit = format!("[Manager]\nDefaultLimitNOFILE={soft}:{hard}\n");
    fs::write(format!("{MANAGER_SETTINGS}/00-paddock-limits.conf"), limit)?;
    symlink(format!("../{UNIT}"), format!("{UNITS}/sysinit.target.wants/{UNIT}"))?;
    MASKED_UNITS.iter().try_for_each(|unit| symlink("/dev/null", format!("{UNITS}/{unit}")))?;
    Err(Command::new(systemd).env_clear().exec()).context("cannot run systemd")
}

/// Waits for systemd, or runs the start scripts. Does nothing in an agent that has been restarted.
pub async fn start_all() {
    let Ok(log) = File::options().create_new(true).append(true).open(SCRIPTS_LOG) else { return };
    let mut commands = Vec::new();
    if Path::new(UNITS).exists() {
        let mut wait = Command::new("systemctl");
        wait.args(["is-system-running", "--wait"]);
        commands.push(wait);
    } else {
        let scripts = fs::read_dir(SCRIPTS).into_iter().flatten().flatten();
        commands.extend(scripts.map(|script| Command::new(script.path())));
        commands.sort_by(|first, second| first.get_program().cmp(second.get_program()));
    }
    for command in commands {
        run_as_root(command, &log).await;
    }
    let _ = fs::write(STARTED, "");
}

/// Runs a dev container's commands that start it, once for each boot. Unlike a start script, those commands
/// have the session's name and network. Quick ones have ended when this function returns.
pub async fn start_dev_container() {
    if !Path::new(DEV_CONTAINER).exists() {
        return;
    }
    let Ok(log) = File::options().create_new(true).append(true).open(DEV_CONTAINER_LOG) else {
        return;
    };
    let work = tokio::spawn(async move {
        // The commands may need a service that the boot is still starting.
        if Path::new(SCRIPTS_LOG).exists() {
            let _ = timeout(SERVICES_PATIENCE, wait_until_started()).await;
        }
        run_as_root(Command::new(DEV_CONTAINER), &log).await;
    });
    let _ = timeout(DEV_CONTAINER_PATIENCE, work).await;
}

async fn run_as_root(mut command: Command, mut log: &File) {
    let (Ok(stdout), Ok(stderr)) = (log.try_clone(), log.try_clone()) else { return };
    command.envs([("PATH", PATH), ("HOME", "/root")]).envs(trust::variables());
    command.envs(pam::environment::variables()).stdout(stdout).stderr(stderr);
    let login = Login {
        uid: Uid::ROOT,
        gid: Gid::ROOT,
        groups: Vec::new(),
        has_terminal: false,
        login_id: LoginId::own(auditd::is_enabled()),
        limits: Vec::new(),
    };
    spawn::as_login(&mut command, login);
    let program = command.get_program().to_owned();
    if let Err(error) = tokio::process::Command::from(command).status().await {
        let _ = writeln!(log, "{}: {error}", program.display());
    }
}

pub async fn wait_until_started() {
    while !Path::new(STARTED).exists() {
        sleep(Duration::from_millis(50)).await;
    }
}
