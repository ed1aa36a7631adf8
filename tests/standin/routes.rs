//! Calls every route in the OpenAPI description as each kind of caller. `routes.txt` has the answers.

use paddock_tests::{Testbed, quote};
use serde_json::{Value, json};

struct Case {
    statuses: Vec<u16>,
    method: &'static str,
    route: &'static str,
    body: &'static str,
}

fn cases() -> Vec<Case> {
    let lines = include_str!("routes.txt").lines().filter(|line| !line.starts_with('#'));
    let parse = |line: &'static str| {
        let (statuses, call) = line.split_once("  ")?;
        let mut words = call.splitn(3, ' ');
        let statuses =
            statuses.split(' ').map(|status| status.parse().ok()).collect::<Option<_>>()?;
        Some(Case {
            statuses,
            method: words.next()?,
            route: words.next()?,
            body: words.next().unwrap_or_default(),
        })
    };
    lines.map(|line| parse(line).unwrap_or_else(|| panic!("{line}"))).collect()
}

/// Makes one object of every kind. Returns what stands for each parameter of a route.
fn create_fixtures(bed: &Testbed) -> Vec<(&'static str, String)> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (maker, as_maker) = bed.add_user("maker", "default", "member");
    bed.write("it.toml", "");
    bed.run(&format!(
        "paddock team create other; paddock profile show claude | paddock profile set it -; {as_maker}
         paddock create s --cpus 1 --memory 512M; paddock snapshot create s v; paddock volume create it
         paddock policy set it; echo value | paddock secret set it --to a.test --env A; paddock template build it
         ssh -tt s@maker-gateway echo; paddock run it --detach --repo a.test/b -- true; paddock wait it || true"
    ))
    .ok();
    let (_, sandbox) = bed.api("", "POST", "/e2b/sandboxes", &format!("-H X-API-Key:{maker}"));
    let first =
        |noun| text(&bed.run(&format!("paddock {noun} ls --user maker --json")).json()[0]["id"]);
    let fixed = [
        ("{session}", "s"),
        ("{snapshot}", "s:v"),
        ("{name}", "it"),
        ("{process}", "it"),
        ("{port}", "80"),
        ("{run}", "it"),
        ("{preset}", "npm"),
        ("{host}", "standin"),
        ("{team}", "default"),
        ("{user}", "maker"),
    ];
    let found = [
        ("{recording}", text(&bed.event("s", json!({"kind": "recording"}))["id"])),
        ("{build}", text(&bed.run("paddock template show it --json").json()["last_build"]["id"])),
        ("sandboxes/{id}", format!("sandboxes/{}", text(&sandbox["sandboxID"]))),
        (
            "templates/{id}",
            format!(
                "templates/{}",
                text(
                    &bed.run(&format!("{as_maker} paddock snapshot create s w --json")).json()["id"]
                )
            ),
        ),
        ("keys/{id}", format!("keys/{}", first("key"))),
        ("tokens/{id}", format!("tokens/{}", first("token"))),
    ];
    fixed.map(|(name, value)| (name, value.to_owned())).into_iter().chain(found).collect()
}

