//! The metrics that are read from the database. Every server reports the same values, except for its own jobs.

use opentelemetry::KeyValue;
use paddock_protocol::{Resources, api::Host};

use crate::{
    catalog::hosts,
    error::Result,
    platform::{app::App, metrics::Metrics},
    trail::{
        sinks,
        totals::{self, Kind, Total},
    },
};

pub async fn measure(app: &App) -> Result<()> {
    let App { db, metrics, .. } = app;
    let counts = sqlx::query!(
        r#"select true as "is_session!", state::text as "state!", count(session_id) as "count!"
           from unnest(enum_range(null::observed_state)) as state
           left join (select * from session_facts where state <> 'deleted') f using (state)
           where state <> 'deleted' group by state
           union all select false, state::text, count(id) from unnest(enum_range(null::run_state)) as state
           left join (select * from runs where state <> 'ended') r using (state)
           where state <> 'ended' group by state"#
    );
    for row in counts.fetch_all(db).await? {
        if row.is_session { &metrics.sessions } else { &metrics.runs }
            .record(row.count, &[KeyValue::new("state", row.state)]);
    }
    let gaps = sqlx::query_scalar!(
        r#"select count(*) as "count!" from events where kind = 'gap' and stored_at > now() - interval '1 hour'"#
    );
    metrics.recent_gaps.record(gaps.fetch_one(db).await?, &[]);
    let quarantined = sqlx::query_scalar!(
        r#"select count(distinct session_id) as "count!" from quarantined_sessions join session_facts using (session_id)
           where state <> 'deleted'"#
    );
    metrics.quarantined.record(quarantined.fetch_one(db).await?, &[]);
    let sinks = sinks::list(db).await?.into_iter();
    metrics
        .sink_pending
        .replace(sinks.map(|sink| (sink.pending as u64, vec![KeyValue::new("sink", sink.name)])));
    measure_totals(metrics, &totals::list(db).await?);
    for job in app.jobs.list() {
        metrics.job_overdue.record(job.is_overdue.into(), &[KeyValue::new("job_name", job.job)]);
    }
    let mut hosts = hosts::list(&mut *db.acquire().await?).await?;
    hosts.retain(|host| !host.revoked);
    measure_hosts(metrics, &hosts);
    Ok(())
}

fn measure_totals(metrics: &Metrics, totals: &[Total]) {
    for (series, kind, label, per_unit) in [
        (&metrics.denials, Kind::Denials, Some("kind"), 1.0),
        (&metrics.outcomes, Kind::Outcomes, Some("outcome"), 1.0),
        (&metrics.spend, Kind::Spend, None, 1e6),
    ] {
        series.replace(totals.iter().filter(|total| total.kind.0 == kind).map(|total| {
            let mut labels = vec![KeyValue::new("team", total.team.clone())];
            labels.extend(label.map(|name| KeyValue::new(name, total.label.clone())));
            (total.value / per_unit, labels)
        }));
    }
}

fn measure_hosts(metrics: &Metrics, hosts: &[Host]) {
    let name = |host: &Host| KeyValue::new("host", host.name.clone());
    let sample = |host: &Host, kind: &'static str, value| {
        (value, vec![name(host), KeyValue::new("kind", kind)])
    };
    metrics.host_online.replace(hosts.iter().map(|host| (host.online.into(), vec![name(host)])));
    let amounts: [fn(Resources) -> u64; 3] =
        [|it| it.cpus.into(), |it| it.memory.bytes(), |it| it.disk.bytes()];
    for (series, amount) in metrics.host_room.iter().zip(amounts) {
        series.replace(hosts.iter().flat_map(|host| {
            [
                sample(host, "capacity", amount(host.capacity)),
                sample(host, "used", amount(host.used)),
            ]
        }));
    }
    metrics.host_store.replace(hosts.iter().flat_map(|host| {
        let parts =
            host.store.iter().flat_map(|it| it.parts().into_iter().chain([("size", it.size)]));
        parts.map(move |(kind, size)| sample(host, kind, size.bytes()))
    }));
}
