//! The stand-in for Firecracker: the real guest agent over the real disk image, in namespaces on
//! this machine's kernel. It has no auditd and no memory to snapshot, and it is no sandbox.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::Result;
use async_trait::async_trait;
use paddock_agent_host::{
    config::DEFAULT_CACHE_DIR,
    images::TOOLBOX,
    network::TAP,
    platform::jail::connect_in_jail,
    storage::{Folder, Snapshot, reflink},
    vm::{Allocation, Launch, Vmm},
};
use paddock_protocol::{DiskRate, Mebibytes, guest::network_script};
use tokio::net::UnixStream;

/// While a file of this name is in the host's state folder, guests never get ready.
pub const NEVER_READY: &str = "never-ready";
/// A file of this name in the host's state folder makes the next snapshot panic.
pub const PANIC_ONCE: &str = "panic-once";

pub struct StandIn {
    state_dir: PathBuf,
    agent: PathBuf,
}

impl StandIn {
    pub fn new(state_dir: &Path, agent: &Path) -> Result<Self> {
        let folder = state_dir.join("agent");
        if !folder.exists() {
            fs::create_dir(&folder)?;
            fs::copy(agent, folder.join("paddock-guest"))?;
        }
        Ok(Self { state_dir: state_dir.to_owned(), agent: agent.to_owned() })
    }
}

#[async_trait]
impl Vmm for StandIn {
    fn describe(&self) -> String {
        "stand-in".to_owned()
    }

    fn snapshot_key(&self) -> String {
        self.describe()
    }

    fn agent(&self) -> &Path {
        &self.agent
    }

    fn add_tap(&self, _uid: u32) -> String {
        format!("link add {TAP} type veth peer name eth0")
    }

    fn prepare(&self, launch: &Launch<'_>) -> Result<Command> {
        let mut command = Command::new("unshare");
        command.args(["--pid", "--mount", "--uts", "--ipc", "--fork", "--kill-child"]);
        if self.state_dir.join(NEVER_READY).exists() {
            command.args(["sh", "-c", "echo waiting for a root device; exec sleep infinity"]);
            return Ok(command);
        }
        command
            .args(["sh", "-c", r#"exec 3</proc/self/ns/net && exec unshare --net sh -c "$0""#])
            .arg(include_str!("standin.sh"))
            .env("DISK", launch.folder.disk())
            .env("TOOLBOX", TOOLBOX.folder(DEFAULT_CACHE_DIR.as_ref()).join("toolbox.ext4"))
            .env("RUN", launch.folder.runtime_dir())
            .env("AGENT", self.state_dir.join("agent"))
            .env("NETWORK", network_script());
        Ok(command)
    }

    async fn start(&self, _: &Launch<'_>, _pid: i32) -> Result<()> {
        Ok(())
    }

    async fn limit_disks(&self, _: &Folder, _: DiskRate) -> Result<()> {
        Ok(())
    }

    fn needs_balloon(&self, _: &Folder) -> bool {
        false
    }

    async fn resize_balloon(&self, _: &Folder, _: Mebibytes) -> Result<()> {
        anyhow::bail!("the stand-in has no balloon")
    }

    async fn snapshot(&self, folder: &Folder, _: Allocation, into: &Snapshot) -> Result<()> {
        if fs::remove_file(self.state_dir.join(PANIC_ONCE)).is_ok() {
            panic!("a test has asked for this panic");
        }
        reflink(&folder.disk(), &into.disk(), 0o400).await.map(drop)
    }

    async fn thaw(&self, _: &Folder, _: Allocation) -> Result<()> {
        Ok(())
    }

    async fn connect(&self, folder: &Folder) -> Result<UnixStream> {
        connect_in_jail(&folder.runtime_dir().join("link/agent.sock")).await
    }

    /// The kernel unmounts the disk a moment after the guest's last process has ended.
    async fn release(&self, folder: &Folder) -> Result<()> {
        let backs_it = |device: fs::DirEntry| {
            let file = fs::read_to_string(device.path().join("loop/backing_file"));
            file.is_ok_and(|file| file.contains(&folder.id()))
        };
        while fs::read_dir("/sys/block")?.flatten().any(backs_it) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}
