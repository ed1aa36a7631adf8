//! The peer of the VM rows: the jailer and Firecracker with nothing around them. This program runs
//! in the host's state folder, and restores the snapshot that Paddock restores.
//!
//! A bare VM has a tap and its own disk. It has no cgroup, firewall, identity or audit, and nothing is synced.

use std::{
    fs::{self, File},
    os::unix::fs::chown,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use paddock_agent_host::{platform::jail::connect_in_jail, storage::Snapshot};
use paddock_protocol::{
    ChannelId,
    guest::{Attach, Command, Frame, Link, Process, Request, Target, VSOCK_PORT},
};
use paddock_tests::{ORIGIN, Testbed, eventually};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    process::Child,
    time::{sleep, timeout},
};

use crate::report::number;

pub const DIRTY_16_MIB: &str =
    "dd if=/dev/urandom of=/dev/shm/dirty bs=1M count=16 conv=notrunc status=none; echo done";
pub const SETTLE: Duration = Duration::from_secs(10);
const IDLE_PERCENT: f64 = 70.0;
const UID: u32 = 1_999_999_999;
const LIMIT: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const FOLDER: &str = "store/builds/bare";

struct Vm {
    jail: PathBuf,
    process: Child,
}

/// Takes this program's measurements on a testbed's host.
pub struct Bare<'a> {
    bed: &'a Testbed,
    program: String,
}

impl<'a> Bare<'a> {
    /// An emulated host is given this program, and room for a parent and eight forks.
    pub fn on(bed: &'a Testbed) -> Self {
        if !bed.is_emulated() {
            return Self { bed, program: crate::own_path() };
        }
        bed.run(&format!("strip -o www/bench {}", crate::own_path())).ok();
        bed.on_host(&format!(
            "busybox wget -qO ../bench http://{ORIGIN}/files/bench; chmod +x ../bench"
        ))
        .ok();
        let room = r#"'/^\[capacity\]/a cpus = 16\nmemory = "20G"\ndisk = "40G"'"#;
        bed.on_host(&format!("sed -i {room} /etc/paddock/host.toml")).ok();
        bed.kill_host_agent();
        bed.restart_host_agent();
        eventually(
            || bed.run("paddock host ls --json").json(),
            |hosts| hosts[0]["capacity"]["cpus"] == 16,
        );
        Self { bed, program: "../bench".to_owned() }
    }

    /// Keeps what one side leaves to do, such as a delete or a new spare, out of the other side's time.
    pub fn until_host_is_idle(&self) {
        let idle_ticks = "$(head -n 1 /proc/stat | cut -d ' ' -f 6)";
        let look = format!(
            "before={idle_ticks}; sleep 0.5; echo $((({idle_ticks} - before) * 2 / $(nproc)))"
        );
        eventually(
            || number(&self.bed.on_host(&look).ok()).unwrap_or_default(),
            |percent| *percent >= IDLE_PERCENT,
        );
    }

    pub fn measure(&self, arguments: &str) -> Result<f64> {
        self.until_host_is_idle();
        number(&self.bed.on_host(&format!("{} bare {arguments}", self.program)).ok())
    }

    /// What ends the name of a row that is measured here.
    pub fn mark(&self) -> &'static str {
        if self.bed.is_emulated() { ", emulated" } else { "" }
    }
}

/// Takes the measurement that `arguments` name, and prints its figure.
#[tokio::main]
pub async fn run(arguments: &[&str]) -> Result<()> {
    let measure = async {
        let [what, mib, count] = arguments else {
            return used_memory().map(|used| (used, Vec::new()));
        };
        let snapshot = template(mib.parse()?)?;
        let before = used_memory()?;
        let mut started = Instant::now();
        let restore = |index| Vm::restore(&snapshot, index, *what == "diff");
        let vms = try_join_all((0..count.parse()?).map(restore)).await?;
        match *what {
            "restore" => {}
            "snapshot" => {
                vms[0].run(DIRTY_16_MIB).await?;
                started = Instant::now();
                vms[0].snapshot("Full", "whole").await?;
                vms[0].resume().await?;
            }
            "diff" => {
                // The first diff also has all that the restore has touched.
                vms[0].run(DIRTY_16_MIB).await?;
                vms[0].synced_diff("memory", "first").await?;
                vms[0].run(DIRTY_16_MIB).await?;
                started = Instant::now();
                vms[0].synced_diff("first", "second").await?;
            }
            "memory" => {
                sleep(SETTLE).await;
                return Ok(((used_memory()? - before) / vms.len() as f64, vms));
            }
            _ => bail!("there is no measure {what}"),
        }
        Ok((started.elapsed().as_secs_f64() * 1e3, vms))
    };
    let (figure, vms) = timeout(LIMIT, measure).await??;
    for mut vm in vms {
        vm.process.kill().await?;
    }
    println!("{figure}");
    if fs::exists(FOLDER)? {
        fs::remove_dir_all(FOLDER)?;
    }
    Ok(())
}

/// MiB that the kernel cannot take back, whether processes or the kernel itself hold them.
fn used_memory() -> Result<f64> {
    let kinds = [
        "AnonPages",
        "Shmem",
        "SUnreclaim",
        "KernelStack",
        "PageTables",
        "SecPageTables",
        "Percpu",
    ];
    let listed = fs::read_to_string("/proc/meminfo")?;
    let lines = listed
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(|(kind, _)| kinds.contains(kind));
    lines.map(|(_, size)| Ok(size.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)).sum()
}

