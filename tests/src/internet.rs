//! The mock internet: dnsmasq and nginx in a network namespace of their own. Every `*.test` name
//! leads there.

use std::path::Path;

use anyhow::Result;
use paddock_agent_host::{config::DEFAULT_CACHE_DIR, images::TOOLBOX};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};

use crate::{SITE, World};

pub const ORIGIN: &str = "198.51.100.10";
/// A second address of the same server.
pub const MOVED: &str = "198.51.100.11";
/// A third address, in a range that the testbed's operator forbids.
pub const FORBIDDEN: &str = "198.51.100.12";
/// A fourth address, which is special-purpose and not permitted.
pub const UNLISTED: &str = "198.51.100.200";
pub const ORIGIN_V6: &str = "2001:db8::10";
/// Flags for `paddock up` that permit and forbid those ranges.
pub const RANGES: &str = "--permit-range 198.51.100.8/29 --forbid-range 198.51.100.12/30";

/// In the testbed these names lead to the mock, so that runs are tested with the settings that
/// users get.
const PROVIDERS: [&str; 8] = [
    "api.anthropic.com",
    "api.openai.com",
    "generativelanguage.googleapis.com",
    "openrouter.ai",
    "acme.openai.azure.com",
    "bedrock-runtime.us-east-1.amazonaws.com",
    "github.com",
    "api.github.com",
];

fn start(world: &World) -> Result<()> {
    make_certificates(world)?;
    let addresses = [ORIGIN, MOVED, FORBIDDEN, UNLISTED].join(" ");
    let script = include_str!("internet.sh");
    let providers = PROVIDERS.join("/");
    world
        .run(&format!(
            "site={SITE} origin={ORIGIN} addresses='{addresses}' origin_v6={ORIGIN_V6} providers={providers}\n{script}"
        ))
        .ok();
    Ok(())
}

fn make_certificates(world: &World) -> Result<()> {
    let mut ca = CertificateParams::default();
    ca.distinguished_name.push(DnType::CommonName, "Paddock testbed");
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

    let names = ["origin.test", "*.origin.test", "*.a.test"]
        .into_iter()
        .chain(PROVIDERS)
        .map(String::from)
        .collect::<Vec<_>>();
    let mut origin = CertificateParams::new(names)?;
    let key = KeyPair::generate()?;
    origin.use_authority_key_identifier_extension = true;
    world.write("ca.crt", ca.pem());
    world.write("ca.key", ca.key().serialize_pem());
    world.write("origin.crt", origin.signed_by(&key, &ca)?.pem());
    world.write("origin.key", key.serialize_pem());
    Ok(())
}

impl World {
    /// A world with a mock internet. Unless `detached`, the world ends with this process at the latest.
    pub fn create(name: &str, programs: &Path, detached: bool) -> Result<Self> {
        let world = Self::empty(name, programs, detached)?;
        start(&world)?;
        Ok(world)
    }

    /// How many packets have reached the mock internet, apart from IPv6 neighbour discovery.
    pub fn packets_seen(&self) -> u64 {
        let listed = self.on_internet("nft --json list counter inet mock seen").json();
        listed["nftables"][1]["counter"]["packets"].as_u64().unwrap_or_else(|| panic!("{listed}"))
    }

    /// Serves `/app/` and `/git/`, WebSocket on port 8002 and gRPC on 8003.
    pub fn start_origins(&self) {
        self.write("origins.py", include_str!("origins.py"));
        self.write("lfs.py", include_str!("lfs.py"));
        self.run("touch seen.log").ok();
        self.background("origins", "nsenter --net=internet.ns /usr/bin/python3 origins.py");
        self.wait_for_text("origins.log", "ready");
    }

    /// Serves the three model APIs, and GitHub with the repository `acme/web`, whose checkout is
    /// `web`. The team gets a key for each provider.
    pub fn start_providers(&self) {
        self.write("providers.py", include_str!("providers.py"));
        self.run("touch calls.log").ok();
        self.write("forges.py", include_str!("forges.py"));
        self.background("forges", "nsenter --net=internet.ns /usr/bin/python3 forges.py");
        self.background("providers", "nsenter --net=internet.ns /usr/bin/python3 providers.py");
        self.run(
            "git init -qb main web; cd web; git config user.name Tester; git config user.email tester@a.test
             echo old >notes.txt; git add .; git commit -qm Start
             git clone -q --bare . ../repos/acme/web.git; git remote add origin https://github.com/acme/web
             for name in anthropic openai gemini github; do echo real-$name-key | paddock secret set $name; done",
).ok();
        self.start_origins();
        self.wait_for_text("providers.log", "ready");
        self.wait_for_text("forges.log", "ready");
    }

    /// Gives `acme/web` the LFS file `art/logo.bin`, which holds `old logo`. See `lfs.py`.
    pub fn add_lfs_file(&self) {
        self.run(
            "cd web; git lfs install --local --skip-repo; git lfs track '*.bin'
             mkdir art; echo old logo >art/logo.bin; git add .; git commit -qm Logo
             git push -q --no-verify ../repos/acme/web.git main
             mkdir ../lfs-store; cp .git/lfs/objects/*/*/* ../lfs-store",
        )
        .ok();
    }

    /// The last request to `/app/`, as the origin saw it.
    pub fn last_request(&self) -> serde_json::Value {
        let requests = self.read("seen.log");
        let last = requests.lines().last().expect("no request has reached the origin");
        serde_json::from_str(last).unwrap_or_else(|error| panic!("{error}: {last}"))
    }

    /// Serves the images `glibc:1` and `musl:1` at `registry.origin.test`: openly on port 5000, and
    /// on 5001 after a login.
    pub fn start_registries(&self) {
        let busybox = TOOLBOX.folder(DEFAULT_CACHE_DIR.as_ref()).join("busybox");
        self.run(&format!("busybox={}\n{}", busybox.display(), include_str!("registry.sh"))).ok();
    }

    /// All that the mock's DNS and web servers have logged.
    pub fn internet_log(&self) -> String {
        self.read("dns.log") + &self.read("web.log")
    }

    pub fn set_dns_record(&self, name: &str, address: &str) {
        self.write("names", format!("{address} {name}\n"));
        self.run("kill -HUP $(cat dns.pid)").ok();
        let resolved = || self.run(&format!("getent ahostsv4 {name}")).stdout;
        crate::eventually(resolved, |found| found.starts_with(&format!("{address} ")));
    }
}
