//! One server with 100 hosts, 10,000 sessions, 10 million events and 1,000 SSH connections, beside one
//! with a tenth of each.

use std::{thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use paddock_tests::{Testbed, Tier, eventually};

use crate::report::{Report, Target, cpu_seconds, figure, number, numbers, percentile, rounds};

const SESSIONS: usize = 10_000;
const SESSIONS_PER_HOST: usize = 100;
const EVENTS_PER_SESSION: usize = 1000;
const IDLE: Duration = Duration::from_secs(20);
const CURL: &str = r#"curl -sSf --fail-early -H "Authorization: Bearer $PADDOCK_TOKEN" -w '%{stderr}%{time_total}\n'"#;

pub fn run(report: &mut Report) -> Result<()> {
    let beds = [populate(SESSIONS), populate(SESSIONS / 10)];
    let mut round = 0;
    let mut tails = String::new();
    type Requests = fn(usize) -> String;
    let works: [(&str, Requests); 5] = [
        ("A page of sessions", |_| "$PADDOCK_URL/v1/sessions?limit=100#[1-100]".to_owned()),
        ("A page of one timeline", |_| {
            "\"$PADDOCK_URL/v1/events?limit=100&session=s[1-100]\"".to_owned()
        }),
        ("Allowing a name, until it is enforced", |round| {
            format!(
                r#"-d '{{"allow": ["{round}.test"]}}' $PADDOCK_URL/v1/sessions/s[1-100]/access"#
            )
        }),
        ("Pausing, or resuming", |_| {
            "-X POST \"$PADDOCK_URL/v1/sessions/s[1-50]/{pause,resume}?wait=true\"".to_owned()
        }),
        ("Creating a session", |_| "-d {} $PADDOCK_URL/v1/sessions?wait=true#[1-20]".to_owned()),
    ];
    for (work, requests) in works {
        let mut all = Vec::new();
        let figures = rounds(9, || {
            round += 1;
            let [large, small] =
                [latencies(&beds[0], &requests(round))?, latencies(&beds[1], &requests(round))?];
            all.extend(large.clone());
            Ok([large, small].map(|times| percentile(times.into_iter(), 50)))
        })?;
        report.row(&format!("{work}, at ten times the size"), "ms", &figures, Target::AtMost(1.5));
        tails += &format!(
            "\n| p99: {} | {} ms |",
            work.to_lowercase(),
            figure(percentile(all.into_iter(), 99))
        );
    }

    let [bed, small] = beds;
    drop(small);
    let server = r#"$(pgrep -f "^[^ ]*paddock serve")"#;
    let used =
        || anyhow::Ok([cpu_seconds(&bed, server)?, cpu_seconds(&bed, "$(pgrep -x postgres)")?]);
    // Hosts and background jobs stay alert for up to a minute after the last change.
    sleep(2 * IDLE);
    let [own, postgres, both] = rounds(3, || {
        let before = used()?;
        sleep(IDLE);
        let after = used()?;
        let [own, postgres] =
            [0, 1].map(|it| (after[it] - before[it]) / IDLE.as_secs_f64() * 100.0);
        Ok([own, postgres, own + postgres])
    })?;
    let work = "Idle CPU with 100 hosts and 10,000 sessions, Postgres included";
    report.row_without_peer(work, "% of a core", &both, 2.0);
    let memory = number(&bed.run(&format!("ps -o rss= -p {server}")).ok())? / 1024.0;
    let held = bed.run("pgrep -cx ssh; paddock host ls | grep -c online").ok();
    ensure!(
        numbers(&held)? == [SESSIONS / 10, SESSIONS / SESSIONS_PER_HOST].map(|count| count as f64),
        "it has dropped connections: {held}"
    );
    report.note(format!(
        "| One server with 100 hosts, 10,000 sessions and 1,000 SSH connections | |\n|---|---|\n| Memory | {} MiB |\n\
         | Idle CPU, of one core | {}%, and Postgres {}% |{tails}",
        figure(memory), figure(own.median()), figure(postgres.median()),
    ));
    Ok(())
}

/// Each request's milliseconds, on one connection.
fn latencies(bed: &Testbed, requests: &str) -> Result<Vec<f64>> {
    Ok(numbers(&bed.run(&format!("{CURL} {requests} 2>&1 >/dev/null")).ok())?
        .into_iter()
        .map(|seconds| seconds * 1e3)
        .collect())
}

/// A server whose sessions all run, on simulated hosts.
pub fn simulated_fleet(sessions: usize, hosts: usize) -> Testbed {
    let bed = Testbed::without_standin(&format!("bench-{sessions}"), Tier::StandIn, false);
    bed.background("hosts", &format!("{} simulate {hosts}", crate::own_path()));
    bed.wait_until(&format!("[ $(paddock host ls | grep -c online) = {hosts} ]"));
    bed.run(&format!("{CURL} --parallel --parallel-max 4 -d {{}} $PADDOCK_URL/v1/sessions#[1-{sessions}] >/dev/null")).ok();
    eventually(
        || bed.sql("select count(*) from session_facts where state = 'running'"),
        |count| *count == sessions.to_string(),
    );
    bed
}

fn populate(sessions: usize) -> Testbed {
    let bed = simulated_fleet(sessions, sessions / SESSIONS_PER_HOST);
    bed.sql("update sessions s set name = 's' || n from (select id, row_number() over (order by id) as n from sessions) it where it.id = s.id");
    // The events go straight into the table, mixed as they would arrive. Their hashes are not a
    // chain.
    bed.sql(&format!(
        "insert into events (session_id, team_id, seq, time, source, kind, detail, hash)
         select id, team_id, n + 1, now() + n * interval '1 ms', 'host', 'dns', detail, sha256('') from generate_series(1, {EVENTS_PER_SESSION}) as n,
         lateral (select id, team_id, jsonb_build_object('kind', 'dns', 'destination', n || '.test', 'query', 'A', 'verdict', 'denied') as detail
                  from sessions offset 0) s"
    ));
    bed.sql("vacuum analyze");
    bed.sql("checkpoint");
    bed.run(&format!(
        "seq {} | xargs -P 2 -I % ssh -fN -o ControlPath=none s%@gateway >ssh.log 2>&1",
        sessions / 10
    ))
    .ok();
    bed
}
