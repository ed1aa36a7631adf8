//! Calls every route in the OpenAPI description as each kind of caller. `routes.txt` has the answers.

use http::Method;
use serde_json::{Value, json};

use super::harness::{Client, Paddock, Receiver, Script, text};

struct Case {
    statuses: Vec<u16>,
    method: Method,
    route: &'static str,
    body: &'static str,
}

fn cases() -> Vec<Case> {
    let parse = |line: &'static str| {
        let (statuses, call) = line.split_once("  ")?;
        let mut words = call.splitn(3, ' ');
        Some(Case {
            statuses: statuses.split(' ').map(|it| it.parse().ok()).collect::<Option<_>>()?,
            method: words.next()?.parse().ok()?,
            route: words.next()?,
            body: words.next().unwrap_or_default(),
        })
    };
    let lines = include_str!("routes.txt").lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| parse(line).unwrap_or_else(|| panic!("{line}"))).collect()
}

struct Fixtures {
    paddock: Paddock,
    sandbox: String,
    /// What stands for each parameter of a route.
    parameters: Vec<(&'static str, String)>,
}

/// Has a member make one object of every kind.
async fn create_fixtures() -> Fixtures {
    let paddock = Paddock::without_host(|_| {}).await;
    paddock.add_host("host", |host| host.capacity.cpus = 64).await;
    let admin = &paddock.admin;
    admin.add_team("other").await;
    let profile = admin.get("/v1/profiles/claude").await.ok()["source"].take();
    admin.put("/v1/profiles/it", json!({"source": profile})).await.ok();
    admin.put("/v1/prices/fallback", json!({"source": "input = 1\noutput = 1"})).await.ok();

    let receiver = Receiver::answering(200).await;
    admin.put("/v1/sinks/it", json!({"otlp": receiver.url()})).await.ok();

    let maker = admin.add_user("maker", "default", "member").await;
    maker.create("s", json!({"ask": ["*"]})).await.ok();
    let to_approve = paddock.host().ask("s", "https://asked.test/1").await;
    let to_refuse = paddock.host().ask("s", "https://asked.test/2").await;
    maker.post("/v1/sessions/s/snapshots", json!({"label": "v"})).await.ok();
    let template = maker.post("/v1/sessions/s/snapshots", json!({"label": "w"})).await.ok();
    maker.post("/v1/volumes", json!({"name": "it", "size_mib": 1024})).await.ok();
    maker.put("/v1/policies/it", json!({"source": ""})).await.ok();
    maker
        .put("/v1/secrets/it", json!({"value": "value", "to": ["a.test"], "env": ["A"]}))
        .await
        .ok();
    let build = maker.post("/v1/templates/it/builds", json!({"definition": {}})).await.ok();
    let on_terminal = json!({"argv": ["echo", "shown"], "terminal": {"columns": 80, "rows": 24}});
    maker.post("/v1/sessions/s/exec", on_terminal).await.ok();
    paddock.script("it", Script { clone_status: 1, ..Script::default() });
    maker.start_run("it", json!({})).await.ok();
    maker.report("it", "failed").await;
    let schedule = json!({"cron": "0 0 29 2 *", "run": {"repo": "a.test/b", "command": ["true"]}});
    maker.put("/v1/schedules/it", schedule).await.ok();
    let key = maker.post("/v1/keys", json!({"public_key": new_public_key()})).await.ok();
    let token = maker.list("/v1/tokens").await.remove(0);
    let recordings = async || maker.list("/v1/events?session=s&kind=recording").await;
    let recording = paddock.tick_until(recordings, |all| !all.is_empty()).await.remove(0);
    let built_at = async || maker.get("/v1/templates/it").await.ok()["built_at"].take();
    paddock.tick_until(built_at, Value::is_string).await;
    let sandbox = maker.create_sandbox(json!({})).await;

    let fixed = [
        ("{session}", "s"),
        ("{snapshot}", "s:v"),
        ("{name}", "it"),
        ("{process}", "it"),
        ("{port}", "80"),
        ("{run}", "it"),
        ("{preset}", "npm"),
        ("{host}", "host"),
        ("{team}", "default"),
        ("{user}", "maker"),
        ("{key}", "audit"),
        ("{rule}", "a.test"),
    ];
    let mut parameters = Vec::from(fixed.map(|(name, value)| (name, value.to_owned())));
    parameters.extend([
        ("approvals/{id}/refuse", format!("approvals/{to_refuse}/refuse")),
        ("approvals/{id}", format!("approvals/{to_approve}")),
        ("{recording}", text(&recording["id"])),
        ("{build}", text(&build["id"])),
        ("sandboxes/{id}", format!("sandboxes/{sandbox}")),
        ("templates/{id}", format!("templates/{}", text(&template["id"]))),
        ("keys/{id}", format!("keys/{}", text(&key["id"]))),
        ("tokens/{id}", format!("tokens/{}", text(&token["id"]))),
    ]);
    Fixtures { paddock, sandbox, parameters }
}

fn new_public_key() -> String {
    let pair = russh::keys::ssh_key::private::Ed25519Keypair::from_seed(&rand::random());
    russh::keys::PrivateKey::from(pair).public_key().to_openssh().unwrap()
}

/// `caller` makes the caller of this column of `routes.txt`, given the admin.
async fn answers_as_listed(column: usize, caller: impl AsyncFnOnce(&Client) -> Client) {
    let Fixtures { paddock, sandbox, parameters } = create_fixtures().await;
    let caller = caller(&paddock.admin).await;
    // Only those who may use the sandbox get a token for it.
    let opened = caller.post(&format!("/e2b/sandboxes/{sandbox}/connect"), json!({})).await;
    let access_token = opened.body["envdAccessToken"].as_str().unwrap_or("none");
    let caller =
        caller.with_header("e2b-sandbox-id", &sandbox).with_header("x-access-token", access_token);

    let mut wrong = Vec::new();
    for Case { statuses, method, route, body } in cases() {
        let fill = |path: String, (name, value): &(&str, String)| path.replace(name, value);
        let path = parameters.iter().fold(route.to_owned(), fill);
        let answer = caller.send(method.clone(), &path, body.to_owned()).await;
        if answer.status != statuses[column] {
            wrong.push(format!(
                "{method} {route}: {} {:.200}",
                answer.status,
                answer.body.to_string()
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

pub fn description() -> Value {
    serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap()
}

#[test]
fn every_route_is_listed() {
    let cases = cases();
    for (path, methods) in description()["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let is_it = |case: &Case| {
                case.method.as_str().eq_ignore_ascii_case(method)
                    && case.route.split('?').next() == Some(path)
            };
            assert!(cases.iter().any(is_it), "{method} {path} is not in routes.txt");
        }
    }
}

#[tokio::test]
async fn a_stranger_gets_what_is_listed() {
    answers_as_listed(0, async |admin| admin.with_token("not-a-token")).await;
}

#[tokio::test]
async fn another_teams_owner_gets_what_is_listed() {
    answers_as_listed(1, async |admin| admin.add_user("outsider", "other", "owner").await).await;
}

#[tokio::test]
async fn an_auditor_gets_what_is_listed() {
    answers_as_listed(2, async |admin| admin.add_user("auditor", "default", "auditor").await).await;
}

#[tokio::test]
async fn an_admins_key_for_reading_gets_what_is_listed() {
    answers_as_listed(3, async |admin| admin.add_token(json!({"scope": "read"})).await).await;
}

#[tokio::test]
async fn a_member_gets_what_is_listed() {
    answers_as_listed(4, async |admin| admin.add_user("member", "default", "member").await).await;
}

#[tokio::test]
async fn an_owner_gets_what_is_listed() {
    answers_as_listed(5, async |admin| admin.add_user("owner", "default", "owner").await).await;
}

#[tokio::test]
async fn an_admin_gets_what_is_listed() {
    answers_as_listed(6, async |admin| admin.clone()).await;
}

/// The keys are an admin's, so only their scopes hold them back. Another member has made all that there is.
#[tokio::test]
async fn a_key_for_metrics_or_for_its_own_sessions_reaches_no_further() {
    let Fixtures { paddock, parameters, .. } = create_fixtures().await;
    let metrics = paddock.admin.add_token(json!({"scope": "metrics"})).await;
    let own = paddock.admin.add_token(json!({"scope": "own"})).await;
    let mut changes = Vec::new();
    for Case { statuses, method, route, body } in cases() {
        let path = parameters
            .iter()
            .fold(route.to_owned(), |path, (name, value)| path.replace(name, value));
        let is_open = statuses[0] == 200 || route == "/metrics";
        assert_eq!(
            metrics.send(method.clone(), &path, body.to_owned()).await.status < 300,
            is_open,
            "{method} {route}"
        );
        if own.send(method.clone(), &path, body.to_owned()).await.status < 300 {
            let is_of_another = ["{session}", "{run}", "{snapshot}", "{id}", "{user}", "session=s"]
                .iter()
                .any(|it| route.contains(it));
            let is_admins = statuses[5] == 403;
            assert!(!is_of_another && !is_admins, "{method} {route}");
            changes.extend((method != Method::GET).then(|| route.split('?').next().unwrap()));
        }
    }
    assert_eq!(
        changes,
        [
            "/e2b/sandboxes",
            "/e2b/v2/sandboxes",
            "/v1/sessions",
            "/v1/environments",
            "/v1/uploads",
            "/v1/runs",
            "/v1/access-tokens"
        ]
    );
}