/// `callers` makes the tokens for the columns from `first` on.
fn answers_as_listed(first: usize, callers: impl Fn(&Testbed) -> Vec<String>) {
    let bed = Testbed::standin();
    let parameters = create_fixtures(&bed);
    let mut wrong = Vec::new();
    let callers = callers(&bed);
    let sandbox = parameters
        .iter()
        .find_map(|(_, value)| value.strip_prefix("sandboxes/"))
        .unwrap_or_default();
    // Only those who may use the sandbox get a token for it.
    let for_e2b = callers.iter().map(|key| {
        let (_, opened) = bed.api(
            "",
            "POST",
            &format!("/e2b/sandboxes/{sandbox}/connect"),
            &format!("-H X-API-Key:{key}"),
        );
        format!(
            "-H X-API-Key:{key} -H E2b-Sandbox-Id:{sandbox} -H X-Access-Token:{}",
            opened["envdAccessToken"]
        )
    });
    let for_e2b: Vec<String> = for_e2b.collect();
    for Case { statuses, method, route, body } in cases() {
        let path = parameters
            .iter()
            .fold(route.to_owned(), |path, (name, value)| path.replace(name, value));
        for ((column, caller), headers) in (first..).zip(&callers).zip(&for_e2b) {
            let (status, answer) =
                bed.api(caller, method, &path, &format!("{headers} -d {}", quote(body)));
            if status != statuses[column] {
                wrong.push(format!(
                    "{method} {route} column {column}: {status} {answer:.200}",
                    answer = answer.to_string()
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn description() -> Value {
    serde_json::from_str(include_str!("../../docs/openapi.json"))
        .unwrap_or_else(|error| panic!("{error}"))
}

/// The method, path and operation of every route but E2B's.
fn own_routes(description: &Value) -> impl Iterator<Item = (String, &String, &Value)> {
    let paths = description["paths"].as_object().into_iter().flatten();
    paths.filter(|(path, _)| !path.starts_with("/e2b/")).flat_map(|(path, methods)| {
        let methods = methods.as_object().into_iter().flatten();
        methods.map(move |(method, operation)| (method.to_uppercase(), path, operation))
    })
}

#[test]
fn every_route_refuses_an_unknown_parameter_and_a_body_that_it_does_not_take() {
    let bed = Testbed::shared();
    let refuses = |method: &str, path: &str, flags: &str, expected: u16| {
        let (status, problem) = bed.api("$PADDOCK_TOKEN", method, path, flags);
        let is_named = problem["detail"].as_str().is_some_and(|text| text.contains("colour"));
        assert!(status == expected && is_named, "{method} {path} {flags}: {status} {problem}");
    };
    for (method, path, operation) in own_routes(&description()) {
        let path = path.replace(['{', '}'], "");
        refuses(&method, &format!("{path}?colour=red"), "", 400);
        if operation["requestBody"].is_null() {
            refuses(&method, &path, r#"-d '{"colour": "red"}'"#, 422);
        }
    }
    bed.create_session("s", "");
    let nested = r#"-d '{"argv": ["true"], "terminal": {"columns": 80, "rows": 24, "colour": 1}}'"#;
    refuses("POST", "/v1/sessions/s/exec", nested, 422);

    let get = |path, flags| bed.api("$PADDOCK_TOKEN", "GET", path, flags);
    let (_, problem) = get("/v1/sessions?all=true&team=data", "");
    assert!(problem["detail"].as_str().unwrap().contains("\"team\". This route takes all, "));
    for (path, flags) in
        [("/v1/policies?limit=5&", ""), ("/v1/me?", "-d {}"), ("/v1/me", "-d null")]
    {
        assert_eq!(get(path, flags).0, 200, "{path} {flags}");
    }
    let key = "-H X-API-Key:$PADDOCK_TOKEN";
    assert_eq!(get("/e2b/v2/sandboxes?colour=red", key).0, 200);
}

#[test]
fn every_body_refuses_unknown_fields_at_any_depth() {
    // An enum has no fields to spare, and the test above tries the size.
    const CHECKED_OTHERWISE: [&str; 2] = ["SecretPlace", "TerminalSize"];
    let description = description();
    let bodies = own_routes(&description).map(|(_, path, it)| (&path[..], &it["requestBody"]));
    let mut pending: Vec<(&str, &Value)> = bodies.collect();
    let mut seen = Vec::from(CHECKED_OTHERWISE);
    while let Some((owner, schema)) = pending.pop() {
        if let Some((_, name)) = schema["$ref"].as_str().and_then(|to| to.rsplit_once('/'))
            && !seen.contains(&name)
        {
            seen.push(name);
            pending.push((name, &description["components"]["schemas"][name]));
        }
        let is_closed = schema["properties"].is_null() || schema["additionalProperties"] == false;
        assert!(is_closed, "{owner} needs #[serde(deny_unknown_fields)]");
        let fields = schema.as_object().into_iter().flat_map(|fields| fields.values());
        let parts = fields.chain(schema.as_array().into_iter().flatten());
        pending.extend(parts.map(|part| (owner, part)));
    }
    assert!(seen.contains(&"CreateSession") && seen.contains(&"DiskRate"), "{seen:?}");
}

#[test]
fn the_cli_sends_its_team_only_to_routes_that_take_one() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    bed.write("it.toml", "");
    for command in [
        "template build it --team default",
        "policy suggest s --team default",
        "secret rotate-key --team default",
        "run it --team default --detach --repo a.test/b -- true",
    ] {
        bed.run(&format!("paddock {command}")).ok();
    }
}

#[test]
fn every_route_is_listed() {
    for (path, methods) in description()["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let is_it = |case: &Case| {
                case.method.eq_ignore_ascii_case(method)
                    && case.route.split('?').next() == Some(path)
            };
            assert!(cases().iter().any(is_it), "{method} {path} is not in routes.txt");
        }
    }
}

#[test]
fn strangers_readers_and_members_get_what_is_listed() {
    answers_as_listed(0, |bed| {
        vec![
            "not-a-token".to_owned(),
            bed.add_user("outsider", "other", "owner").0,
            bed.add_user("auditor", "default", "auditor").0,
            bed.run("paddock token create reader --scope read").ok(),
            bed.add_user("member", "default", "member").0,
        ]
    });
}

#[test]
fn an_owner_gets_what_is_listed() {
    answers_as_listed(5, |bed| vec![bed.add_user("owner", "default", "owner").0]);
}

#[test]
fn an_admin_gets_what_is_listed() {
    answers_as_listed(6, |_| vec!["$PADDOCK_TOKEN".to_owned()]);
}
