//! Metrics, for Prometheus and OTLP alike. No label names a session, so the number of series stays small.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use opentelemetry::{
    KeyValue,
    metrics::{AsyncInstrument, Counter, Gauge, Histogram, Meter, MeterProvider, UpDownCounter},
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
    pub refusals: Counter<u64>,
    pub denials: Series<f64>,
    pub spend: Series<f64>,
    pub outcomes: Series<f64>,
    pub quarantined: Gauge<i64>,
    pub sink_pending: Series,
    pub ssh_connections: UpDownCounter<i64>,
    job_failures: Counter<u64>,
    job_success: Gauge<i64>,
    pub sessions: Gauge<i64>,
    pub runs: Gauge<i64>,
    pub recent_gaps: Gauge<i64>,
    pub job_overdue: Gauge<u64>,
    pub host_online: Series,
    /// For a host's CPUs, memory and disk, in that order.
    pub host_room: [Series; 3],
    pub host_store: Series,
    _provider: SdkMeterProvider,
}

/// A metric whose series are replaced all at once. A plain gauge would go on reporting a host that is gone.
#[derive(Clone, Default)]
pub struct Series<T = u64>(Arc<Mutex<Vec<Sample<T>>>>);

pub type Sample<T> = (T, Vec<KeyValue>);

impl Series<f64> {
    /// For a total that is counted in the database.
    fn register_counter(meter: &Meter, name: &'static str) -> Self {
        let series = Self::default();
        let observed = series.clone();
        meter.f64_observable_counter(name).with_callback(move |it| observed.observe(it)).build();
        series
    }
}

impl Series {
    fn register(meter: &Meter, name: String, unit: &'static str) -> Self {
        let series = Self::default();
        let observed = series.clone();
        let gauge = meter.u64_observable_gauge(name).with_unit(unit);
        gauge.with_callback(move |it| observed.observe(it)).build();
        series
    }
}

impl<T: Copy> Series<T> {
    fn observe(&self, instrument: &dyn AsyncInstrument<T>) {
        self.samples().iter().for_each(|(value, labels)| instrument.observe(*value, labels));
    }

    pub fn replace(&self, samples: impl Iterator<Item = Sample<T>>) {
        *self.samples() = samples.collect();
    }

    fn samples(&self) -> MutexGuard<'_, Vec<Sample<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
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
        let of_hosts =
            |name: &str, unit| Series::register(&meter, format!("paddock.host.{name}"), unit);
        Ok(Self {
            registry,
            requests: meter
                .f64_histogram("http.server.request.duration")
                .with_unit("s")
                .with_boundaries(DURATION_BUCKETS.into())
                .build(),
            events: meter.u64_counter("paddock.events.received").build(),
            refusals: meter.u64_counter("paddock.refusals").build(),
            denials: Series::register_counter(&meter, "paddock.denials"),
            spend: Series::register_counter(&meter, "paddock.spend.usd"),
            outcomes: Series::register_counter(&meter, "paddock.runs.ended"),
            quarantined: meter.i64_gauge("paddock.sessions.quarantined").build(),
            sink_pending: Series::register(&meter, "paddock.sink.pending".to_owned(), ""),
            ssh_connections: meter.i64_up_down_counter("paddock.ssh.connections").build(),
            job_failures: meter.u64_counter("paddock.job.failures").build(),
            job_success: meter.i64_gauge("paddock.job.last_success").with_unit("s").build(),
            sessions: meter.i64_gauge("paddock.sessions").build(),
            runs: meter.i64_gauge("paddock.runs").build(),
            recent_gaps: meter.i64_gauge("paddock.audit.recent_gaps").build(),
            job_overdue: meter.u64_gauge("paddock.job.overdue").build(),
            host_online: of_hosts("online", ""),
            host_room: [of_hosts("cpus", ""), of_hosts("memory", "By"), of_hosts("disk", "By")],
            host_store: of_hosts("store", "By"),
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
