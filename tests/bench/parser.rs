//! Our parser of auditd's log beside `ausearch -i`, on the log of a real guest.

use std::{
    fmt::Write,
    fs::File,
    io::{BufWriter, Read},
    path::Path,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use paddock_agent_host::{audit::auditd::Parser, config::DEFAULT_CACHE_DIR, images::TOOLBOX};
use paddock_protocol::guest::MAX_CHUNK;
use paddock_tests::Tier;

use crate::report::{Report, Target, milliseconds, rounds};

const WORK: &str = "git init -q repo; cd repo; for n in 1 2 3 4 5; do echo $n >$n.txt; cp $n.txt 'a copy'; git add .; done; \
    curl -s http://a.test; rm -r ../repo";
const LOG_BYTES: usize = 20_000_000;

pub fn run(report: &mut Report) -> Result<()> {
    let bed = crate::testbed(Tier::Firecracker);
    bed.create_session("s", "");
    let log = repeated(
        &bed.ssh("s", &format!("({WORK}) >/dev/null; sleep 2; sudo cat /var/log/audit/audit.log"))
            .ok(),
    )?;
    bed.write("audit.log", &log);
    // The very ausearch that comes with the guests' auditd.
    let toolbox = TOOLBOX.folder(DEFAULT_CACHE_DIR.as_ref()).join("toolbox.ext4");
    bed.run(&format!("paddock down; mount --mkdir -o loop,ro {} toolbox", toolbox.display())).ok();
    bed.run("mount --bind . toolbox/tmp").ok();
    let figures = rounds(3, || {
        Ok([
            parse(&bed.folder.join("audit.log"))?,
            milliseconds(&bed, "chroot toolbox ausearch -i --input /tmp/audit.log >/dev/null")?,
        ])
    })?;
    report.row(
        "Parsing an audit log",
        "MB/s",
        &figures.map(|times| times.map(|time| log.len() as f64 / time / 1e3)),
        Target::AtLeast(10.0),
    );
    Ok(())
}

/// Repeats a log, with later times and numbers each time.
fn repeated(log: &str) -> Result<String> {
    let mut long = String::new();
    let lines = log.lines().count() as u64;
    let mut seconds = 0;
    let mut serials = 0;
    while long.len() < LOG_BYTES {
        for line in log.lines().filter(|line| !line.starts_with("type=DAEMON_")) {
            let (before, rest) = line.split_once("audit(").context("a line has no stamp")?;
            let (stamp, after) = rest.split_once(')').context("a stamp has no end")?;
            let numbers =
                stamp.split(['.', ':']).map(str::parse).collect::<Result<Vec<u64>, _>>()?;
            writeln!(
                long,
                "{before}audit({}.{:03}:{}){after}",
                numbers[0] + seconds,
                numbers[1],
                numbers[2] + serials
            )?;
        }
        (seconds, serials) = (seconds + 1000, serials + lines);
    }
    Ok(long)
}

/// Returns the milliseconds from the file to its events as JSON.
fn parse(log: &Path) -> Result<f64> {
    let started = Instant::now();
    let mut parser = Parser::default();
    let mut events = 0;
    let mut log = File::open(log)?;
    let mut chunk = vec![0; MAX_CHUNK];
    let mut output = BufWriter::new(File::create("/dev/null")?);
    while let length @ 1.. = log.read(&mut chunk)? {
        for event in parser.feed(&chunk[..length]) {
            serde_json::to_writer(&mut output, &event.detail)?;
            events += 1;
        }
    }
    ensure!(events > 1000, "the log has only {events} events");
    Ok(started.elapsed().as_secs_f64() * 1e3)
}
