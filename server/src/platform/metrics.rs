//! Metrics, for Prometheus and OTLP alike. No label names a session, so their number stays small.

use std::time::Duration;

use opentelemetry::{
    KeyValue,
    metrics::{Counter, Gauge, Histogram, MeterProvider, UpDownCounter},
};
use opentelemetry_sdk::{Resource, metrics::SdkMeterProvider};
use paddock_protocol::{Resources, api::Host};
use prometheus::{Registry, TextEncoder};
use sqlx::PgPool;

use crate::{
    catalog::hosts,
    error::{Error, Result},
};

const SECONDS: [f64; 10] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0];

pub struct Metrics {
    registry: Registry,
    requests: Histogram<f64>,
    pub events: Counter<u64>,
    pub ssh_connections: UpDownCounter<i64>,
    sessions: Gauge<i64>,
    runs: Gauge<i64>,
    host_online: Gauge<u64>,
    /// CPUs, memory and disk.
    host_room: [Gauge<u64>; 3],
    _provider: SdkMeterProvider,
}

impl Metrics {
    pub fn new() -> anyhow::Result<Self> {
        let (registry, resource) =
            (Registry::new(), Resource::builder().with_service_name("paddock-server").build());
        let scraped =
            opentelemetry_prometheus::exporter().with_registry(registry.clone()).build()?;
        let mut provider = SdkMeterProvider::builder().with_resource(resource).with_reader(scraped);
        if paddock_telemetry::trace::is_exported("METRICS") {
            provider = provider.with_periodic_exporter(
                opentelemetry_otlp::MetricExporter::builder().with_http().build()?,
            );
        }
        let provider = provider.build();
        let meter = provider.meter("paddock");
        let room = |name: &str, unit| {
            meter.u64_gauge(format!("paddock.host.{name}")).with_unit(unit).build()
        };
        Ok(Self {
            registry,
            requests: meter
                .f64_histogram("http.server.request.duration")
                .with_unit("s")
                .with_boundaries(SECONDS.into())
                .build(),
            events: meter.u64_counter("paddock.events.received").build(),
            ssh_connections: meter.i64_up_down_counter("paddock.ssh.connections").build(),
            sessions: meter.i64_gauge("paddock.sessions").build(),
            runs: meter.i64_gauge("paddock.runs").build(),
            host_online: meter.u64_gauge("paddock.host.online").build(),
            host_room: [room("cpus", ""), room("memory", "By"), room("disk", "By")],
            _provider: provider,
        })
    }

    pub fn count_request(
        &self,
        method: &http::Method,
        route: String,
        status: http::StatusCode,
        took: Duration,
    ) {
        // A client can make up any number of methods.
        let method = ["GET", "POST", "PUT", "DELETE"]
            .into_iter()
            .find(|known| method == known)
            .unwrap_or("_OTHER");
        let status = KeyValue::new("http.response.status_code", i64::from(status.as_u16()));
        self.requests.record(
            took.as_secs_f64(),
            &[
                KeyValue::new("http.request.method", method),
                KeyValue::new("http.route", route),
                status,
            ],
        );
    }

    /// These are of the whole installation, so every server reports the same.
    pub async fn measure(&self, db: &PgPool) -> Result<()> {
        let counts = sqlx::query!(
            r#"select true as "is_session!", state as "state!", count(session_id) as "count!"
               from unnest('{starting,running,pausing,paused,stopping,stopped,failed}'::text[]) as state
               left join (select * from session_facts where state <> 'deleted') f using (state) group by state
               union all
               select false, state, count(id)
               from unnest('{installing,queued,cloning,setting_up,running,saving,checking}'::text[]) as state
               left join (select * from runs where state <> 'ended') r using (state) group by state"#
        );
        for row in counts.fetch_all(db).await? {
            if row.is_session { &self.sessions } else { &self.runs }
                .record(row.count, &[KeyValue::new("state", row.state)]);
        }
        for Host { name, online, capacity, used, .. } in
            hosts::list(&mut *db.acquire().await?).await?
        {
            let host = KeyValue::new("host", name);
            self.host_online.record(online.into(), std::slice::from_ref(&host));
            for (kind, Resources { cpus, memory, disk }) in [("capacity", capacity), ("used", used)]
            {
                for (gauge, amount) in
                    self.host_room.iter().zip([cpus.into(), memory.bytes(), disk.bytes()])
                {
                    gauge.record(amount, &[host.clone(), KeyValue::new("kind", kind)]);
                }
            }
        }
        Ok(())
    }

    pub fn text(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather()).map_err(Error::internal)
    }
}
