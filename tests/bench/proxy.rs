//! The egress proxy beside nginx, and the events that it makes beside `COPY`.

use anyhow::{Context, Result, ensure};
use paddock_tests::{Testbed, eventually};

use crate::{
    report::{Report, Series, Target, figure, milliseconds, number, numbers, rounds},
    site::{self, PEERS_CLIENT},
};

const MITMPROXY: &str = "mitmdump --quiet --set confdir=mitm --listen-port 9003 --mode reverse:https://api.origin.test:9443 \
    --set ssl_verify_upstream_trusted_ca=ca.crt --modify-headers '/~q/Authorization/real-value'";
const ASKING: &str = "ask = ['*', '*.a.test']
    http = [{ destination = 'api.origin.test:9443', methods = ['DELETE'], ask = true }]
    mcp = [{ url = 'https://mcp.origin.test/mcp', ask = ['*'] }]";
const COLUMNS: &str = "session_id, team_id, seq, time, source, kind, detail, hash";

pub fn run(report: &mut Report) -> Result<()> {
    let bed = site::testbed();
    // One session stands for a host's many, so it gets the pace of all.
    bed.run("echo 'events_per_second = 1000000' >>host.toml").ok();
    bed.kill_host_agent();
    bed.restart_host_agent();

    bed.run("echo real-value | paddock secret set key --to api.origin.test:9443 --env KEY").ok();
    bed.run(": >bench.toml; paddock policy set bench").ok();
    let guest = site::guest(&bed, "--policy bench --secret key");
    let placeholder = bed.ssh("s", "echo $KEY").ok();
    let load = |client: &str, address: &str| {
        let printed = bed
            .run(&format!(
                "{client} wrk -t 1 -c 32 -d 4 -H 'Authorization: {placeholder}' https://{address}/"
            ))
            .ok();
        ensure!(!printed.contains("Non-2xx") && !printed.contains("errors"), "{printed}");
        let (before, after) = printed.split_once(" requests in ").context("wrk said nothing")?;
        let rate = after
            .lines()
            .find_map(|line| line.strip_prefix("Requests/sec:"))
            .context("wrk gave no rate")?;
        Ok((number(before.rsplit(' ').next().unwrap_or_default())?, number(rate)?))
    };

    let server = bed.run("cat up/run/server.json").json()["record"]["pid"].clone();
    let [ours, nginx, stored, copied] = rounds(7, || {
        let (_, nginx) = load(PEERS_CLIENT, "192.0.2.1:9001")?;
        let before = bed.sql("select max(id) from events");
        // The events only reach the spool, as nginx's only reach its log. Storing them is the next figure.
        bed.run(&format!("kill -STOP {server}")).ok();
        let (requests, ours) = load(&guest, "api.origin.test:9443")?;
        let resumed = number(&bed.run(&format!("echo $EPOCHREALTIME; kill -CONT {server}")).ok())?;
        let [stored, copied] = store(&bed, &before, requests, resumed)?;
        Ok([ours, nginx, stored, copied])
    })?;
    report.row(
        "Requests with a secret swapped and events spooled",
        "/s",
        &[ours, nginx],
        Target::AtLeast(1.0),
    );
    report.row("Events from spool to queryable", "/s", &[stored, copied], Target::AtLeast(0.8));
    let figures =
        beside_rules_that_ask(&bed, |client| Ok(load(client, "api.origin.test:9443")?.1), &guest)?;
    report.row(
        "Those requests beside rules that ask about others",
        "/s",
        &figures,
        Target::AtLeast(0.95),
    );
    bed.background("mitm", MITMPROXY);
    bed.wait_until("curl -skf https://192.0.2.1:9003");
    report.note(format!(
        "mitmproxy makes {} of those requests a second.",
        figure(load(PEERS_CLIENT, "192.0.2.1:9003")?.1)
    ));

    Ok(())
}

/// The rate of requests of the session `s`, with rules that ask about other traffic and without.
fn beside_rules_that_ask(
    bed: &Testbed,
    rate: impl Fn(&str) -> Result<f64>,
    guest: &str,
) -> Result<[Series; 2]> {
    let server = bed.run("cat up/run/server.json").json()["record"]["pid"].clone();
    let rate_under = |policy: &str| {
        bed.write("bench.toml", policy);
        bed.run(&format!("paddock policy set bench; kill -STOP {server}")).ok();
        let measured = rate(guest);
        bed.run(&format!("kill -CONT {server}")).ok();
        // Storing the events would take the next round's CPU.
        let now = bed.sql("select now()");
        let has_caught_up = format!("select events_until > '{now}' from hosts");
        eventually(|| bed.sql(&has_caught_up), |answer| answer == "t");
        measured
    };
    rounds(7, || Ok([rate_under(ASKING)?, rate_under("")?]))
}

/// Waits for an event of every request. Returns how many a second were stored, and then copied.
fn store(bed: &Testbed, before: &str, requests: f64, since: f64) -> Result<[f64; 2]> {
    // One query waits, since a client for each look would take the CPU that is being timed.
    let is_whole = format!("(select max(id) from events) >= {before} + {requests}");
    bed.sql(&format!(
        "do $$ begin while not {is_whole} loop perform pg_sleep(0.1); end loop; end $$"
    ));
    let new = format!("from events where id > {before} and kind = 'http'");
    let look =
        || {
            numbers(&bed.sql(&format!(
                "select count(*) || ' ' || extract(epoch from max(stored_at)) {new}"
            )))
        };
    let found = eventually(look, |found| found.as_ref().is_ok_and(|found| found[0] >= requests))?;
    // The rows are copied under another session's id, so that their keys do not collide.
    bed.sql(&format!(
        r"\copy (select {} {new}) to rows.tsv",
        COLUMNS.replace("session_id", &format!("md5('{before}')::uuid"))
    ));
    let copy = format!(
        r"psql -h $PADDOCK_DIR/postgres -U paddock postgres -c '\copy events ({COLUMNS}) from rows.tsv'"
    );
    let copied = milliseconds(bed, &copy)?;
    Ok([found[0] / (found[1] - since), found[0] / copied * 1e3])
}
