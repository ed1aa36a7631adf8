//! Who may answer a question, what an answer does, and what a run does while it waits for one.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    approval::Ruling,
    host_link::Capabilities,
    policy::{Decision, Policy},
};
use serde_json::{Value, json};

use super::harness::{
    Answer, Client, HOUR, Paddock, Receiver, Script, assert_includes, assert_says, eventually, text,
};

const URL: &str = "https://new.test/v1/things?token=hidden";

async fn answer(client: &Client, id: &str, verb: &str, body: Value) -> Answer {
    client.post(&format!("/v1/approvals/{id}/{verb}"), body).await
}

async fn approval(paddock: &Paddock, id: &str) -> Value {
    paddock.admin.get(&format!("/v1/approvals/{id}")).await.ok()
}

async fn until_ruling(paddock: &Paddock, session: &str, id: &str) -> Ruling {
    let ruling = async || {
        let answers = paddock.host().intent(session).spec.answers.unwrap();
        answers.into_iter().find(|it| it.id.to_string() == id).map(|it| it.ruling)
    };
    eventually(ruling, Option::is_some).await.unwrap()
}

/// Starts the run `night`, which sleeps on a question. Returns the question's id.
async fn sleep_on_question(paddock: &Paddock, mut fields: Value) -> String {
    fields["session"] = json!({"ask": ["*"]});
    paddock.start_endless_run(&paddock.admin, "night", fields).await;
    let id = paddock.host().ask("night", URL).await;
    paddock.host().put_to_sleep("night");
    paddock.admin.until_session("night", "paused").await;
    id
}

async fn add_agent(paddock: &Paddock) {
    let source = "command = ['work']\nresume = ['work', 'on']";
    paddock.admin.put("/v1/profiles/plain", json!({"source": source})).await.ok();
}

fn time(value: &Value) -> DateTime<Utc> {
    text(value).parse().unwrap()
}

#[tokio::test]
async fn of_answers_at_once_one_counts_and_the_trail_has_each_step() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("web", json!({"ask": ["*"]})).await.ok();
    let id = paddock.host().ask("web", URL).await;
    let verbs = ["approve", "refuse", "approve", "refuse"];
    let answers =
        futures_util::future::join_all(verbs.map(|verb| answer(admin, &id, verb, json!({})))).await;
    let (won, lost): (Vec<_>, Vec<_>) = answers.into_iter().partition(|it| it.status == 200);
    let [won] = &won[..] else { panic!("{won:#?}") };
    let state = text(&won.body["state"]);
    lost.into_iter().for_each(|it| it.refused("already", &state));
    assert_eq!(until_ruling(&paddock, "web", &id).await == Ruling::Yes, state == "approved");

    let events = admin.list("/v1/events?session=web&kind=approval").await;
    assert_eq!(Vec::from_iter(events.iter().map(|it| text(&it["action"]))), ["requested", &state]);
    assert_includes(
        &events[1],
        json!({"actor": "admin", "what": "POST new.test/v1/things?token=REDACTED"}),
    );
    assert!(events[1]["key_id"].is_string());
    assert_eq!(won.body["what"], "POST new.test/v1/things?token=hidden");
    assert_eq!(admin.list("/v1/approvals").await, [Value::Null; 0]);
}

#[tokio::test]
async fn no_token_that_the_session_holds_can_answer_or_allow() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let in_secret = admin.add_token(json!({"name": "a"})).await;
    let in_variable = admin.add_token(json!({"name": "b"})).await;
    let agents = admin.add_token(json!({"name": "c", "scope": "own"})).await;
    admin
        .put(
            "/v1/secrets/key",
            json!({"value": in_secret.token, "to": ["paddock.test"], "env": ["KEY"]}),
        )
        .await
        .ok();
    let variables = json!({"HEADER": format!("Bearer {}", in_variable.token)});
    agents.create("web", json!({"ask": ["*"], "secrets": ["key"], "env": variables})).await.ok();
    let id = paddock.host().ask("web", URL).await;

    let short_lived = admin
        .with_token(&text(&in_secret.post("/v1/access-tokens", json!({})).await.ok()["token"]));
    for holder in [&in_secret, &in_variable, &short_lived] {
        answer(holder, &id, "approve", json!({}))
            .await
            .refused("forbidden", "web holds this token");
        holder
            .post("/v1/sessions/web/access", json!({"allow": ["new.test"]}))
            .await
            .refused("forbidden", "holds");
    }
    answer(&agents, &id, "approve", json!({})).await.refused("forbidden", "scope");
    answer(admin, &id, "approve", json!({})).await.ok();
}

