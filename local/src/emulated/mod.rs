//! The emulated host: one QEMU machine whose CPU pretends to have AMD-V, so that the real host
//! agent, jailer, Firecracker and nftables run where there is no KVM.
//!
//! The machine boots the toolbox read-only. Paddock's binaries and the host's configuration arrive in
//! the initramfs, and the images on read-only disks. All that persists is on one XFS disk. The second
//! serial port runs commands for whoever can open `emulated/control.sock`.

mod interrupt_fix;

use std::{
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use paddock_agent_host::{
    config::{Config, DEFAULT_CACHE_DIR},
    images::{
        initramfs::{self, Initramfs},
        short_hash,
    },
    platform::{
        jail::connect_in_jail,
        machine,
        programs::{self, run},
    },
};
use paddock_client::{output::Progress, saved};
use paddock_protocol::Mebibytes;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    time::timeout,
};

pub use self::interrupt_fix::qemu_with_interrupt_fix;
use crate::{
    daemon::log_variables, installation::Installation, prepare::Prepared, settings::Settings,
};

/// In QEMU's user networking, these addresses stand for this machine's loopback and its resolver.
const OUR_LOOPBACK: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
const OUR_RESOLVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
const MAX_MEMORY: Mebibytes = Mebibytes::gib(6);
/// The file is sparse, so unused space costs nothing.
const DEFAULT_DISK: Mebibytes = Mebibytes::gib(64);
const DEADLINE_FACTOR: f64 = 10.0;
/// The host has a limit of its own for pausing its sessions, which is shorter.
const POWER_OFF_TIMEOUT: Duration = Duration::from_mins(28);
const FIRECRACKER_DIR: &str = "/opt/firecracker";

/// Lays out the machine's files, and returns the command that runs it.
pub async fn command(
    installation: &Installation,
    settings: &Settings,
    prepared: &Prepared,
    config: Config,
) -> Result<Command> {
    let folder = installation.path("emulated");
    saved::make_private_folder(&folder)?;
    let data = folder.join("data.xfs");
    if !data.exists() {
        let staging = folder.join("draft");
        File::create(&staging)?.set_len(settings.store_size.unwrap_or(DEFAULT_DISK).bytes())?;
        run(programs::command("mkfs.xfs")
            .args(["-q", "-m", "reflink=1", "-L", "paddock"])
            .arg(&staging))
        .await?;
        fs::rename(staging, &data)?;
    }
    // The machine grows its filesystem as it boots.
    if let Some(size) = settings.store_size
        && size.bytes() > data.metadata()?.len()
    {
        File::options().write(true).open(&data)?.set_len(size.bytes())?;
    }
    let in_cache =
        |cached: &Path| Path::new(DEFAULT_CACHE_DIR).join(cached.file_name().unwrap_or_default());
    let cached = [&prepared.toolbox]
        .into_iter()
        .chain(&prepared.templates)
        .map(|image| (image, in_cache(image)));
    let images =
        [(&prepared.firecracker, PathBuf::from(FIRECRACKER_DIR))].into_iter().chain(cached);
    let mut disks =
        vec![(prepared.toolbox.join("toolbox.ext4"), "readonly=on"), (data, "discard=unmap")];
    let mut mounts = String::from("/dev/vdb /var/lib/paddock xfs noatime,discard\n");
    for (letter, (source, target)) in ('c'..).zip(images) {
        disks.push((
            folder_as_disk(source, &folder.join(format!("vd{letter}.ext4"))).await?,
            "readonly=on",
        ));
        mounts.push_str(&format!("/dev/vd{letter} {} ext4 ro\n", target.display()));
    }
    let archive = folder.join("initramfs");
    fs::write(&archive, build_initramfs(settings, prepared, config, &mounts).await?)?;

    let memory = Mebibytes(machine::memory().0 / 4 * 3).min(MAX_MEMORY);
    let escaped = |path: &Path| path.to_string_lossy().replace(',', ",,");
    let mut qemu = qemu_with_interrupt_fix(&folder)?;
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
        // With two CPUs and multi-threaded emulation, the kernel panics after some restores.
        .args(["-accel", "tcg,thread=single", "-smp", "1", "-cpu", "EPYC,+svm,+npt,check=off"])
        // Names the CPU's thread, so that the thread can be given a core of its own.
        .args(["-name", "paddock,debug-threads=on"])
        .args(["-m", &memory.0.to_string(), "-sandbox", "on,spawn=deny"])
        .args(["-append", "console=ttyS0 quiet loglevel=3 mitigations=off panic=-1 net.ifnames=0"])
        .args(["-netdev", "user,id=net,ipv6=off", "-device", "virtio-net-pci,netdev=net,romfile="])
        .args(["-chardev", "stdio,id=log,signal=off", "-serial", "chardev:log"])
        .args([
            "-serial",
            &format!("unix:{},server=on,wait=off", escaped(&folder.join("control.sock"))),
        ]);
    qemu.arg("-kernel").arg(prepared.toolbox.join("vmlinuz")).arg("-initrd").arg(archive);
    for (file, option) in disks {
        qemu.args(["-drive", &format!("file={},format=raw,if=virtio,{option}", escaped(&file))]);
    }
    Ok(qemu)
}

