//! W3C trace context, carried on every link as a `traceparent` string.

use std::collections::HashMap;

use opentelemetry::{propagation::TextMapPropagator, trace::TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use paddock_protocol::TRACE_HEADER;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The current span's context, to send with a request.
pub fn current() -> Option<String> {
    let mut carrier = HashMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut carrier);
    carrier.remove(TRACE_HEADER)
}

/// Makes `span` a child of the sender's, and fills its `trace_id` field for the log.
/// A missing or malformed `traceparent` starts a new trace.
pub fn continue_in(span: Span, traceparent: Option<&str>) -> Span {
    if let Some(traceparent) = traceparent {
        let carrier = HashMap::from([(TRACE_HEADER.to_owned(), traceparent.to_owned())]);
        // Setting the parent fails only when the span is filtered out, and then nothing is traced.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    }
    let trace_id = span.context().span().span_context().trace_id();
    span.record("trace_id", tracing::field::display(trace_id));
    span
}

/// Whether OpenTelemetry's own variables name a collector for `TRACES` or `METRICS`.
pub fn is_exported(signal: &str) -> bool {
    ["ENDPOINT".to_owned(), format!("{signal}_ENDPOINT")].iter().any(|name| {
        std::env::var(format!("OTEL_EXPORTER_OTLP_{name}")).is_ok_and(|url| !url.is_empty())
    })
}
