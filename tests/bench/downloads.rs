//! Downloads through the egress proxy, beside nginx and beside no proxy.

use anyhow::{Result, ensure};
use paddock_tests::Testbed;

use crate::{
    report::{Report, Target, cpu_seconds, milliseconds, number, rounds},
    site::{self, PEERS_CLIENT},
};

const GIGABYTES: f64 = 1.073_741_824;

pub fn run(report: &mut Report) -> Result<()> {
    let bed = site::testbed();
    let flags = "--allow api.origin.test:9443 --allow registry.origin.test:9443 --passthrough www.origin.test:9443";
    let guest = site::guest(&bed, flags);
    large_files(report, &bed, &guest)?;
    packages(report, &bed, &guest)
}

fn large_files(report: &mut Report, bed: &Testbed, guest: &str) -> Result<()> {
    let download = |client: &str, host: &str, flags: &str| {
        let curl = format!("curl -sSf -o /dev/null -w '%{{speed_download}}' {flags}");
        let speed = bed.run(&format!("{client} {curl} https://{host}.origin.test:9443/large")).ok();
        anyhow::Ok(number(&speed)? / 1e6)
    };
    for (protocol, flag, port) in [("HTTP/1.1", "--http1.1", 9001), ("HTTP/2", "--http2", 9004)] {
        let to_nginx = format!("{flag} --connect-to ::192.0.2.1:{port}");
        let figures = rounds(7, || {
            Ok([download(guest, "api", flag)?, download(PEERS_CLIENT, "api", &to_nginx)?])
        })?;
        let work = format!("1 GiB over intercepted TLS in {protocol}, beside nginx");
        report.row(&work, "MB/s", &figures, Target::AtLeast(1.2));
    }

    let egress = bed.pid_on_host("egress-process.json").to_string();
    let with_cost = |pids: &str, client: &str, flags: &str| {
        let before = cpu_seconds(bed, pids)?;
        let speed = download(client, "www", flags)?;
        anyhow::Ok((speed, (cpu_seconds(bed, pids)? - before) * 1e3 / GIGABYTES))
    };
    let [ours, direct, our_cost, nginx_cost] = rounds(15, || {
        let (ours, our_cost) = with_cost(&egress, guest, "")?;
        let workers = "$(pgrep -P $(cat peer.pid))";
        let (_, nginx_cost) = with_cost(workers, PEERS_CLIENT, "--connect-to ::192.0.2.1:9002")?;
        Ok([ours, download("", "www", "")?, our_cost, nginx_cost])
    })?;
    report.row(
        "1 GiB of passed-through TLS, beside no proxy",
        "MB/s",
        &[ours, direct],
        Target::AtLeast(0.95),
    );
    report.row(
        "The proxy's CPU for each GB of that, beside nginx's",
        "ms",
        &[our_cost, nginx_cost],
        Target::AtMost(1.0),
    );
    Ok(())
}

fn packages(report: &mut Report, bed: &Testbed, guest: &str) -> Result<()> {
    site::publish_packages(bed);
    // In memory, so that the disk does not hide what the proxy costs.
    bed.run("mkdir memory; mount -t tmpfs tmpfs memory").ok();
    let install = |client: &str| {
        bed.run("rm -rf memory/*; cp -r app memory").ok();
        let npm = "npm ci --cache ../cache --cafile $TESTBED/guest.crt --fetch-retries 0";
        let time = milliseconds(bed, &format!("{client} env -C memory/app {npm}"))?;
        let installed = bed.run("ls memory/app/node_modules | wc -l").ok();
        ensure!(installed == "200", "npm has installed {installed} packages");
        Ok(time)
    };
    let figures = rounds(7, || Ok([install(guest)?, install("")?]))?;
    report.row(
        "`npm ci` of 200 packages, intercepted, beside no proxy",
        "ms",
        &figures,
        Target::AtMost(1.15),
    );
    Ok(())
}
