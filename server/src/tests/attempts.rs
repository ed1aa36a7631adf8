//! Further attempts, instructions, wrapping up, loops, and what a person should do next.

use paddock_protocol::guest::{Command, Exit};
use serde_json::{Value, json};

use super::{
    budgets::{call_model, request},
    harness::{HOUR, MINUTE, Paddock, Script, assert_includes, assert_says, eventually},
    outcomes::warning_codes,
};

fn failing(edited: &'static [&'static str]) -> Script {
    Script { edited, check: Exit::Code(1), ..Script::endless() }
}

/// Returns with the agent of the run `night` under way.
async fn with_agent(limits: Value) -> Paddock {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.put("/v1/secrets/anthropic", json!({"value": "value"})).await.ok();
    let source = "secret = 'anthropic'\ncommand = ['agent']\nresume = ['agent', 'resume']";
    admin.put("/v1/profiles/plain", json!({"source": source})).await.ok();
    paddock
        .start_endless_run(
            admin,
            "night",
            json!({"agent": "plain", "check": "test", "limits": limits}),
        )
        .await;
    call_model(&paddock.host(), "night", Some(100_000));
    paddock.tick_until(async || admin.run("night").await, |run| run["under_way"] == true).await;
    paddock
}

/// Waits for a launch that resumes the conversation with these words, and returns its whole input.
async fn until_resumed_with(paddock: &Paddock, words: &str) -> String {
    let launch = async || paddock.host().last_launch("night");
    let (command, input) = paddock.tick_until(launch, |(_, input)| input.contains(words)).await;
    assert_eq!(command, Command::Argv(vec!["agent".to_owned(), "resume".to_owned()]));
    input
}

async fn until_attempt(paddock: &Paddock, number: i64) -> Value {
    let run = paddock
        .tick_until(async || paddock.admin.run("night").await, |run| run["attempt"] == number)
        .await;
    paddock.host().until_agent_works("night").await;
    run
}

#[tokio::test]
async fn a_failed_check_goes_back_to_the_agent_under_the_same_budget_and_deadline() {
    let mut paddock = with_agent(json!({"attempts": 3, "budget_usd": 5})).await;
    let host = paddock.host();
    let first = host.intent("night").spec.run.unwrap();
    paddock.script("night", failing(&["a"]));
    host.end_agent("night", 0).await;
    until_attempt(&paddock, 2).await;
    let input = until_resumed_with(&paddock, "The check failed").await;
    assert!(input.contains("checking") && !input.contains("Mend it"), "{input}");
    let second = host.intent("night").spec.run.unwrap();
    assert_eq!(
        (second.deadline, second.budget, second.is_sealed),
        (first.deadline, first.budget, false)
    );

    paddock.stop_server();
    paddock.script("night", Script { edited: &["a", "b"], ..Script::endless() });
    call_model(&host, "night", Some(200_000));
    host.end_agent("night", 0).await;
    paddock.start_server().await;
    host.connect().await;
    let run = paddock.tick_until_run("night", "ended").await;
    assert_includes(&run, json!({"outcome": "succeeded", "attempt": 2, "prompt": "Mend it"}));
    assert_includes(&run["attempts"][0], json!({"check": {"passed": false}, "cost_usd": 0.1}));
    assert_includes(&run["attempts"][1], json!({"check": {"passed": true}, "cost_usd": 0.2}));
    assert_includes(
        &run["next_step"],
        json!({"attention": "ready_to_review", "command": "paddock pr night"}),
    );
}

#[tokio::test]
async fn attempts_end_at_their_number_or_once_one_changes_nothing() {
    for (allowed, second, words, next) in [
        (2, &["b"], "the last of 2 attempts", "paddock continue night"),
        (9, &["a"], "2 of 9 changed nothing", "paddock logs night"),
    ] {
        let paddock = Paddock::start().await;
        let fields = json!({"check": "test", "limits": {"attempts": allowed}});
        paddock.start_endless_run(&paddock.admin, "night", fields).await;
        paddock.script("night", failing(&["a"]));
        paddock.host().end_agent("night", 0).await;
        until_attempt(&paddock, 2).await;
        paddock.script("night", failing(second));
        paddock.host().end_agent("night", 0).await;
        let report = paddock.admin.report("night", "failed").await;
        assert_says(&report["reason"], words);
        assert_includes(&report, json!({"attempt": 2, "next_step": {"command": next}}));
    }
}

#[tokio::test]
async fn only_a_failed_check_is_tried_again() {
    let paddock = Paddock::start().await;
    let crashes = Script { agent_status: Some(1), ..failing(&["a"]) };
    let cheats = Script {
        edited: &["tests/a.sh"],
        check_with_base_tests: Exit::Code(1),
        ..Script::default()
    };
    for (name, script, outcome) in
        [("crashes", crashes, "failed"), ("cheats", cheats, "needs_review")]
    {
        paddock.script(name, script);
        paddock
            .admin
            .start_run(name, json!({"check": "test", "limits": {"attempts": 3}}))
            .await
            .ok();
        assert_eq!(paddock.admin.report(name, outcome).await["attempt"], 1);
    }
}

