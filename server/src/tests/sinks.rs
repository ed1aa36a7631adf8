//! The trail leaves for a receiver of OTLP.

use std::collections::BTreeSet;

use paddock_text::otlp;
use serde_json::{Value, json};

use super::harness::{Paddock, Receiver, WEEK, assert_says, eventually, text};

/// The id of each event in the receiver's requests from number `first` on.
fn received(receiver: &Receiver, first: usize) -> Vec<String> {
    let mut ids = Vec::new();
    for request in &receiver.requests()[first..] {
        let request = request.json();
        let records = request["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array().unwrap();
        for record in records.iter().filter(|record| record["eventName"] != "paddock.head") {
            let attributes = record["attributes"].as_array().unwrap();
            let id = attributes.iter().find(|it| it["key"] == "log.record.uid").unwrap();
            ids.push(text(&id["value"]["stringValue"]));
        }
    }
    ids
}

async fn until_sink(paddock: &Paddock, is_expected: impl Fn(&Value) -> bool) -> Value {
    paddock.tick_until(async || paddock.admin.get("/v1/sinks/logs").await.ok(), is_expected).await
}

#[tokio::test]
async fn a_sink_gets_every_event_and_signed_head_across_an_outage_and_a_restart() {
    let mut paddock = Paddock::start().await;
    let admin = &paddock.admin.clone();
    admin.create("s", json!({})).await.ok();
    let receiver = Receiver::answering(200).await;
    let sink = json!({"otlp": receiver.url(), "headers": {"authorization": "Bearer hush"}});
    admin.put("/v1/sinks/logs", sink).await.ok();
    until_sink(&paddock, |sink| sink["pending"] == 0).await;
    let unsent = "select from sinks, event_checkpoints c where c.id > checkpoint_id union all select from event_heads where signed_seq < seq";
    paddock.tick_until(async || paddock.database.execute(unsent).await, |rows| *rows == 0).await;
    let mut taken = received(&receiver, 0);
    assert_eq!(receiver.requests()[0].header("authorization"), "Bearer hush");

    receiver.answer(503);
    (0..600).for_each(|n| paddock.host().deny("s", &format!("{n}.test")));
    eventually(async || admin.list("/v1/events?to=599.test").await.len(), |count| *count == 1)
        .await;
    assert_says(&until_sink(&paddock, |sink| sink["error"].is_string()).await["error"], "503");
    paddock.stop_server();
    let refused = receiver.requests().len();
    receiver.answer(200);
    paddock.start_server().await;
    until_sink(&paddock, |sink| sink["pending"] == 0 && sink["error"].is_null()).await;

    taken.extend(received(&receiver, refused));
    let stored = admin.list("/v1/events?limit=1000").await;
    assert_eq!(
        BTreeSet::from_iter(taken),
        BTreeSet::from_iter(stored.iter().map(|it| text(&it["hash"])))
    );
    assert!(!json!([stored, admin.list("/v1/sinks").await]).to_string().contains("hush"));
    let newest = admin.list("/v1/events?to=599.test").await[0]["hash"].clone();
    let has_newest_head = async || {
        receiver
            .requests()
            .iter()
            .any(|it| otlp::heads_in(&it.json()).any(|head| head["hash"] == newest))
    };
    paddock.tick_until(has_newest_head, |has| *has).await;
}

#[tokio::test]
async fn a_request_that_is_too_large_is_halved_and_retention_waits_for_a_sink() {
    let paddock =
        Paddock::without_host(|config| config.audit_retention_days = 1.try_into().ok()).await;
    let admin = &paddock.admin;
    admin.add_team("first").await;
    let receiver = Receiver::answering(413).await;
    admin.put("/v1/sinks/logs", json!({"otlp": receiver.url()})).await.ok();
    assert_says(
        &until_sink(&paddock, |sink| sink["error"].is_string()).await["error"],
        "one event",
    );
    assert_eq!(received(&receiver, receiver.requests().len() - 1).len(), 1);

    let old_events = async || admin.list("/v1/events?text=first").await.len();
    paddock.advance(2 * WEEK).await;
    let diagnostics = async || admin.get("/v1/diagnostics").await.ok().to_string();
    paddock.tick_until(diagnostics, |it| it.contains("until the sink logs has taken them")).await;
    assert_eq!(old_events().await, 1);

    receiver.answer(200);
    paddock.advance(WEEK).await;
    until_sink(&paddock, |sink| sink["pending"] == 0).await;
    paddock.advance(WEEK).await;
    paddock.tick_until(old_events, |count| *count == 0).await;
}
