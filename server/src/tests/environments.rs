//! Projects' own environments: which runs share one, who can touch it, and when it goes.

use serde_json::{Value, json};

use super::harness::{Client, HOUR, Paddock, assert_says, eventually, text};

fn request(dockerfile: &str, session: Value) -> Value {
    let text = format!("FROM scratch\n# {dockerfile}");
    json!({"environment": {"dockerfile_text": text}, "session": session})
}

/// Returns the template of a run that has succeeded.
async fn template_of(client: &Client, run: &str) -> String {
    client.report(run, "succeeded").await;
    text(&client.session(run).await["template"])
}

async fn run_in(client: &Client, name: &str, fields: Value) -> String {
    client.start_run(name, fields).await.ok();
    let template = template_of(client, name).await;
    client.remove(name).await.ok();
    template
}

async fn environments(client: &Client) -> Vec<String> {
    let mut names = client.column("/v1/templates", "name").await;
    names.retain(|name| name.starts_with("env-"));
    names
}

/// Returns the id of the first session of the build that is under way.
async fn until_builder(client: &Client) -> String {
    let look = async || {
        let templates = client.list("/v1/templates").await;
        let building = templates.iter().find(|it| it["last_build"]["state"] == "building");
        building.and_then(|it| it["last_build"]["session"].as_str().map(String::from))
    };
    eventually(look, Option::is_some).await.unwrap()
}

#[tokio::test]
async fn runs_share_a_build_only_if_their_files_and_grants_would_give_the_same() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let peer = admin.add_user("peer", "default", "member").await;
    admin.put("/v1/secrets/anthropic", json!({"value": "a-key"})).await.ok();
    admin
        .put("/v1/secrets/npm", json!({"value": "a-key", "to": ["n.test"], "env": ["NPM_TOKEN"]}))
        .await
        .ok();
    let granted = json!({"allow": ["a.test"]});
    paddock.host().stall(true);
    admin.start_run("one", request("a", granted.clone())).await.ok();
    peer.start_run("two", request("a", granted.clone())).await.ok();
    until_builder(admin).await;
    paddock.host().stall(false);
    let shared = template_of(admin, "one").await;
    assert_eq!(template_of(&peer, "two").await, shared);
    let builds = "select from events where detail ->> 'action' = 'template.build'";
    assert_eq!(paddock.database.execute(builds).await, 1);

    let wider = json!({"allow": ["b.test", "a.test"], "secrets": ["anthropic"], "env": {"A": "b"}, "cpus": 1});
    assert_eq!(run_in(&peer, "wider", request("a", wider)).await, shared);
    for (name, fields) in [
        ("changed", request("b", granted)),
        ("other", request("a", json!({"allow": ["b.test"]}))),
        ("denying", request("a", json!({"allow": ["a.test"], "deny": ["c.test"]}))),
        ("secret", request("a", json!({"allow": ["a.test"], "secrets": ["npm"]}))),
        ("open", request("a", json!({"allow": ["a.test"], "policy": {"mode": "observe"}}))),
    ] {
        assert_ne!(run_in(&peer, name, fields).await, shared, "{name}");
    }
}

#[tokio::test]
async fn a_build_has_the_runs_grants_and_its_denials_are_the_runs() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.put("/v1/secrets/anthropic", json!({"value": "a-key"})).await.ok();
    let session = json!({"allow": ["a.test"], "deny": ["c.test"], "secrets": ["anthropic"]});
    paddock.host().stall(true);
    admin.start_run("first", request("a", session)).await.ok();
    let builder = admin.session(&until_builder(admin).await).await;
    assert_says(&json!(builder["policy"].to_string()), "c.test");
    assert_eq!((&builder["secrets"], &builder["private"]), (&json!([]), &json!(true)));
    let name = text(&builder["name"]);
    let is_known =
        async || paddock.host().intents().iter().any(|it| it.spec.name.to_string() == name);
    eventually(is_known, |is_known| *is_known).await;
    paddock.host().deny(&name, "b.test");
    paddock.host().stall(false);

    let first = template_of(admin, "first").await;
    let report = async || admin.report("first", "succeeded").await;
    eventually(report, |report| report["denied"][0]["destination"] == "b.test").await;
    let wider = json!({"allow": ["a.test", "b.test"], "deny": ["c.test"]});
    assert_ne!(run_in(admin, "allowed", request("a", wider)).await, first);
}