#[tokio::test]
async fn an_instruction_reaches_the_agent_and_is_repeated_until_its_model_has_answered() {
    let paddock = with_agent(json!({})).await;
    let admin = &paddock.admin;
    let tell = async |text: &str| admin.post("/v1/runs/night/tell", json!({"text": text})).await;
    tell(" ").await.refused("invalid_request", "1 byte to 16 KiB");
    tell("First").await.ok();
    assert!(!until_resumed_with(&paddock, "First").await.contains("Mend it"));
    tell("Second").await.ok();
    assert!(until_resumed_with(&paddock, "Second").await.contains("First"));
    paddock.advance(MINUTE).await;
    call_model(&paddock.host(), "night", Some(1));
    tell("Third").await.ok();
    assert!(until_resumed_with(&paddock, "Third").await.starts_with("Third"));

    paddock.host().end_agent("night", 0).await;
    assert_eq!(paddock.tick_until_run("night", "ended").await["outcome"], "succeeded");
    tell("Late").await.refused("not_running", "paddock continue night");
    paddock.start_endless_run(admin, "plain", json!({})).await;
    admin
        .post("/v1/runs/plain/tell", json!({"text": "Hello"}))
        .await
        .refused("not_running", "plain command");
}

#[tokio::test]
async fn an_agent_is_told_to_wrap_up_near_its_budget() {
    let paddock = with_agent(json!({"budget_usd": 1})).await;
    call_model(&paddock.host(), "night", Some(750_000));
    until_resumed_with(&paddock, "Only $0.15 is left of the run's budget. Wrap up").await;
    paddock.host().end_agent("night", 0).await;
    assert_eq!(warning_codes(&paddock.tick_until_run("night", "ended").await), ["wrapped_up"]);
}

#[tokio::test]
async fn an_agent_is_told_to_wrap_up_near_its_deadline() {
    let paddock = with_agent(json!({"timeout_seconds": 8 * 3600})).await;
    paddock.advance(8 * HOUR - 10 * MINUTE).await;
    until_resumed_with(&paddock, "s are left until the run's deadline. Wrap up").await;
}

#[tokio::test]
async fn a_request_that_only_ever_fails_is_a_loop_and_an_outage_is_none() {
    let paddock = with_agent(json!({})).await;
    let host = paddock.host();
    let get = |path: &str, status| {
        let mut event = request(status);
        event["method"] = json!("GET");
        event["path"] = json!(path);
        event
    };
    let mut overloaded = request(529);
    overloaded["model"] = json!("m");
    overloaded["path"] = json!("/v1/other");
    for _ in 0..30 {
        for event in [overloaded.clone(), get("/login", 401), get("/login", 200)] {
            host.record("night", event);
        }
    }
    (0..12).for_each(|_| host.record("night", get("/gone", 404)));
    let run = paddock
        .tick_until(async || paddock.admin.run("night").await, |run| run["warnings"] != json!([]))
        .await;
    assert_eq!(warning_codes(&run), ["looping"]);
    assert_says(&run["warnings"][0]["text"], "GET api.anthropic.com/gone failed 1");
    assert_eq!(run["state"], "running");
}

#[tokio::test]
async fn a_rerun_repeats_the_request_under_a_new_name_and_an_old_name_is_not_offered_as_a_command()
{
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let fields = json!({"check": "test", "session": {"env": {"KEY": "value"}, "cpus": 2}, "limits": {"budget_usd": 3}});
    let first = admin.start_run("night", fields).await.ok();
    admin.report("night", "succeeded").await;
    for (from, name) in [("night", "night-rerun-1"), ("night-rerun-1", "night-rerun-2")] {
        assert_eq!(
            admin.post(&format!("/v1/runs/{from}/rerun"), json!({})).await.ok()["name"],
            name
        );
        assert_includes(
            &admin.report(name, "succeeded").await,
            json!({"budget_usd": 3.0, "check": {"command": "test"}}),
        );
        assert_includes(&admin.session(name).await, json!({"cpus": 2, "env": {"KEY": "value"}}));
    }
    admin.remove("night").await.ok();
    admin.post("/v1/runs/night-rerun-1/rerun", json!({"name": "night"})).await.ok();
    let id = first["id"].as_str().unwrap();
    eventually(
        async || admin.run(id).await,
        |run| run["next_step"]["command"] == format!("paddock pr {id}"),
    )
    .await;
}

#[tokio::test]
async fn work_that_changes_ci_files_is_not_pushed_and_a_forge_that_is_away_fails_only_the_pull_request()
 {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    // Nothing listens on this port.
    let fields = json!({"pr": true, "repo": "https://127.0.0.1:1/acme/web"});
    admin
        .start_run("early", fields.clone())
        .await
        .refused("pull_request_failed", "`--pr` needs a token");
    admin.put("/v1/secrets/gitea", json!({"value": "value", "to": ["127.0.0.1:1"]})).await.ok();
    let paths: [&[&str]; 4] = [
        &[".GitHub/workflows/node_modules/a.yml"],
        &[".forgejo"],
        &["a/.gitlab-ci.yml"],
        &["Jenkinsfile"],
    ];
    for (index, edited) in paths.into_iter().enumerate() {
        let name = format!("ci{index}");
        paddock.script(&name, Script { edited, ..Script::default() });
        admin.start_run(&name, fields.clone()).await.ok();
        let report = admin.report(&name, "succeeded").await;
        assert_eq!(warning_codes(&report), ["ci_changed"]);
        assert_eq!(report["next_step"]["attention"], "needs_decision");
    }
    admin.start_run("away", fields).await.ok();
    let look = async || {
        paddock.advance(MINUTE).await;
        admin.run("away").await
    };
    eventually(
        async || admin.run("away").await,
        |run| run["reason"].to_string().contains("tried again"),
    )
    .await;
    let run = eventually(look, |run| run["state"] == "ended").await;
    assert_eq!(run["outcome"], "succeeded");
    assert_eq!(warning_codes(&run), ["pr_failed"]);
    assert_eq!(run["next_step"]["command"], "paddock pr away");
}