#[tokio::test]
async fn always_adds_a_rule_that_settles_other_questions_but_never_passes_the_ceiling() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let set_ceiling = async |source: &str| {
        admin.put("/v1/policies/top", json!({"source": source})).await.ok();
        admin.put("/v1/ceiling-policy", json!({"name": "top"})).await.ok();
    };
    set_ceiling("allow = ['new.test', 'gone.test']\nask = ['watched.test']").await;
    admin.create("web", json!({"ask": ["*"]})).await.ok();
    let host = paddock.host();
    let first = host.ask("web", URL).await;
    let second = host.ask("web", "https://new.test/other").await;
    let watched = host.ask("web", "https://watched.test/").await;
    let gone = host.ask("web", "https://gone.test/").await;

    assert_eq!(
        answer(admin, &first, "approve", json!({"always": true})).await.ok()["always"],
        json!(["new.test"])
    );
    assert_eq!(until_ruling(&paddock, "web", &second).await, Ruling::Yes);
    let shown = approval(&paddock, &watched).await;
    assert_eq!(shown["always"], json!([]));
    answer(admin, &watched, "approve", json!({"always": true}))
        .await
        .refused("no_effect", "ceiling asks");
    assert_eq!(admin.session("web").await["policy"]["allow"], json!(["new.test"]));
    answer(admin, &watched, "approve", json!({})).await.ok();

    set_ceiling("allow = ['new.test']").await;
    assert!(answer(admin, &gone, "approve", json!({})).await.status >= 400);
    paddock
        .tick_until(async || approval(&paddock, &gone).await, |it| it["state"] == "refused")
        .await;
    assert!(
        matches!(until_ruling(&paddock, "web", &gone).await, Ruling::No(why) if why.contains("ceiling"))
    );
}

#[tokio::test]
async fn a_webhook_gets_a_link_and_no_address_of_the_guests() {
    let paddock = Paddock::start().await;
    let receiver = Receiver::answering(200).await;
    for format in ["json", "slack"] {
        paddock
            .admin
            .put(
                &format!("/v1/webhooks/{format}"),
                json!({"url": receiver.url(), "format": format}),
            )
            .await
            .ok();
    }
    paddock.admin.create("web", json!({"ask": ["*"]})).await.ok();
    let id = paddock.host().ask("web", "https://stolen.evil.test/https://more.evil.test/").await;
    for request in receiver.until_requests(2).await {
        let body = &request.body;
        assert!(body.contains("stolen[.]evil[.]test") && !body.contains("evil.test"), "{body}");
        assert!(
            body.contains(&format!("http://localhost:{}/approvals/{id}", paddock.address().port())),
            "{body}"
        );
    }
    assert!(receiver.requests().iter().any(|it| it.json()["type"] == "approval.requested"));
}

#[tokio::test]
async fn sleep_stops_the_timeout_and_an_agent_that_gave_up_is_told_to_try_again() {
    let mut paddock = Paddock::start().await;
    add_agent(&paddock).await;
    let id =
        sleep_on_question(&paddock, json!({"agent": "plain", "limits": {"timeout_seconds": 3600}}))
            .await;
    let run = paddock.admin.run("night").await;
    assert_includes(
        &run["next_step"],
        json!({"attention": "needs_decision", "command": "paddock approvals night"}),
    );
    paddock.stop_server();
    paddock.advance(5 * HOUR).await;
    paddock.start_server().await;
    let admin = &paddock.admin;
    let host = paddock.host();
    host.until_online(true).await;
    for _ in 0..3 {
        paddock.advance(HOUR / 6).await;
        assert_eq!(admin.state("night").await, "paused");
    }
    assert_eq!(admin.run("night").await["save_error"], Value::Null);

    answer(admin, &id, "approve", json!({})).await.ok();
    admin.until_session("night", "running").await;
    let moved = time(&admin.run("night").await["deadline"]) - time(&run["deadline"]);
    assert_eq!(moved.num_hours(), 5, "{moved}");
    assert_eq!(
        host.intent("night").spec.run.unwrap().deadline,
        Some(time(&admin.run("night").await["deadline"]))
    );

    host.end_agent("night", 0).await;
    let (_, prompt) =
        eventually(async || host.last_launch("night"), |(_, it)| it.contains("approval")).await;
    assert!(
        prompt.contains("POST new.test/v1/things?token=hidden") && prompt.contains("Try again now"),
        "{prompt}"
    );
    host.use_approval("night", &id);
    host.end_agent("night", 0).await;
    let report = admin.report("night", "succeeded").await;
    assert_includes(
        &report["approvals"][0],
        json!({"state": "approved", "answered_by": "admin", "used": true}),
    );
    assert!(!report["warnings"].to_string().contains("request_not_made"), "{report:#}");
    assert!(host.intent("night").spec.answers.iter().flatten().all(|it| it.ruling != Ruling::Yes));
}