fn template(mib: u64) -> Result<Snapshot> {
    let mut all = fs::read_dir(fs::canonicalize("store/templates")?)?
        .flatten()
        .map(|entry| Snapshot(entry.path()));
    all.find(|it| fs::metadata(it.memory()).is_ok_and(|file| file.len() == mib << 20))
        .context("no template of that size")
}

fn reflink(from: &Path, to: &Path) -> Result<()> {
    rustix::fs::ioctl_ficlone(File::create(to)?, File::open(from)?)?;
    Ok(chown(to, Some(UID), Some(UID))?)
}

impl Vm {
    /// Returns once a command in the VM has printed.
    async fn restore(snapshot: &Snapshot, index: usize, tracks_dirty_pages: bool) -> Result<Self> {
        let base = std::path::absolute(FOLDER)?;
        let jail = base.join(format!("firecracker/{index}/root"));
        fs::create_dir_all(&jail)?;
        for (name, file) in [
            ("memory", snapshot.memory()),
            ("state", snapshot.state()),
            ("toolbox", snapshot.kit().join("toolbox")),
        ] {
            fs::hard_link(file, jail.join(name))?;
        }
        reflink(&snapshot.disk(), &jail.join("disk"))?;
        let script = format!(
            r#"printf 'tuntap add tap0 mode tap user {UID}\nlink set tap0 up\n' | ip -batch - &&
               exec "$0/jailer" --id {index} --exec-file "$0/firecracker" --uid {UID} --gid {UID} --chroot-base-dir "$1" -- --api-sock api"#
        );
        let mut jailer = tokio::process::Command::new("unshare");
        jailer
            .args(["--net", "sh", "-c", &script])
            .args([snapshot.kit(), base])
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        let vm = Self { jail, process: jailer.kill_on_drop(true).spawn()? };
        let mut pause = Duration::from_millis(1);
        while connect_in_jail(&vm.jail.join("api")).await.is_err() {
            sleep(pause).await;
            pause = pause.mul_f32(1.1);
        }
        let memory = json!({"backend_type": "File", "backend_path": "memory"});
        let mut load = json!({"snapshot_path": "state", "mem_backend": memory, "resume_vm": true});
        if tracks_dirty_pages {
            // The newer name is unknown to 1.12, and every version takes this one.
            load["enable_diff_snapshots"] = true.into();
        }
        vm.call("PUT /snapshot/load", load).await?;
        vm.run("echo up").await.context("a bare VM does not answer").map(|()| vm)
    }

    /// Leaves the VM paused.
    async fn snapshot(&self, kind: &str, name: &str) -> Result<()> {
        self.call("PATCH /vm", json!({"state": "Paused"})).await?;
        let state = format!("{name}.state");
        self.call(
            "PUT /snapshot/create",
            json!({"snapshot_type": kind, "snapshot_path": state, "mem_file_path": name}),
        )
        .await
    }

    /// The least that gives a whole snapshot which survives a power cut: the memory, the state and the disk.
    async fn synced_diff(&self, base: &str, name: &str) -> Result<()> {
        let [memory, state, disk] =
            ["", ".state", ".disk"].map(|end| self.jail.join(format!("{name}{end}")));
        reflink(&self.jail.join(base), &memory)?;
        self.snapshot("Diff", name).await?;
        reflink(&self.jail.join("disk"), &disk)?;
        for path in [&memory, &state, &disk, &self.jail] {
            File::open(path)?.sync_all()?;
        }
        self.resume().await
    }

    async fn resume(&self) -> Result<()> {
        self.call("PATCH /vm", json!({"state": "Resumed"})).await
    }

    async fn call(&self, route: &str, body: Value) -> Result<()> {
        let mut api = connect_in_jail(&self.jail.join("api")).await?;
        let body = body.to_string();
        let mut status = String::new();
        api.write_all(
            format!("{route} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
        )
        .await?;
        BufReader::new(api).read_line(&mut status).await?;
        ensure!(status.contains(" 204"), "{route}: {status}");
        Ok(())
    }

    /// Returns at the script's first output.
    async fn run(&self, script: &str) -> Result<()> {
        // A connection that is made just after a restore can hang, and the peer must not lose by that.
        let mut attempts = FuturesUnordered::new();
        let mut pause = Duration::from_millis(10);
        let mut link = loop {
            attempts.push(self.connect());
            let first_success = async {
                loop {
                    match attempts.next().await {
                        Some(Ok(link)) => break link,
                        Some(Err(_)) => {}
                        None => std::future::pending().await,
                    }
                }
            };
            match timeout(pause, first_success).await {
                Ok(link) => break link,
                Err(_) => pause = (pause * 2).min(LONGEST_PAUSE),
            }
        };
        let process = Process {
            command: Command::Argv(["sh", "-c", script].map(String::from).into()),
            ..Process::default()
        };
        let attach = Attach {
            channel: ChannelId::generate(),
            received: 0,
            open: Some(Target::Process(process)),
        };
        link.call(Request::Attach(Box::new(attach))).await?;
        ensure!(matches!(link.receive().await?, Frame::Data { .. }), "the command printed nothing");
        Ok(())
    }

    async fn connect(&self) -> Result<Link<UnixStream>> {
        let mut stream = connect_in_jail(&self.jail.join("vsock")).await?;
        stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
        while stream.read_u8().await? != b'\n' {}
        Ok(Link::connect(stream).await?)
    }
}