#[tokio::test]
async fn a_build_stops_with_its_last_run_unless_a_person_has_asked_for_it() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    paddock.host().stall(true);
    for (run, dockerfile) in
        [("first", "shared"), ("second", "shared"), ("third", "asked"), ("last", "alone")]
    {
        admin.start_run(run, request(dockerfile, json!({}))).await.ok();
        let log = async || text(&admin.get(&format!("/v1/runs/{run}/log")).await.ok()["text"]);
        eventually(log, |log| log.contains("Starting the session")).await;
    }
    admin.post("/v1/environments", request("asked", json!({}))).await.ok();
    for run in ["first", "third", "last"] {
        admin.cancel(run).await;
    }
    let build_of = async |dockerfile: &str| {
        let mut builds =
            admin.list("/v1/templates").await.into_iter().map(|it| it["last_build"].clone());
        builds.find(|it| it["definition"].to_string().contains(&format!("# {dockerfile}"))).unwrap()
    };
    let alone =
        paddock.tick_until(async || build_of("alone").await, |it| it["state"] == "failed").await;
    assert_says(&alone["error"], "no run waits for it");

    paddock.host().stall(false);
    admin.until_session(&text(&alone["session"]), "deleted").await;
    template_of(admin, "second").await;
    eventually(async || build_of("asked").await, |it| it["state"] == "succeeded").await;
    let builds = "select from events where detail ->> 'action' = 'template.build'";
    assert_eq!(paddock.database.execute(builds).await, 3);
}

#[tokio::test]
async fn nobody_builds_an_environment_and_a_private_one_is_hidden() {
    let paddock = Paddock::start().await;
    let maker = paddock.admin.add_user("maker", "default", "member").await;
    let peer = paddock.admin.add_user("peer", "default", "member").await;
    let private = run_in(&maker, "private", request("a", json!({"private": true}))).await;
    let shared = run_in(&peer, "shared", request("a", json!({}))).await;
    assert_eq!(environments(&peer).await, [shared.as_str()]);
    assert_eq!(environments(&maker).await.len(), 2);

    let path = format!("/v1/templates/{private}");
    let log = format!("/v1/builds/{}/log", text(&maker.get(&path).await.ok()["last_build"]["id"]));
    maker.get(&log).await.ok();
    peer.get(&log).await.refused("not_found", "no such build");
    for answer in [
        peer.get(&path).await,
        peer.create("copy", json!({"template": private})).await,
        peer.post("/v1/templates/copy/builds", json!({"definition": {"from": private}})).await,
    ] {
        answer.refused("not_found", "no template");
    }
    for name in [shared.as_str(), "env-0123456789abcdef-0123456789abcdef"] {
        let path = format!("/v1/templates/{name}/builds");
        let build = peer.post(&path, json!({"definition": {}}));
        build.await.refused("forbidden", "only Paddock builds");
    }
    peer.delete(&format!("/v1/templates/{shared}")).await.refused("forbidden", "team owner");

    for (environment, session, words) in [
        (json!({"image": "a", "allow": ["a.test"]}), json!({}), "grants from `session`"),
        (json!({"image": "a"}), json!({"template": "dev"}), "either a template"),
        (
            json!({"image": "a", "devcontainer_text": "{\"dockerComposeFile\": \"a\"}"}),
            json!({}),
            "Compose",
        ),
        (json!({"dockerfile_text": "RUN a"}), json!({}), "only ARG may precede FROM"),
    ] {
        let fields = json!({"environment": environment, "session": session});
        peer.start_run("bad", fields).await.refused("invalid_request", words);
    }
}

#[tokio::test]
async fn a_run_outlasts_the_server_that_began_its_build_and_an_unused_environment_goes() {
    let mut paddock = Paddock::start().await;
    paddock.host().stall(true);
    paddock.admin.start_run("old", request("old", json!({}))).await.ok();
    until_builder(&paddock.admin).await;
    paddock.stop_server();
    paddock.start_server().await;
    paddock.host().stall(false);
    let admin = &paddock.admin;
    paddock.tick_until(async || admin.run("old").await, |run| run["state"] != "installing").await;
    template_of(admin, "old").await;

    let used = run_in(admin, "used", request("used", json!({}))).await;
    paddock.advance(10 * 24 * HOUR).await;
    let asked = admin.post("/v1/environments", request("used", json!({}))).await.ok();
    assert_eq!(asked, json!({"template": used, "build": null}));
    paddock.advance(5 * 24 * HOUR).await;
    eventually(async || environments(admin).await, |names| *names == [used.as_str()]).await;
}
