//! Requests that are malformed, repeated, or based on what has since changed.

use futures_util::future::join_all;
use http::Method;
use serde_json::{Value, json};

use super::{
    harness::{Paddock, assert_includes, assert_says, text},
    routes::description,
};

/// The method, path and operation of every route but E2B's.
fn own_routes(description: &Value) -> impl Iterator<Item = (Method, &String, &Value)> {
    let paths = description["paths"].as_object().into_iter().flatten();
    paths.filter(|(path, _)| !path.starts_with("/e2b/")).flat_map(|(path, methods)| {
        let methods = methods.as_object().into_iter().flatten();
        methods.map(move |(method, it)| (method.to_uppercase().parse().unwrap(), path, it))
    })
}

#[tokio::test]
async fn every_route_refuses_an_unknown_parameter_and_a_body_that_it_does_not_take() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let refuses = async |method: Method, path: &str, body: &str, expected: u16| {
        let answer = admin.send(method, path, body.to_owned()).await;
        let is_named = answer.body["detail"].as_str().is_some_and(|text| text.contains("colour"));
        assert!(answer.status == expected && is_named, "{answer:#?}");
    };
    for (method, path, operation) in own_routes(&description()) {
        let path = path.replace(['{', '}'], "");
        refuses(method.clone(), &format!("{path}?colour=red"), "", 400).await;
        if operation["requestBody"].is_null() {
            refuses(method, &path, r#"{"colour": "red"}"#, 422).await;
        }
    }
    admin.create("s", json!({})).await.ok();
    let nested = r#"{"argv": ["true"], "terminal": {"columns": 80, "rows": 24, "colour": 1}}"#;
    refuses(Method::POST, "/v1/sessions/s/exec", nested, 422).await;

    let refusal = admin.get("/v1/sessions?all=true&group=data").await;
    assert_says(&refusal.body["detail"], "\"group\". This route takes all, ");
    for (path, body) in [
        ("/v1/policies?limit=5&", ""),
        ("/v1/me?", "{}"),
        ("/v1/me", "null"),
        ("/e2b/v2/sandboxes?colour=red", ""),
    ] {
        assert_eq!(
            admin.send(Method::GET, path, body.to_owned()).await.status,
            200,
            "{path} {body}"
        );
    }
}

#[test]
fn every_body_refuses_unknown_fields_at_any_depth() {
    // An enum has no fields to spare, and the test above tries the size.
    const CHECKED_OTHERWISE: [&str; 3] = ["Issuer", "SecretPlace", "TerminalSize"];
    // utoipa leaves `deny_unknown_fields` out of a tagged enum's schema.
    let issuer = |json| serde_json::from_value::<paddock_protocol::api::Issuer>(json).is_ok();
    assert!(
        issuer(json!({"type": "github_app", "id": "7"}))
            && !issuer(json!({"type": "github_app", "id": "7", "colour": "red"}))
    );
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

#[tokio::test]
async fn every_error_is_a_problem_with_a_code() {
    const INVALID: &str = "invalid_request";
    let paddock = Paddock::start().await;
    // With one byte too many, the server has read the whole body when it closes the connection.
    let huge = "\0".repeat((2 << 20) + 1);
    for (request, body, status, code, words) in [
        ("POST /v1/sessions", r#"{"alow": []}"#, 422, INVALID, "unknown field `alow`"),
        ("POST /v1/sessions", r#"{"allow": ["a b"]}"#, 422, INVALID, "not a valid rule"),
        ("POST /v1/sessions", r#"{"labels": {"a": "\u0000"}}"#, 422, INVALID, "NUL"),
        ("POST /v1/sessions", "{", 400, INVALID, "line 1"),
        ("POST /v1/sessions", &huge, 413, INVALID, "at most"),
        ("GET /v1/sessions?limit=0", "", 422, INVALID, "from 1 to 1000"),
        ("GET /v1/sessions?cursor=x", "", 400, INVALID, "cursor"),
        ("GET /v1/sessions/%00", "", 404, "not_found", "no session"),
        ("GET /v1/events?kind=exce", "", 422, INVALID, "Use dns, connect"),
        ("GET /v1/events?cursor=-9_1", "", 422, INVALID, "cursor"),
        ("GET /v1/nothing", "", 404, "not_found", "openapi.json"),
        ("PATCH /v1/sessions", "", 405, "method_not_allowed", "openapi.json"),
    ] {
        let (method, path) = request.split_once(' ').unwrap();
        let answer = paddock.admin.send(method.parse().unwrap(), path, body.to_owned()).await;
        assert_eq!(answer.status, status, "{answer:#?}");
        assert_eq!(answer.body["status"], status);
        assert_eq!(answer.header("content-type"), "application/problem+json");
        answer.refused(code, words);
    }
}

#[tokio::test]
async fn a_repeated_create_makes_one_session_and_lists_page_through_all() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let create = async |key: &str, body: Value| {
        admin.with_header("idempotency-key", key).post("/v1/sessions?wait=true", body).await
    };
    let mut ids = Vec::new();
    for key in ["a", "b", "c"] {
        ids.push(create(key, json!({})).await.ok()["id"].take());
    }
    let again = create("a", json!({})).await;
    assert_eq!(again.status, 201);
    assert_includes(&again.body, json!({"id": ids[0], "state": "running"}));
    assert_eq!(create("a", json!({"cpus": 1})).await.body["code"], "idempotency_key_reused");

    let first = admin.get("/v1/sessions?limit=2").await.ok();
    let cursor = text(&first["next_cursor"]);
    let second = admin.get(&format!("/v1/sessions?limit=2&cursor={cursor}")).await.ok();
    let listed = [&second["items"][0], &first["items"][1], &first["items"][0]];
    assert_eq!(ids, listed.map(|session| session["id"].clone()));
    assert_eq!(second["next_cursor"], Value::Null);
}

#[tokio::test]
async fn of_several_saves_from_one_version_only_one_is_taken() {
    const POLICY: &str = "/v1/policies/web";
    let paddock = Paddock::without_host(|_| {}).await;
    let admin = &paddock.admin;
    let first = admin.put(POLICY, json!({"source": ""})).await.header("etag");
    assert_eq!(admin.get(POLICY).await.header("etag"), first);
    let from_first = admin.with_header("if-match", &first);
    let save = async || from_first.put(POLICY, json!({"source": ""})).await.status;
    let mut statuses = join_all([(); 4].map(|()| save())).await;
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 412, 412, 412]);

    // The policy that takes the name next has a version 1 too.
    admin.delete(POLICY).await.ok();
    assert_eq!(save().await, 412);
    admin.put(POLICY, json!({"source": ""})).await.ok();
    assert_eq!(save().await, 412);
}
