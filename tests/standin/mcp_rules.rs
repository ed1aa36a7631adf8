//! Rules on MCP tools, between the official SDKs' clients and servers.

use paddock_tests::{TOOLS, Testbed, eventually};
use serde_json::json;

const SERVERS: [&str; 5] = [
    "https://mcp.origin.test:9101/mcp",
    "https://mcp.origin.test:9102/mcp",
    "https://mcp.origin.test:9103/sse",
    "https://mcp.origin.test:9104/mcp",
    "https://mcp.origin.test:9104/sse",
];

#[test]
fn only_allowed_tools_are_listed_and_called_by_every_client_and_transport() {
    let bed = Testbed::shared();
    let python = Testbed::python("tools");
    bed.background(
        "python",
        &format!("nsenter --net=internet.ns {python} {TOOLS}/sdk/tools_server.py"),
    );
    bed.background("node", &format!("nsenter --net=internet.ns node {TOOLS}/sdk/tools_server.js"));
    let rule = |url| {
        format!(
            "[[mcp]]\nurl = '{url}'\ntools = ['search_*']\nask = ['create_issue']\ndeny = ['search_private']\n"
        )
    };
    bed.write("policy.toml", SERVERS.map(rule).concat());
    bed.create_session("web", "--policy policy.toml");
    for (tool, verdict) in
        [("search_code", "allowed"), ("create_issue", "asked"), ("delete_repo", "denied")]
    {
        let check =
            format!("paddock policy check policy.toml '{}#{tool}' | cut -d, -f1", SERVERS[0]);
        assert_eq!(bed.run(&format!("set +o pipefail; {check}")).ok(), verdict);
    }
    bed.wait_for_file("python.log", |log| log.matches("Uvicorn running").count() == 3);
    bed.wait_for_text("node.log", "ready");

    let mut expected = String::new();
    let node = format!("NODE_EXTRA_CA_CERTS=guest.crt node {TOOLS}/sdk/tools_client.js");
    for (language, client) in
        [("python", format!("{python} {TOOLS}/sdk/tools_client.py")), ("typescript", node)]
    {
        std::thread::scope(|scope| {
            let client = scope
                .spawn(|| bed.as_guest("web", &format!("{client} {}", SERVERS.join(" "))).ok());
            for url in SERVERS {
                let waiting = || bed.run("paddock approvals web --json").json();
                eventually(waiting, |it| it[0].is_object() || client.is_finished());
                expected += &format!("search_code {language} {url}\n");
                assert_eq!(bed.read("tools.log"), expected);
                let call = json!({"tool": "create_issue", "arguments": format!(r#"{{"text": "{language} {url}"}}"#)});
                assert_eq!(bed.answer("web", "approve")["subject"]["call"], call);
                expected += &format!("create_issue {language} {url}\n");
            }
        });
    }
    assert_eq!(bed.read("tools.log"), expected);
    let count = |verdict: &str| {
        bed.events("web")
            .iter()
            .filter(|it| it["kind"] == "mcp" && it["verdict"] == verdict)
            .count()
    };
    eventually(|| [count("allowed"), count("denied")], |counts| *counts == [20, 20]);

    let post = format!("curl -sS {} -H 'Accept: application/json, text/event-stream'", SERVERS[3]);
    let json = "-H 'Content-Type: application/json'";
    let call = |tool: &str| json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": {"text": "x"}}});
    let allowed = call("search_code");
    for (script, words) in [
        (
            format!("{post} {json} -d '[{allowed}, {}]'", call("delete_repo")),
            "no [[mcp]] rule allows the tool",
        ),
        (format!("{post} {json} -d '[{allowed}, {}]'", call("create_issue")), "Send it alone"),
        (
            format!(
                "{post} {json} -d '{}'",
                allowed.to_string().replace("\"name\"", "\"name\":\"search_a\",\"name\"")
            ),
            "same key twice",
        ),
        (
            format!("{post} -H 'Content-Type: application/json; charset=utf-7' -d '{allowed}'"),
            "UTF-8",
        ),
        (
            format!(
                "echo '{allowed}' | gzip | {post} {json} -H 'Content-Encoding: gzip' --data-binary @-"
            ),
            "not compressed",
        ),
        (
            format!("{post} {json} -H 'Mcp-Name: delete_repo' -d '{allowed}'"),
            "differs from the body",
        ),
        (
            format!(
                "(echo '{allowed}'; yes '' | head -c 5M) | {post} {json} -X POST -T - 2>&1; true"
            ),
            "longer than",
        ),
        (
            format!(
                "curl -sS 'https://mcp.origin.test:9104/messages?sessionId=1' {json} -d '{allowed}'"
            ),
            "no [[http]] rule",
        ),
    ] {
        let said = bed.ssh("web", &script).ok();
        assert!(said.contains(words), "{script}: {said}");
    }
    assert_eq!(bed.read("tools.log"), expected);

    let remedy = format!("paddock allow web --tool '{}#delete_repo'", SERVERS[3]);
    assert!(bed.run("paddock denials web").ok().contains(&remedy));
    bed.run(&remedy).ok();
    assert!(
        bed.ssh("web", &format!("{post} {json} -d '{}'", call("delete_repo")))
            .ok()
            .contains("delete_repo did")
    );
}
