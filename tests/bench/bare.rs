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

use crate::report::{number, numbers};

pub const DIRTY_16_MIB: &str =
    "dd if=/dev/urandom of=/dev/shm/dirty bs=1M count=16 conv=notrunc status=none; echo done";
pub const SETTLE: Duration = Duration::from_secs(10);
const ECHO: &str = "echo up";
const IDLE_PERCENT: f64 = 70.0;
const UID: u32 = 1_999_999_999;
const LIMIT: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const FOLDER: &str = "store/builds/bare";

struct Vm {
    jail: PathBuf,
    process: Child,
}

/// The files that a VM is restored from.
struct Source {
    memory: PathBuf,
    state: PathBuf,
    disk: PathBuf,
    kit: PathBuf,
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

    pub fn measure<const N: usize>(&self, arguments: &str) -> Result<[f64; N]> {
        self.until_host_is_idle();
        let printed = self.bed.on_host(&format!("{} bare {arguments}", self.program)).ok();
        numbers(&printed)?.try_into().ok().with_context(|| format!("{arguments}: {printed}"))
    }

    /// What ends the name of a row that is measured here.
    pub fn mark(&self) -> &'static str {
        if self.bed.is_emulated() { ", emulated" } else { "" }
    }
}

/// Takes the measurement that `arguments` name, and prints its figures.
#[tokio::main]
pub async fn run(arguments: &[&str]) -> Result<()> {
    let (figures, vms) = timeout(LIMIT, measure(arguments)).await??;
    for mut vm in vms {
        vm.process.kill().await?;
    }
    figures.iter().for_each(|figure| println!("{figure}"));
    if fs::exists(FOLDER)? {
        fs::remove_dir_all(FOLDER)?;
    }
    Ok(())
}

/// Also returns the VMs, which still run.
async fn measure(arguments: &[&str]) -> Result<(Vec<f64>, Vec<Vm>)> {
    let [what, mib] = arguments else { return Ok((vec![used_memory()?], Vec::new())) };
    let template = template(mib.parse()?)?;
    let before = used_memory()?;
    let mut started = Instant::now();
    let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
    if ["eight", "memory"].contains(what) {
        let (vms, printed_at) = restore_eight(&template).await?;
        if *what == "eight" {
            return Ok((vec![milliseconds(printed_at - started)], vms));
        }
        sleep(SETTLE).await;
        return Ok((vec![(used_memory()? - before) / 8.0], vms));
    }

    let vm = Vm::restore(&template, 0, ["diff", "fork"].contains(what)).await?;
    let printed_at = vm.run(ECHO).await?;
    let mut forks = Vec::new();
    let times = match *what {
        "restore" => {
            let ended_at = Instant::now();
            vec![printed_at - started, ended_at - started, vm.run(ECHO).await? - ended_at]
        }
        "snapshot" => {
            vm.run(DIRTY_16_MIB).await?;
            started = Instant::now();
            vm.snapshot("Full", "whole").await?;
            vm.resume().await?;
            vec![started.elapsed()]
        }
        "diff" => {
            // The first diff also has all that the restore has touched.
            vm.run(DIRTY_16_MIB).await?;
            let first = vm.synced_diff(&template, "first").await?;
            // A guest drops all its connections just after a snapshot, also one that is new by then.
            sleep(LONGEST_PAUSE).await;
            vm.run(DIRTY_16_MIB).await?;
            started = Instant::now();
            vm.synced_diff(&first, "second").await?;
            vec![started.elapsed()]
        }
        "fork" => {
            let first = vm.synced_diff(&template, "first").await?;
            started = Instant::now();
            (forks, _) = restore_eight(&vm.synced_diff(&first, "second").await?).await?;
            vec![started.elapsed()]
        }
        _ => bail!("there is no measure {what}"),
    };
    forks.push(vm);
    Ok((times.into_iter().map(milliseconds).collect(), forks))
}

/// Returns once a command has ended in each VM, and says when the last of those commands printed.
async fn restore_eight(source: &Source) -> Result<(Vec<Vm>, Instant)> {
    let restore = async |index| {
        let vm = Vm::restore(source, index, false).await?;
        let printed_at = vm.run(ECHO).await?;
        anyhow::Ok((vm, printed_at))
    };
    let (vms, times): (_, Vec<_>) = try_join_all((1..=8).map(restore)).await?.into_iter().unzip();
    Ok((vms, times.into_iter().max().context("no VM has printed")?))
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

fn template(mib: u64) -> Result<Source> {
    let mut all = fs::read_dir(fs::canonicalize("store/templates")?)?
        .flatten()
        .map(|entry| Snapshot(entry.path()));
    let it = all
        .find(|it| fs::metadata(it.memory()).is_ok_and(|file| file.len() == mib << 20))
        .context("no template of that size")?;
    Ok(Source { memory: it.memory(), state: it.state(), disk: it.disk(), kit: it.kit() })
}

fn reflink(from: &Path, to: &Path) -> Result<()> {
    rustix::fs::ioctl_ficlone(File::create(to)?, File::open(from)?)?;
    Ok(chown(to, Some(UID), Some(UID))?)
}

impl Vm {
    async fn restore(source: &Source, index: usize, tracks_dirty_pages: bool) -> Result<Self> {
        let base = std::path::absolute(FOLDER)?;
        let jail = base.join(format!("firecracker/{index}/root"));
        fs::create_dir_all(&jail)?;
        for (name, file) in [
            ("memory", &source.memory),
            ("state", &source.state),
            ("toolbox", &source.kit.join("toolbox")),
        ] {
            fs::hard_link(file, jail.join(name))?;
        }
        reflink(&source.disk, &jail.join("disk"))?;
        let script = format!(
            r#"printf 'tuntap add tap0 mode tap user {UID}\nlink set tap0 up\n' | ip -batch - &&
               exec "$0/jailer" --id {index} --exec-file "$0/firecracker" --uid {UID} --gid {UID} --chroot-base-dir "$1" -- --api-sock api"#
        );
        let mut jailer = tokio::process::Command::new("unshare");
        jailer
            .args(["--net", "sh", "-c", &script])
            .args([&source.kit, &base])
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
        vm.call("PUT /snapshot/load", load).await.map(|()| vm)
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
    async fn synced_diff(&self, base: &Source, name: &str) -> Result<Source> {
        let [memory, state, disk] =
            ["", ".state", ".disk"].map(|end| self.jail.join(format!("{name}{end}")));
        reflink(&base.memory, &memory)?;
        self.snapshot("Diff", name).await?;
        reflink(&self.jail.join("disk"), &disk)?;
        for path in [&memory, &state, &disk, &self.jail] {
            File::open(path)?.sync_all()?;
        }
        self.resume().await?;
        Ok(Source { memory, state, disk, kit: base.kit.clone() })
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

    /// Returns once the script has ended, and says when it first printed.
    async fn run(&self, script: &str) -> Result<Instant> {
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
        let printed_at = Instant::now();
        while !matches!(link.receive().await?, Frame::End { .. }) {}
        Ok(printed_at)
    }

    async fn connect(&self) -> Result<Link<UnixStream>> {
        let mut stream = connect_in_jail(&self.jail.join("vsock")).await?;
        stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
        while stream.read_u8().await? != b'\n' {}
        Ok(Link::connect(stream).await?)
    }
}
