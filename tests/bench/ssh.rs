//! The gateway beside OpenSSH behind a jump host.

use anyhow::Result;
use paddock_tests::{ORIGIN, Tier};

use crate::report::{Report, Target, milliseconds, rounds};

const BULK_MB: u32 = 1000;

pub fn run(report: &mut Report) -> Result<()> {
    let bed = crate::testbed(Tier::StandIn);
    bed.create_session("s", "");
    bed.run(&format!(
        r#"ssh-keygen -q -t ed25519 -N '' -f key
           mount -t tmpfs tmpfs /run; mkdir /run/sshd
           # What this machine's root has in there is no cost of OpenSSH's.
           [ ! -e ~/.bashrc ] || mount --bind /dev/null ~/.bashrc
           sshd="/usr/sbin/sshd -f /dev/null -h $PWD/key -p 9022 -o AuthorizedKeysFile=$PWD/key.pub -o StrictModes=no -o PidFile=none"
           $sshd -o ListenAddress=127.0.0.1 -o UsePAM=yes; nsenter --net=internet.ns $sshd -o UsePAM=yes
           cat >>ssh/config <<END
Host peer
  HostName {ORIGIN}
  ProxyJump jump
Host jump
  HostName 127.0.0.1
Host peer jump
  Port 9022
  IdentityFile $PWD/key
  StrictHostKeyChecking accept-new
Host *
  KexAlgorithms curve25519-sha256
  Ciphers aes128-gcm@openssh.com
END"#
    )).ok();
    let both = |script: &str| {
        anyhow::Ok([
            milliseconds(&bed, &script.replace("HOST", "s@gateway"))?,
            milliseconds(&bed, &script.replace("HOST", "peer"))?,
        ])
    };
    let connect = "ssh -o ControlPath=none HOST";
    report.row(
        "`ssh name@gateway true`",
        "ms",
        &rounds(41, || both(&format!("{connect} true")))?,
        Target::AtMost(0.1),
    );
    let source = format!("dd if=/dev/zero bs=1MB count={BULK_MB} status=none");
    let sink = "dd of=/dev/null bs=1M status=none";
    for (way, script) in [
        ("down", format!("{connect} {source} >/dev/null")),
        ("up", format!("{source} | {connect} {sink}")),
    ] {
        let figures = rounds(3, || Ok(both(&script)?.map(|time| f64::from(BULK_MB) / time * 1e3)))?;
        report.row(&format!("SSH bulk, {way}"), "MB/s", &figures, Target::AtLeast(1.0));
    }
    Ok(())
}
