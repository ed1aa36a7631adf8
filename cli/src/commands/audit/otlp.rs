//! Events as OpenTelemetry logs, in OTLP's JSON encoding.

use std::time::Duration;

use anyhow::{Context, Result};
use chrono::{DateTime, Utc};
use paddock_client::{output, retry, saved::variable};
use paddock_protocol::event::words;
use serde_json::{Map, Value, json};
use url::Url;

const INFO: u8 = 9;
const WARN: u8 = 13;
/// Collectors refuse large requests.
const EVENTS_PER_REQUEST: usize = 100;

/// With `should_retry`, waits for a collector that is away.
pub async fn export(events: &[Value], collector: Option<&Url>, should_retry: bool) -> Result<()> {
    for batch in events.chunks(EVENTS_PER_REQUEST) {
        let request = json!({"resourceLogs": [{
            "resource": {"attributes": [{"key": "service.name", "value": {"stringValue": "paddock"}}]},
            "scopeLogs": [{"scope": {"name": "paddock.audit"}, "logRecords": Vec::from_iter(batch.iter().map(record))}],
        }]});
        match collector {
            None => output::json_line(&request.to_string()),
            Some(collector) if should_retry => {
                retry::while_transient(|| send(collector, &request), output::print_error).await?;
            }
            Some(collector) => send(collector, &request).await?,
        }
    }
    Ok(())
}

async fn send(collector: &Url, body: &Value) -> Result<()> {
    let url = if collector.path() == "/" { collector.join("v1/logs")? } else { collector.clone() };
    let mut request = reqwest::Client::new().post(url).timeout(Duration::from_secs(30)).json(body);
    let headers = variable("OTEL_EXPORTER_OTLP_HEADERS").unwrap_or_default();
    for (name, value) in
        url::form_urlencoded::parse(headers.replace('+', "%2B").replace(',', "&").as_bytes())
    {
        request = request.header(name.trim(), value.trim());
    }
    request
        .send()
        .await
        .and_then(|answer| answer.error_for_status())
        .map(drop)
        .context("the collector did not take the events")
}

fn record(event: &Value) -> Value {
    let time = event["time"]
        .as_str()
        .and_then(|time| time.parse::<DateTime<Utc>>().ok()?.timestamp_nanos_opt());
    let is_notable = event["kind"] == "gap" || event["verdict"] == "denied";
    let body = serde_json::from_value(event.clone()).map(|event| words::describe(&event).1);
    json!({
        "timeUnixNano": time.unwrap_or(0).to_string(),
        "severityNumber": if is_notable { WARN } else { INFO },
        "eventName": format!("paddock.{}", event["kind"].as_str().unwrap_or_default()),
        "body": {"stringValue": body.unwrap_or_default()},
        "attributes": event.as_object().map(|fields| attributes("paddock.", fields)),
    })
}

fn attributes(prefix: &str, fields: &Map<String, Value>) -> Vec<Value> {
    let given = fields.iter().filter(|(_, value)| !value.is_null());
    given
        .map(|(name, value)| json!({"key": format!("{prefix}{name}"), "value": any_value(value)}))
        .collect()
}

fn any_value(value: &Value) -> Value {
    match value {
        Value::Null => json!({}),
        Value::Bool(flag) => json!({"boolValue": flag}),
        Value::Number(number) if number.is_f64() => json!({"doubleValue": number}),
        Value::Number(number) => json!({"intValue": number.to_string()}),
        Value::String(text) => json!({"stringValue": text}),
        Value::Array(items) => {
            json!({"arrayValue": {"values": Vec::from_iter(items.iter().map(any_value))}})
        }
        Value::Object(fields) => json!({"kvlistValue": {"values": attributes("", fields)}}),
    }
}
