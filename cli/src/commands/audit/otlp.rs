//! Events as OpenTelemetry logs, in OTLP's JSON encoding.

use anyhow::Result;
use chrono::{DateTime, Utc};
use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceRequest,
    common::v1::{AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList, any_value},
    logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber},
    resource::v1::Resource,
};
use paddock_client::output;
use paddock_text::event;
use serde_json::{Map, Value};

use super::collector::Collector;

/// Collectors refuse large requests.
const EVENTS_PER_REQUEST: usize = 100;

/// Prints the events, unless there is a collector to send them to.
pub async fn export(events: &[Value], mut collector: Option<&mut Collector>) -> Result<()> {
    for batch in events.chunks(EVENTS_PER_REQUEST) {
        let request = serde_json::to_value(export_request(batch))?;
        match &mut collector {
            None => output::json_line(&request.to_string()),
            Some(collector) => collector.send(&request, batch.len() as u64).await?,
        }
    }
    Ok(())
}

fn export_request(events: &[Value]) -> ExportLogsServiceRequest {
    let service = attribute("service.name".to_owned(), &"paddock".into());
    let scope = InstrumentationScope { name: "paddock.audit".to_owned(), ..Default::default() };
    let log_records = events.iter().map(record).collect();
    let logs = ResourceLogs {
        resource: Some(Resource { attributes: vec![service], ..Default::default() }),
        scope_logs: vec![ScopeLogs { scope: Some(scope), log_records, ..Default::default() }],
        ..Default::default()
    };
    ExportLogsServiceRequest { resource_logs: vec![logs] }
}

/// The event stays JSON, so that a kind which only a newer server knows is exported too.
fn record(event: &Value) -> LogRecord {
    let time = event["time"].as_str().and_then(|time| time.parse::<DateTime<Utc>>().ok());
    let nanoseconds = time.and_then(|time| time.timestamp_nanos_opt()?.try_into().ok());
    let is_notable = event["kind"] == "gap" || event["verdict"] == "denied";
    let severity = if is_notable { SeverityNumber::Warn } else { SeverityNumber::Info };
    let body = serde_json::from_value(event.clone()).map(|event| event::describe(&event).1);
    LogRecord {
        time_unix_nano: nanoseconds.unwrap_or(0),
        severity_number: severity.into(),
        event_name: format!("paddock.{}", event["kind"].as_str().unwrap_or_default()),
        body: Some(convert(&body.unwrap_or_default().into())),
        attributes: event.as_object().map_or(Vec::new(), |fields| attributes("paddock.", fields)),
        ..Default::default()
    }
}

fn attributes(prefix: &str, fields: &Map<String, Value>) -> Vec<KeyValue> {
    let given = fields.iter().filter(|(_, value)| !value.is_null());
    given.map(|(name, value)| attribute(format!("{prefix}{name}"), value)).collect()
}

fn attribute(key: String, value: &Value) -> KeyValue {
    KeyValue { key, value: Some(convert(value)), ..Default::default() }
}

fn convert(json: &Value) -> AnyValue {
    use any_value::Value::{
        ArrayValue as Array, BoolValue, DoubleValue, IntValue, KvlistValue, StringValue,
    };
    let value = match json {
        Value::Null => None,
        Value::Bool(flag) => Some(BoolValue(*flag)),
        Value::Number(number) => number.as_i64().map(IntValue).or(number.as_f64().map(DoubleValue)),
        Value::String(text) => Some(StringValue(text.clone())),
        Value::Array(items) => {
            Some(Array(ArrayValue { values: items.iter().map(convert).collect() }))
        }
        Value::Object(fields) => Some(KvlistValue(KeyValueList { values: attributes("", fields) })),
    };
    AnyValue { value }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_event_of_an_unknown_kind_keeps_its_time_and_its_fields() {
        let event =
            json!({"kind": "new", "time": "1970-01-01T00:00:01Z", "list": [7, null], "none": null});
        let record = json!(record(&event));
        assert_eq!(record["timeUnixNano"], "1000000000");
        assert_eq!(record["eventName"], "paddock.new");
        let attributes = record["attributes"].as_array().unwrap();
        let list = json!({"arrayValue": {"values": [{"intValue": "7"}, {}]}});
        assert!(attributes.contains(&json!({"key": "paddock.list", "value": list})), "{record}");
        assert_eq!(attributes.len(), 3);
    }
}
