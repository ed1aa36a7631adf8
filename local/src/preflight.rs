//! `host check`: whether this machine can be a host. Nothing is changed, and nothing is sent.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use paddock_agent_host::{
    config::Config,
    platform::{
        machine,
        programs::{command, run},
    },
    vm::firecracker::probe,
};
use paddock_client::check::{Check, Status};
use paddock_protocol::Mebibytes;
use paddock_server::config::Defaults;

use crate::disk_space;

const OLDEST_KERNEL: [u32; 2] = [5, 10];
/// A host's store, its VMs' network and its firewall need these.
const MODULES: [&str; 4] = ["loop", "nf_tables", "tun", "xfs"];
/// An upgrade needs room for the new images beside the old.
const UPGRADE_SPACE: Mebibytes = Mebibytes::gib(3);
/// With less, the store has no room for one session of the default size.
const COMFORTABLE_SPACE: Mebibytes = Mebibytes::gib(32);
/// A request that is signed for AWS is refused past this difference.
const LARGEST_CLOCK_OFFSET: u64 = 300;
const GATEWAY_PORT: u16 = 2222;
const PROBE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Preflight {
    /// A port that must be free. Give it once for each port [default: none]
    #[arg(long, value_name = "PORT")]
    port: Vec<u16>,
    /// How far this machine's clock is ahead of another's that is taken to be right
    #[arg(long, value_name = "SECONDS", default_value_t = 0, allow_negative_numbers = true)]
    clock_offset: i64,
}

impl Preflight {
    pub async fn checks(self) -> Vec<Check> {
        let is_serving =
            systemd_says("systemctl", &["is-active", "paddock-server"], "active").await;
        let required = |name, outcome| Check::new(name, Status::Failed, outcome);
        vec![
            required("kvm", check_kvm().await),
            required("cpu", probe::check_cpu().map(|()| machine::cpu_model())),
            required("system", check_system()),
            required("kernel", check_kernel(&machine::kernel()).await),
            required("cgroups", probe::check_controllers().map(|()| "version 2".to_owned())),
            Check::new("memory", Status::Warning, check_memory(machine::memory())),
            check_disk(&Config::default().state_dir),
            required(
                "ports",
                if is_serving {
                    Ok("in use by Paddock".to_owned())
                } else {
                    check_ports(&self.port)
                },
            ),
            check_clock(self.clock_offset, follows_time_server().await),
            Check::new("network", Status::Warning, check_network()),
        ]
    }
}

pub async fn follows_time_server() -> bool {
    systemd_says("timedatectl", &["show", "--property=NTPSynchronized", "--value"], "yes").await
}

async fn systemd_says(program: &str, arguments: &[&str], answer: &str) -> bool {
    run(command(program).args(arguments)).await.is_ok_and(|said| said.trim() == answer)
}

pub async fn check_kvm() -> Result<String> {
    probe::check_cpu().and_then(|()| probe::check_device())?;
    #[cfg(target_arch = "x86_64")]
    {
        let probe = tokio::task::spawn_blocking(probe::run_tiny_guest);
        let ran = tokio::time::timeout(PROBE_LIMIT, probe).await.context("a probe guest hung");
        ran.and_then(|joined| joined?)
            .context("KVM does not work. Run this as root, on a bare-metal machine")?;
    }
    Ok("a probe guest ran".to_owned())
}

fn check_system() -> Result<String> {
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let root = mounts.lines().rev().find_map(|line| line.split_once(" / ")?.1.split(' ').next());
    ensure!(
        !matches!(root, Some("overlay" | "tmpfs" | "nfs" | "nfs4")),
        "this is a rescue system or a container, and not a system on a disk. At Hetzner, run `installimage`, choose Debian 13, and reboot"
    );
    ensure!(
        Path::new("/run/systemd/system").exists(),
        "systemd is not running. Install Debian 13 or Ubuntu 24.04"
    );
    let release = fs::read_to_string("/etc/os-release")?;
    let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    Ok(name.unwrap_or("Linux").trim_matches('"').to_owned())
}

