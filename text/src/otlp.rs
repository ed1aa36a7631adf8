//! Events and signed heads as OpenTelemetry logs, in OTLP's JSON encoding. Each field becomes an attribute whose name
//! starts with `paddock.`.

use chrono::{DateTime, Utc};
use serde_json::{Map, Value, json};

use crate::event;

const PREFIX: &str = "paddock.";
const HEAD: &str = "paddock.head";
/// OpenTelemetry's attribute for telling a repeat.
const UID: &str = "log.record.uid";
const SEVERITY_INFO: u8 = 9;
const SEVERITY_WARN: u8 = 13;

/// An `ExportLogsServiceRequest`.
pub fn request(records: Vec<Value>) -> Value {
    json!({"resourceLogs": [{
        "resource": {"attributes": [attribute("service.name", &"paddock".into())]},
        "scopeLogs": [{"scope": {"name": "paddock.audit"}, "logRecords": records}],
    }]})
}

/// The event stays JSON, so that a kind which only a newer server knows is exported too.
pub fn event_record(event: &Value) -> Value {
    let is_notable = event["kind"] == "gap" || event["verdict"] == "denied";
    let severity = if is_notable { SEVERITY_WARN } else { SEVERITY_INFO };
    let words = serde_json::from_value(event.clone()).map(|event| event::describe(&event).1);
    let name = format!("{PREFIX}{}", event["kind"].as_str().unwrap_or_default());
    record(&name, severity, &words.unwrap_or_default(), &event["hash"], event)
}

/// `head` has `trail`, `seq`, `time`, `hash` and `signature`.
pub fn head_record(head: &Value) -> Value {
    let mut fields = head.clone();
    // Some receivers drop a record's event name, and all keep its attributes.
    fields["kind"] = "head".into();
    let words = format!("signed up to event {}", head["seq"]);
    record(HEAD, SEVERITY_INFO, &words, &head["signature"], &fields)
}

/// The fields of each head in a request.
pub fn heads_in(request: &Value) -> impl Iterator<Item = Value> {
    let records = items(request, "resourceLogs")
        .flat_map(|it| items(it, "scopeLogs"))
        .flat_map(|it| items(it, "logRecords"));
    let fields_of = |record| {
        let field = |attribute: &Value| {
            let value = &attribute["value"];
            let value = count_in(&value["intValue"])
                .map_or_else(|| value["stringValue"].clone(), Value::from);
            Some((attribute["key"].as_str()?.strip_prefix(PREFIX)?.to_owned(), value))
        };
        Value::Object(items(record, "attributes").filter_map(field).collect())
    };
    records.map(fields_of).filter(|fields| fields["kind"] == "head")
}

/// How many records a receiver says that it drops, in an answer of success.
pub fn rejected(answer: &Value) -> u64 {
    count_in(&answer["partialSuccess"]["rejectedLogRecords"]).unwrap_or(0)
}

/// Protobuf's JSON has a 64-bit integer as a number or as a string.
fn count_in(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())
}

fn items<'a>(object: &'a Value, list: &str) -> std::slice::Iter<'a, Value> {
    object[list].as_array().map_or(&[][..], Vec::as_slice).iter()
}

fn record(name: &str, severity: u8, words: &str, uid: &Value, fields: &Value) -> Value {
    let time = fields["time"].as_str().and_then(|time| time.parse::<DateTime<Utc>>().ok());
    let nanoseconds = time.and_then(|time| time.timestamp_nanos_opt()).unwrap_or(0).max(0);
    let mut all = fields.as_object().map_or(Vec::new(), |fields| attributes(PREFIX, fields));
    all.extend(uid.is_string().then(|| attribute(UID, uid)));
    json!({
        "timeUnixNano": nanoseconds.to_string(), "severityNumber": severity, "eventName": name,
        "body": {"stringValue": words}, "attributes": all,
    })
}

fn attributes(prefix: &str, fields: &Map<String, Value>) -> Vec<Value> {
    let given = fields.iter().filter(|(_, value)| !value.is_null());
    given.map(|(name, value)| attribute(&format!("{prefix}{name}"), value)).collect()
}

fn attribute(key: &str, value: &Value) -> Value {
    json!({"key": key, "value": any_value(value)})
}

fn any_value(json: &Value) -> Value {
    match json {
        Value::Null => json!({}),
        Value::Bool(flag) => json!({"boolValue": flag}),
        Value::Number(number) if number.is_i64() => json!({"intValue": number.to_string()}),
        Value::Number(number) => json!({"doubleValue": number.as_f64()}),
        Value::String(text) => json!({"stringValue": text}),
        Value::Array(items) => {
            json!({"arrayValue": {"values": Vec::from_iter(items.iter().map(any_value))}})
        }
        Value::Object(fields) => json!({"kvlistValue": {"values": attributes("", fields)}}),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_of_an_unknown_kind_keeps_its_time_and_its_fields() {
        let event =
            json!({"kind": "new", "time": "1970-01-01T00:00:01Z", "list": [7, null], "none": null});
        let record = event_record(&event);
        assert_eq!(record["timeUnixNano"], "1000000000");
        assert_eq!(record["eventName"], "paddock.new");
        let attributes = record["attributes"].as_array().unwrap();
        let list = json!({"arrayValue": {"values": [{"intValue": "7"}, {}]}});
        assert!(attributes.contains(&json!({"key": "paddock.list", "value": list})), "{record}");
        assert_eq!(attributes.len(), 3);
    }
}