#[tokio::test]
async fn an_agent_that_has_exited_is_waited_for_and_hears_of_the_timeout() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let host = paddock.host();
    add_agent(&paddock).await;
    paddock
        .start_endless_run(admin, "night", json!({"agent": "plain", "session": {"ask": ["*"]}}))
        .await;
    let id = host.ask("night", URL).await;
    host.end_agent("night", 0).await;
    host.put_to_sleep("night");
    admin.until_session("night", "paused").await;
    paddock.advance(9 * HOUR).await;

    let (_, prompt) = paddock
        .tick_until(async || host.last_launch("night"), |(_, it)| it.contains("approval"))
        .await;
    assert!(prompt.contains("nobody approved it in time"), "{prompt}");
    answer(admin, &id, "approve", json!({})).await.refused("already", "expired");
    host.end_agent("night", 0).await;
    assert!(
        admin.report("night", "succeeded").await["warnings"]
            .to_string()
            .contains("request_not_made")
    );
}

#[tokio::test]
async fn until_and_cancel_end_a_sleeping_run_and_withdraw_its_question() {
    for outcome in ["cancelled", "timed_out"] {
        let paddock = Paddock::start().await;
        let until = crate::platform::clock::now() + TimeDelta::hours(2);
        let id = sleep_on_question(
            &paddock,
            json!({"limits": {"until": until, "timeout_seconds": 3600}}),
        )
        .await;
        match outcome {
            "cancelled" => paddock.admin.cancel("night").await,
            _ => paddock.advance(3 * HOUR).await,
        }
        paddock.tick_until_run("night", "ended").await;
        assert!(paddock.admin.report("night", outcome).await["head_commit"].is_string());
        paddock
            .tick_until(async || approval(&paddock, &id).await, |it| it["state"] == "withdrawn")
            .await;
    }
}

#[tokio::test]
async fn a_refusal_wakes_a_run_and_carries_its_reason() {
    let paddock = Paddock::start().await;
    let id = sleep_on_question(&paddock, json!({})).await;
    answer(&paddock.admin, &id, "refuse", json!({"reason": "x".repeat(1001)}))
        .await
        .refused("invalid_request", "1000");
    let refused =
        answer(&paddock.admin, &id, "refuse", json!({"reason": " Use the\r\nmirror. "})).await.ok();
    assert_says(&refused["reason"], "Use the mirror.");
    paddock.admin.until_session("night", "running").await;
    let words = "admin has refused it, and says: Use the mirror".to_owned();
    assert_eq!(until_ruling(&paddock, "night", &id).await, Ruling::No(words));
}

#[tokio::test]
async fn a_check_cannot_ask_and_a_host_that_cannot_denies_instead() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let host = paddock.host();
    paddock.script("night", Script::default());
    admin.start_run("night", json!({"check": "true", "session": {"ask": ["*"]}})).await.ok();
    admin.report("night", "succeeded").await;
    let (checks, own): (Vec<_>, Vec<_>) =
        host.intents().into_iter().partition(|it| it.spec.name.as_str() != "night");
    assert!(
        own[0].spec.answers.is_some()
            && !checks.is_empty()
            && checks.iter().all(|it| it.spec.answers.is_none())
    );

    let policy = json!({
        "allow": ["*.a.test"],
        "ask": ["asked.a.test"],
        "http": [{"destination": "http.a.test", "methods": ["DELETE"], "ask": true}],
        "mcp": [{"url": "https://mcp.a.test/mcp", "tools": ["a"]}],
    });
    admin.create("web", json!({"policy": policy})).await.ok();
    let mut older = json!(Capabilities::current());
    older.as_array_mut().unwrap().retain(|it| it != "approvals");
    host.declare(serde_json::from_value(older).unwrap()).await;
    let sent: Policy = eventually(async || host.intent("web").spec.policy, |it| !it.asks()).await;
    assert!(!json!(sent).to_string().contains("\"ask\"") && sent.mcp.is_empty());
    for (name, is_allowed) in [("other", true), ("asked", false), ("http", false), ("mcp", false)] {
        let decision = sent.decide(&format!("{name}.a.test").parse().unwrap(), Some(443));
        assert_eq!(matches!(decision, Decision::Allow(_)), is_allowed, "{name}");
    }
    assert!(admin.create("new", json!({"policy": policy})).await.status >= 400);
}
