//! Metrics, for Prometheus and OTLP alike. No label names a session, so the number of series stays small.

use std::time::Duration;

use opentelemetry::{
    KeyValue,
    metrics::{Counter, Gauge, Histogram, MeterProvider, UpDownCounter},
};
use opentelemetry_sdk::{Resource, metrics::SdkMeterProvider};
use prometheus::{Registry, TextEncoder};

use super::clock;
use crate::error::{Error, Result};

const DURATION_BUCKETS: [f64; 10] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0];

pub struct Metrics {
    registry: Registry,
    requests: Histogram<f64>,
    pub events: Counter<u64>,
    pub ssh_connections: UpDownCounter<i64>,
    job_failures: Counter<u64>,
    job_success: Gauge<i64>,
    pub sessions: Gauge<i64>,
    pub runs: Gauge<i64>,
    pub host_online: Gauge<u64>,
    /// The gauges for a host's CPUs, memory and disk, in that order.
    pub host_room: [Gauge<u64>; 3],
    _provider: SdkMeterProvider,
}

impl Metrics {
    pub fn new() -> anyhow::Result<Self> {
        let registry = Registry::new();
        let resource = Resource::builder().with_service_name("paddock-server").build();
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
                .with_boundaries(DURATION_BUCKETS.into())
                .build(),
            events: meter.u64_counter("paddock.events.received").build(),
            ssh_connections: meter.i64_up_down_counter("paddock.ssh.connections").build(),
            job_failures: meter.u64_counter("paddock.job.failures").build(),
            job_success: meter.i64_gauge("paddock.job.last_success").with_unit("s").build(),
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

    pub fn count_round(&self, job: &'static str, has_succeeded: bool) {
        let job = [KeyValue::new("job_name", job)];
        self.job_failures.add((!has_succeeded).into(), &job);
        if has_succeeded {
            self.job_success.record(clock::now().timestamp(), &job);
        }
    }

    pub fn text(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather()).map_err(Error::internal)
    }
}
