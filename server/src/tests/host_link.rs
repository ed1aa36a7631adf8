//! Who may open a host's link, and what a host is believed about.

use http::Method;
use paddock_protocol::host_link::{Observed, PATH, Report};
use serde_json::json;

use super::harness::{Client, HOUR, Paddock, eventually, text};

#[tokio::test]
async fn an_enrolment_token_works_once_within_a_day_and_a_hosts_secret_is_no_key() {
    let paddock = Paddock::without_host(|_| {}).await;
    let new_token = async || {
        let token = paddock.admin.post("/v1/enrolment-tokens", json!({})).await.ok();
        paddock.admin.with_token(&text(&token["token"]))
    };
    let enrol = async |client: &Client, digit: &str| {
        let id = format!("00000000-0000-4000-8000-00000000000{digit}");
        let host = json!({"id": id, "name": format!("host{digit}"), "secret": digit.repeat(64)});
        client.post("/v1/hosts", host).await.status
    };
    let token = new_token().await;
    assert_eq!([enrol(&token, "1").await, enrol(&token, "2").await], [204, 401]);
    assert_eq!(token.with_token(&"1".repeat(64)).get("/v1/sessions").await.status, 401);

    let old = new_token().await;
    paddock.advance(24 * HOUR).await;
    assert_eq!(enrol(&old, "3").await, 401);
}

#[tokio::test]
async fn a_host_cannot_speak_for_the_server_or_of_another_hosts_session() {
    let paddock = Paddock::start().await;
    paddock.admin.create("foreign", json!({})).await.ok();
    let other = paddock.add_host("other", |_| {}).await;
    assert_eq!(paddock.admin.create("own", json!({})).await.ok()["host"], "other");
    let own = other.intent("own").session;
    let gap = |reason| json!({"kind": "gap", "reason": reason});
    other.record_from("host", paddock.host().intent("foreign").session, gap("forged"));
    other.record_from("server", own, gap("forged"));
    other.record_from("host", own, gap("true\0"));

    let reasons = async || paddock.admin.column("/v1/events?kind=gap", "reason").await;
    let stored = eventually(reasons, |all| all.iter().any(|it| it.starts_with("true")));
    assert_eq!(stored.await, ["true\\x00"]);
}

#[tokio::test]
async fn the_link_agrees_on_a_version() {
    let paddock = Paddock::without_host(|_| {}).await;
    let admin = &paddock.admin;
    let token = text(&admin.post("/v1/enrolment-tokens", json!({})).await.ok()["token"]);
    let secret = "1".repeat(64);
    let host =
        json!({"id": "00000000-0000-4000-8000-000000000001", "name": "host", "secret": secret});
    admin.with_token(&token).post("/v1/hosts", host).await.ok();
    let offering = |versions: &str| {
        admin
            .with_token(&secret)
            .with_header("connection", "upgrade")
            .with_header("upgrade", versions)
    };
    assert_eq!(offering("paddock-host-link/9").get(PATH).await.body["code"], "link_version");
    let request = offering("paddock-host-link/9, paddock-host-link/1").request(Method::GET, PATH);
    assert_eq!(request.send().await.unwrap().headers()["upgrade"], "paddock-host-link/1");
}

#[tokio::test]
async fn a_report_from_an_older_generation_changes_nothing() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("s", json!({})).await.ok();
    let older = paddock.host().last_report("s");
    admin.change("s", "pause").await.ok();
    paddock.host().send_report(Report { state: Observed::Failed, seq: 99, ..older });
    // Reports arrive in order, so the late report has been handled when this call returns.
    admin.create("marker", json!({})).await.ok();
    assert_eq!(admin.state("s").await, "paused");
}
