//! How soon `paddock audit --follow` shows a quiet session's events, while another host floods the server.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use chrono::DateTime;
use paddock_tests::{Testbed, Tier};
use serde_json::Value;

use crate::{
    report::{Report, Target, figure, number, percentile, rounds},
    simulated::FLOOD_FILE,
};

const LOOKUPS: usize = 30;
/// Notes when each line arrives.
const FOLLOW: &str = r#"bash -c 'paddock audit quiet --follow --json --kind dns |
    while read -r line; do echo $EPOCHREALTIME "$line"; done'"#;

pub fn run(report: &mut Report) -> Result<()> {
    let bed = crate::testbed(Tier::StandIn);
    bed.create_session("quiet", "");
    bed.background("hosts", &format!("{} simulate 1", crate::own_path()));
    bed.wait_until("[ $(paddock host ls | grep -c online) = 2 ]");
    let loud = bed.create_session("loud", "--on simulated=yes");
    bed.background("follow", FOLLOW);
    let stored = || number(&bed.sql("select max(id) from events"));
    let [flooded, idle, rate] = rounds(7, || {
        let idle = delay(&bed)?;
        bed.write(FLOOD_FILE, &loud);
        sleep(Duration::from_millis(1500));
        let before = stored()?;
        let started = Instant::now();
        let flooded = delay(&bed)?;
        let rate = (stored()? - before) / started.elapsed().as_secs_f64();
        ensure!(rate > 0.0, "there was no flood");
        bed.run(&format!("rm {FLOOD_FILE}")).ok();
        sleep(Duration::from_secs(1));
        Ok([flooded, idle, rate])
    })?;
    let work = "A quiet session's events while another host floods, beside an idle server";
    report.row(work, "ms", &[flooded, idle], Target::AtMost(2.0));
    report.note(format!("That flood stores {} events a second.", figure(rate.median())));
    Ok(())
}

/// The median of the milliseconds from a lookup in the guest until its event is printed.
fn delay(bed: &Testbed) -> Result<f64> {
    let seen = bed.read("follow.log").lines().count();
    let lookups = format!(
        "for n in $(seq {LOOKUPS}); do getent ahostsv4 $RANDOM$RANDOM.a.test.; sleep 0.1; done; true"
    );
    bed.ssh("quiet", &lookups).ok();
    let log = bed.wait_for_file("follow.log", |log| {
        log.lines().count() >= seen + LOOKUPS && log.ends_with('\n')
    });
    let delays = log.lines().skip(seen).map(|line| {
        let (printed_at, event) = line.split_once(' ').context("a line has no time")?;
        let event: Value = serde_json::from_str(event)?;
        let time = DateTime::parse_from_rfc3339(event["time"].as_str().unwrap_or_default())?;
        Ok(number(printed_at)? * 1e3 - time.timestamp_micros() as f64 / 1e3)
    });
    Ok(percentile(delays.collect::<Result<Vec<_>>>()?.into_iter(), 50))
}
