//! The programs that an installation needs, and their Debian packages.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use paddock_agent_host::platform::programs::{Started, command, find};
use paddock_client::output::Progress;

use crate::{postgres, root, settings::Vmm};

const INSTALL_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub struct Needs {
    /// `None` for a server alone.
    pub vmm: Option<Vmm>,
    pub postgres: bool,
}

fn missing(needs: Needs) -> Vec<&'static str> {
    let has = |program| find(program).is_some();
    let has_pip = || {
        command("python3")
            .args(["-m", "pip", "--version"])
            .output()
            .is_ok_and(|run| run.status.success())
    };
    let mut wanted =
        vec![("openssh-client", has("ssh") && has("ssh-keygen")), ("util-linux", has("setsid"))];
    if needs.postgres {
        wanted.push(("postgresql", postgres::programs(None).is_some()));
    }
    if needs.vmm.is_some() {
        wanted.extend([
            ("ca-certificates", Path::new("/etc/ssl/certs/ca-certificates.crt").exists()),
            ("e2fsprogs", has("mkfs.ext4")),
            ("iproute2", has("ip")),
            ("mmdebstrap", has("mmdebstrap")),
            ("xfsprogs", has("mkfs.xfs")),
            ("zstd", has("zstd")),
        ]);
    }
    match needs.vmm {
        Some(Vmm::Kvm) => wanted.push(("nftables", has("nft"))),
        Some(Vmm::Emulated) => wanted.extend([
            ("python3-pip", has_pip()),
            ("qemu-system-x86", has("qemu-system-x86_64")),
            ("unzip", has("unzip")),
        ]),
        None => {}
    }
    wanted.into_iter().filter(|(_, is_there)| !is_there).map(|(package, _)| package).collect()
}

pub fn check(needs: Needs) -> Result<()> {
    let packages = missing(needs).join(" ");
    ensure!(
        packages.is_empty(),
        "programs are missing. Install them with `apt-get install {packages}`"
    );
    Ok(())
}

pub async fn install(needs: Needs) -> Result<()> {
    let packages = missing(needs);
    if packages.is_empty() || find("apt-get").is_none() {
        return check(needs);
    }
    let list = packages.join(" ");
    let mut shell = root::command("sh", &format!("install {list}"))?;
    // One broken source fails the update, though the others may have what we need.
    let script = r#"apt-get update -q; DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "$@""#;
    shell.args(["-c", script, "sh"]).args(packages);
    Progress::around(
        format!("Installing {list}"),
        Started::new(&mut shell)?.finish(b"", INSTALL_TIMEOUT),
    )
    .await
    .with_context(|| format!("cannot install {list}"))?;
    check(needs)
}
