//! What a team's webhooks are told, and what becomes of a delivery that fails.

use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

use super::harness::{
    HOUR, Paddock, Receiver, Request, SECOND, Script, assert_includes, assert_says, eventually,
    text,
};

/// Returns the signing secret.
async fn add_webhook(paddock: &Paddock, name: &str, receiver: &Receiver) -> String {
    let path = format!("/v1/webhooks/{name}");
    text(&paddock.admin.put(&path, json!({"url": receiver.url()})).await.ok()["signing_secret"])
}

async fn finish_run(paddock: &Paddock, name: &str) {
    paddock.script(name, Script { edited: &[], ..Script::default() });
    paddock.admin.start_run(name, json!({})).await.ok();
    paddock.admin.report(name, "succeeded").await;
}

/// The team's only webhook.
async fn webhook(paddock: &Paddock) -> Value {
    paddock.admin.list("/v1/webhooks").await.remove(0)
}

fn assert_signed(request: &Request, secret: &str) {
    let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap()).unwrap();
    let signed = [request.header("webhook-id"), request.header("webhook-timestamp"), &request.body];
    let mac = Hmac::<Sha256>::new_from_slice(&key).unwrap().chain_update(signed.join("."));
    let signature = BASE64_STANDARD.encode(mac.finalize().into_bytes());
    assert_eq!(request.header("webhook-signature"), format!("v1,{signature}"));
}

#[tokio::test]
async fn the_end_of_a_run_is_signed_and_told_once_to_its_own_team() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let receiver = Receiver::answering(204).await;
    let secret = add_webhook(&paddock, "hook", &receiver).await;
    admin.add_team("other").await;
    admin.start_run("foreign", json!({"session": {"team": "other"}})).await.ok();
    admin.report("foreign", "succeeded").await;
    finish_run(&paddock, "night").await;

    let settled = eventually(async || webhook(&paddock).await, |it| it["pending"] == 0).await;
    assert_eq!(settled["error"], Value::Null);
    assert!(!settled.to_string().contains("whsec_"), "{settled}");
    let [request] = &receiver.requests()[..] else { panic!("{:#?}", receiver.requests()) };
    assert_signed(request, &secret);
    let run = json!({"name": "night", "outcome": "succeeded"});
    assert_includes(&request.json(), json!({"type": "run.ended", "data": {"run": run}}));
}

#[tokio::test]
async fn a_failed_delivery_is_shown_and_repeated_under_the_same_id_even_by_another_server() {
    let mut paddock = Paddock::start().await;
    let receiver = Receiver::answering(502).await;
    let secret = add_webhook(&paddock, "hook", &receiver).await;
    finish_run(&paddock, "night").await;
    let failing = eventually(async || webhook(&paddock).await, |it| it["error"].is_string()).await;
    assert_says(&failing["error"], "502");
    assert_eq!(failing["pending"], 1);

    paddock.stop_server();
    receiver.answer(200);
    paddock.advance(HOUR).await;
    paddock.start_server().await;
    let settled =
        paddock.tick_until(async || webhook(&paddock).await, |it| it["pending"] == 0).await;
    assert_eq!(settled["error"], Value::Null);
    let requests = receiver.requests();
    let last = requests.last().unwrap();
    assert!(requests.len() >= 2);
    assert_eq!(last.header("webhook-id"), requests[0].header("webhook-id"));
    assert_signed(last, &secret);
}

#[tokio::test]
async fn a_delivery_is_given_up_after_fourteen_attempts() {
    let paddock = Paddock::start().await;
    let receiver = Receiver::counting().await;
    add_webhook(&paddock, "hook", &receiver).await;
    finish_run(&paddock, "night").await;
    // Time passes only between attempts, since a jump during an attempt would pass its deadline.
    for attempt in 1..=14 {
        let has_failed = |webhook: &Value| {
            let error = webhook["error"].as_str().unwrap_or_default();
            (500 + attempt..=514).any(|status: u32| error.contains(&status.to_string()))
        };
        eventually(async || webhook(&paddock).await, has_failed).await;
        paddock.advance(2u32.pow(attempt) * SECOND).await;
    }
    assert_eq!(webhook(&paddock).await["pending"], 0);
    assert_eq!(receiver.requests().len(), 14);
}

#[tokio::test]
async fn a_denial_is_told_to_slack_once_while_the_run_works() {
    let paddock = Paddock::start().await;
    let slack = Receiver::answering(200).await;
    let settings = json!({"url": slack.url(), "format": "slack"});
    paddock.admin.put("/v1/webhooks/chat", settings).await.ok();
    paddock.start_endless_run(&paddock.admin, "night", json!({})).await;
    for (destination, count) in [("first.test", 1), ("second.test", 2)] {
        paddock.host().deny("night", "first.test");
        paddock.host().deny("night", destination);
        paddock.tick_until(async || slack.requests(), |requests| requests.len() >= count).await;
    }
    let message = |destination: &str| {
        let text = format!("night needs attention: it was denied {destination}");
        json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false})
    };
    let told = Vec::from_iter(slack.requests().iter().map(Request::json));
    assert_eq!(told, [message("first.test"), message("second.test")]);
}

#[tokio::test]
async fn a_guests_words_cannot_mention_anyone_in_slack() {
    let paddock = Paddock::start().await;
    let slack = Receiver::answering(200).await;
    let settings = json!({"url": slack.url(), "format": "slack"});
    paddock.admin.put("/v1/webhooks/chat", settings).await.ok();
    paddock.script("night", Script { save_notes: &["outside <!channel>"], ..Script::default() });
    paddock.admin.start_run("night", json!({})).await.ok();
    assert_says(&slack.until_requests(1).await[0].json()["text"], "&lt;!channel&gt;");
}

#[tokio::test]
async fn a_guarded_address_is_refused_as_written_and_as_resolved() {
    let paddock = Paddock::without_host(|config| config.permit_ranges.clear()).await;
    paddock.add_host("host", |_| {}).await;
    let receiver = Receiver::answering(200).await;
    let set = async |url: &str| paddock.admin.put("/v1/webhooks/hook", json!({"url": url})).await;
    set(&receiver.url()).await.refused("invalid_request", "private or local");
    set("file:///hook").await.refused("invalid_request", "https:// or http://");

    set(&receiver.url().replace("127.0.0.1", "localhost")).await.ok();
    finish_run(&paddock, "night").await;
    let failing = eventually(async || webhook(&paddock).await, |it| it["error"].is_string()).await;
    assert_says(&failing["error"], "private or local");
    assert_eq!(receiver.requests().len(), 0);
}

#[tokio::test]
async fn a_receiver_that_hangs_delays_no_other_webhook() {
    let paddock = Paddock::start().await;
    let hanging = Receiver::hanging().await;
    let prompt = Receiver::answering(200).await;
    add_webhook(&paddock, "hanging", &hanging).await;
    add_webhook(&paddock, "prompt", &prompt).await;
    finish_run(&paddock, "first").await;
    hanging.until_requests(1).await;
    finish_run(&paddock, "second").await;
    prompt.until_requests(2).await;
    assert!(hanging.is_still_awaited(), "the delivery waited until the other was given up");
}