async fn check_kernel(release: &str) -> Result<String> {
    let numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let [major, minor] = OLDEST_KERNEL;
    ensure!(
        numbers.ge(OLDEST_KERNEL),
        "Firecracker needs Linux {major}.{minor}, and this is {release}. Upgrade the system, and reboot"
    );
    let found = run(command("modprobe").args(["--dry-run", "--all"]).args(MODULES)).await;
    found.with_context(|| {
        let modules = MODULES.join(", ");
        format!("Linux {release} needs the modules {modules}. Install kmod and the distribution's own kernel, and reboot")
    })?;
    Ok(format!("Linux {release}"))
}

fn check_memory(memory: Mebibytes) -> Result<String> {
    let session = Defaults::default().memory;
    ensure!(
        memory.0 >= session.0 + 1024,
        "{memory} is too little for a session of the default {session}. Add memory, or lower `[defaults]` in the server's settings"
    );
    Ok(format!("{}G", memory.0 / 1024))
}

fn check_disk(state_dir: &Path) -> Check {
    if state_dir.join("store").exists() {
        return Check::new("disk", Status::Failed, disk_space::require(state_dir, UPGRADE_SPACE));
    }
    match disk_space::check(state_dir) {
        Ok(_) => {
            Check::new("disk", Status::Warning, disk_space::require(state_dir, COMFORTABLE_SPACE))
        }
        failure => Check::new("disk", Status::Failed, failure),
    }
}

fn check_ports(ports: &[u16]) -> Result<String> {
    for &port in ports {
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).with_context(|| {
            let way_round = match port {
                GATEWAY_PORT => ", or move the gateway with `ssh_listen` in the server's settings",
                _ => "",
            };
            format!("port {port} is taken. Stop the program that `ss -ltnp 'sport = {port}'` names{way_round}")
        })?;
    }
    let ports = Vec::from_iter(ports.iter().map(u16::to_string)).join(", ");
    Ok(if ports.is_empty() {
        "none was named with --port".to_owned()
    } else {
        format!("free: {ports}")
    })
}

/// If this machine follows a time server, the other clock is the wrong one.
pub fn check_clock(offset: i64, is_synchronised: bool) -> Check {
    const REMEDY: &str = "Run `apt-get install systemd-timesyncd; timedatectl set-ntp true`";
    let seconds = offset.unsigned_abs();
    let (status, detail) = match (is_synchronised, seconds > LARGEST_CLOCK_OFFSET) {
        (true, false) => (Status::Ok, "follows a time server".to_owned()),
        (true, true) => (Status::Warning, format!("your own clock is {seconds} s off. Set it")),
        (false, false) => {
            (Status::Warning, format!("it follows no time server, and will drift. {REMEDY}"))
        }
        (false, true) => (Status::Failed, format!("it is {seconds} s off. {REMEDY}")),
    };
    Check::with_status("clock", status, detail)
}

fn check_network() -> Result<String> {
    ensure!(
        paddock_trust::address::has_ipv4(),
        "it has no route by IPv4, so sessions cannot reach sites that lack IPv6, such as GitHub. Add an IPv4 address, or set `proxy` under `[egress]`"
    );
    Ok("has a route by IPv4".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clock_that_is_both_far_off_and_adrift_stops_an_install() {
        let statuses = [(2, true), (-900, true), (2, false), (-900, false)]
            .map(|(offset, is_synchronised)| check_clock(offset, is_synchronised).status);
        assert_eq!(statuses, [Status::Ok, Status::Warning, Status::Warning, Status::Failed]);
    }

    #[tokio::test]
    async fn an_old_kernel_and_a_taken_port_are_named() {
        for release in ["5.4.0-216-generic", "4.19.0-27-amd64"] {
            assert!(
                check_kernel(release).await.unwrap_err().to_string().contains("needs Linux 5.10")
            );
        }
        let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = taken.local_addr().unwrap().port();
        assert!(
            check_ports(&[port])
                .unwrap_err()
                .to_string()
                .contains(&format!("port {port} is taken"))
        );
    }
}
