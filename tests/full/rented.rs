//! A rented server: a fresh Debian machine, whose emulated CPU runs real Firecracker.

use std::{
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
};

use paddock_agent_host::{
    config::DEFAULT_CACHE_DIR,
    images::{BASE, TOOLBOX, firecracker, short_hash},
};
use paddock_local::qemu_with_interrupt_fix;
use paddock_tests::{Outcome, SITE, Testbed, World, own_firecracker, quote, shell_line};
use serde_json::json;

pub const FIRST_RELEASE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/0.1.0");
const DIST: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../dist");
pub const SSH: &str = "ssh -o ConnectTimeout=60 renter@rented";

/// The Firecracker that `paddock up` has got.
pub fn cached_firecracker() -> PathBuf {
    let cache = DEFAULT_CACHE_DIR.as_ref();
    let official = Some(firecracker::official_folder(cache)).filter(|folder| folder.exists());
    official.unwrap_or(firecracker::fallback_folder(cache))
}

/// Where the machine has the Firecracker under test.
pub fn newest_firecracker() -> PathBuf {
    let folder = own_firecracker().unwrap_or_else(cached_firecracker);
    Path::new(DEFAULT_CACHE_DIR).join(folder.file_name().unwrap_or_default())
}

fn output_of(command: &mut Command) -> String {
    let ran = command.output().expect("a program");
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    String::from_utf8_lossy(&ran.stdout).into_owned()
}

fn build_image() -> PathBuf {
    static BUILDING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = BUILDING.lock();
    let first = output_of(
        Command::new(format!("{FIRST_RELEASE}/paddock"))
            .args(["host", "prepare", "toolbox", "base"]),
    );
    let mut cached =
        Vec::from([TOOLBOX, BASE].map(|recipe| recipe.folder(DEFAULT_CACHE_DIR.as_ref())));
    cached.extend(
        first.lines().map(PathBuf::from).chain([cached_firecracker()]).chain(own_firecracker()),
    );
    let script = include_str!("machine.sh");
    let hash = short_hash(format!("{script}{cached:?}").as_bytes());
    let folder = PathBuf::from(format!("{}/machine-{hash}", env!("CARGO_TARGET_TMPDIR")));
    if !folder.join("disk").exists() {
        output_of(Command::new("rm").args(["-rf", "--one-file-system"]).arg(&folder));
        std::fs::create_dir_all(&folder).expect("a folder for the machine");
        output_of(Command::new("sh").args(["-c", script, "sh"]).args(cached).current_dir(&folder));
    }
    folder
}

/// The laptop has what `make dist` has built: the client on its path, and `paddock.deb`.
pub struct Rented(World);

impl Deref for Rented {
    type Target = World;

    fn deref(&self) -> &World {
        &self.0
    }
}

impl Rented {
    pub fn boot() -> Self {
        let image = build_image().display().to_string();
        let mut world =
            World::create(&World::unique_name(), &Testbed::programs(), false).expect("a world");
        let forwards =
            [22, 80, 2222, 7420].map(|port| format!(",hostfwd=tcp:{SITE}:{port}-:{port}")).concat();
        let qemu = shell_line(&qemu_with_interrupt_fix(&world.folder).expect("a library"));
        world.background(
            "machine",
            &format!(
                "env TMPDIR=$TESTBED {qemu} -nodefaults -display none -serial stdio -accel tcg,thread=single -smp 1 -cpu EPYC,+svm,+npt,check=off -m 6144 \
                 -kernel {image}/vmlinuz -initrd {image}/initrd -append 'root=/dev/vda rw console=ttyS0 quiet mitigations=off net.ifnames=0' \
                 -drive file={image}/disk,format=raw,if=virtio,snapshot=on -netdev user,id=net,ipv6=off{forwards} -device virtio-net-pci,netdev=net,romfile="
            ),
        );
        world.run(&format!("mkdir bin; tar -xf {DIST}/paddock-linux-x86_64.tar.gz -C bin; cp {DIST}/*.deb paddock.deb")).ok();
        world.set("PATH", &world.run("echo $TESTBED/bin:$PATH").ok()).expect("a variable");
        world.write("ssh/config", format!("Host rented\n  HostName {SITE}\n  IdentityFile {image}/key\n  StrictHostKeyChecking accept-new\n"));
        world.wait_until(&format!(
            "{SSH} sudo tee /usr/local/share/ca-certificates/testbed.crt <ca.crt"
        ));
        let machine = Self(world);
        machine.as_root("update-ca-certificates").ok();
        machine
    }

    /// Writes `settings.json`, with what the emulation and the mock internet need, and any more keys of `host.toml`.
    pub fn write_settings(&self, firecracker: &Path, more: &[(&str, &str)]) {
        let mock = ["198.51.100.8/29"];
        let mut host = json!({
            "emulated": true, "deadline_factor": 10.0, "firecracker_dir": firecracker,
            "trusted_cas": ["/usr/local/share/ca-certificates/testbed.crt"], "egress": {"permit_ranges": mock},
        });
        more.iter().for_each(|(key, value)| host[key] = json!(value));
        let settings = json!({"paddock_host_settings": host, "paddock_server_settings": {"permit_ranges": mock}});
        self.write("settings.json", settings.to_string());
    }

    pub fn as_root(&self, script: &str) -> Outcome {
        self.run(&format!("{SSH} sudo sh -ec {}", quote(&quote(script))))
    }

    /// The laptop has no Ansible.
    pub fn install(&self, flags: &str) -> Outcome {
        self.run(&format!(
            "unshare --mount sh -c 'mount --bind /dev/null /usr/bin/ansible-playbook; exec \"$@\"' sh \
             paddock install renter@rented --package paddock.deb {flags} 2>&1 | tee -a install.log"
        ))
    }
}