/// Copies a folder into a disk image, since Debian's cloud kernel can mount no shared folder.
async fn folder_as_disk(source: &Path, disk: &Path) -> Result<PathBuf> {
    let mut used = 0;
    let mut contents = String::new();
    for entry in
        fs::read_dir(source).with_context(|| format!("cannot read {}", source.display()))?
    {
        let (path, file) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
        used += file.len();
        contents.push_str(&format!("{} {} {}\n", path.display(), file.len(), file.mtime()));
    }
    let stamp = short_hash(contents.as_bytes());
    let stamp_file = disk.with_extension("stamp");
    if fs::read_to_string(&stamp_file).ok().as_ref() != Some(&stamp) {
        let _ = fs::remove_file(&stamp_file);
        File::create(disk)?.set_len(used + used / 4 + (64 << 20))?;
        let mut mkfs = programs::command("mkfs.ext4");
        run(mkfs.args(["-q", "-b", "4096", "-O", "^has_journal", "-d"]).arg(source).arg(disk))
            .await?;
        File::open(disk)?.sync_all()?;
        fs::write(stamp_file, stamp)?;
    }
    Ok(disk.to_owned())
}

async fn build_initramfs(
    settings: &Settings,
    prepared: &Prepared,
    outside: Config,
    mounts: &str,
) -> Result<Vec<u8>> {
    let mut archive = Initramfs::with_modules(&prepared.toolbox)?;
    archive.file("init", include_bytes!("init.sh"));
    archive.file("busybox", &fs::read(prepared.toolbox.join("busybox"))?);
    // Everything under `overlay` is laid over the toolbox.
    for folder in ["", "/etc", "/etc/paddock", "/usr", "/usr/local", "/usr/local/bin"] {
        archive.folder(&format!("overlay{folder}"));
    }
    let mut cas = Vec::new();
    for (index, path) in outside.trusted_cas.iter().enumerate() {
        cas.push(format!("/etc/paddock/ca-{index}.crt").into());
        archive.file(&format!("overlay/etc/paddock/ca-{index}.crt"), &fs::read(path)?);
    }
    let config = toml::to_string(
        &seen_from_inside(settings, Config { trusted_cas: cas, ..outside }).await?,
    )?;
    for (name, content) in [
        ("usr/local/bin/paddock", fs::read(std::env::current_exe()?)?),
        ("usr/local/bin/paddock-guest", fs::read(initramfs::installed_agent()?)?),
        ("usr/local/bin/boot", include_bytes!("boot.sh").to_vec()),
        ("etc/paddock/host.toml", config.into_bytes()),
        ("etc/paddock/environment", log_variables().join("\n").into_bytes()),
        ("etc/fstab", mounts.as_bytes().to_vec()),
        ("etc/hosts", fs::read("/etc/hosts").unwrap_or_default()),
        ("etc/paddock/system-cas.pem", fs::read("/etc/ssl/certs/ca-certificates.crt")?),
    ] {
        archive.file(&format!("overlay/{name}"), &content);
    }
    Ok(archive.finish())
}

/// Translates the host's configuration into the emulated machine's addresses and paths.
async fn seen_from_inside(settings: &Settings, mut config: Config) -> Result<Config> {
    let translate = |address: IpAddr, local: Ipv4Addr| {
        if address.is_loopback() { local.into() } else { address }
    };
    let server = SocketAddr::new(translate(settings.api().ip(), OUR_LOOPBACK), settings.port);
    config.server = Some(format!("https://{server}").parse()?);

    let resolvers = paddock_agent_host::egress::system_resolvers().unwrap_or_default().into_iter();
    let egress = &mut config.egress;
    egress.resolvers =
        resolvers.map(|address| translate(address, OUR_RESOLVER)).filter(IpAddr::is_ipv4).collect();
    if egress.resolvers.is_empty() {
        egress.resolvers.push(OUR_RESOLVER.into());
    }
    // However wide `permit_ranges` is, it must not open this machine's loopback.
    egress.forbid_ranges.push(IpNet::new(OUR_LOOPBACK.into(), 24)?.trunc());
    let listed = run(programs::command("ip").args(["-4", "-oneline", "address"])).await?;
    let addresses = listed
        .lines()
        .filter_map(|line| line.split_whitespace().nth(3)?.split('/').next()?.parse().ok());
    egress.own_addresses = addresses.collect();
    Ok(Config {
        state_dir: Config::default().state_dir,
        firecracker_dir: Some(FIRECRACKER_DIR.into()),
        deadline_factor: DEADLINE_FACTOR,
        emulated: true,
        ..config
    })
}

/// The emulated clock starts from whole seconds, which would put its events out of order.
pub async fn set_clock(installation: &Installation) -> Result<()> {
    // The first call loads `date`, so that the second call sets the time with little delay.
    for _ in 0..2 {
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64();
        timeout(Duration::from_secs(60), control(installation, &format!("date --set @{now}")))
            .await??;
    }
    Ok(())
}

pub async fn stop(installation: &Installation) -> Result<()> {
    let Some(qemu) = installation.daemon("host").process() else { return Ok(()) };
    let progress = Progress::start("Powering off the emulated host");
    let power_off = async {
        // A machine that is still booting does not hear us.
        while let Ok(Err(_)) | Err(_) =
            timeout(Duration::from_secs(5), control(installation, "true")).await
        {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        let _ = control(installation, "power_off").await;
        std::future::pending::<()>().await
    };
    tokio::select! {
        () = qemu.exited() => {}
        _ = timeout(POWER_OFF_TIMEOUT, power_off) => qemu.kill().await?,
    }
    progress.done();
    Ok(())
}

async fn control(installation: &Installation, line: &str) -> Result<()> {
    let mut port = connect_in_jail(&installation.path("emulated/control.sock")).await?;
    port.write_all(format!("{line}\n").as_bytes()).await?;
    let mut lines = BufReader::new(port).lines();
    while let Some(answer) = lines.next_line().await? {
        match answer.strip_prefix("status=") {
            Some("0") => return Ok(()),
            Some(status) => bail!("`{line}` ended with {status} in the emulated host"),
            None => {}
        }
    }
    bail!("the emulated host has stopped")
}
