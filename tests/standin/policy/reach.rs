//! Presets only download, a model key only runs inference, and a git token only fetches.

use paddock_tests::{Outcome, Testbed, eventually, quote};
use serde_json::{Value, json};

use super::statuses;

const COMMIT: &str = "git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m x";

/// Runs the command that a refusal gives, as it is printed.
#[track_caller]
fn paste_remedy(bed: &Testbed, refused: Outcome, expected: &str) {
    let said = refused.stdout.clone() + &refused.stderr;
    assert!(refused.status != 0 && said.contains(&format!("run: {expected}")), "{refused:#?}");
    bed.run(expected).ok();
}

fn last_call(bed: &Testbed) -> Value {
    bed.run("tail -n 1 calls.log").json()
}

#[test]
fn a_preset_only_downloads_until_a_person_allows_one_request_more() {
    let bed = Testbed::standin();
    bed.start_origins();
    bed.api("$PADDOCK_TOKEN", "PUT", "/v1/presets/npm", r#"-d '{"allow": ["npm.origin.test"]}'"#);
    bed.create_session("s", "--preset npm");
    let base = "https://npm.origin.test/app";
    let lfs = |operation: &str| {
        format!(
            r#"-d '{{"operation": "{operation}", "objects": []}}' {base}/r.git/info/lfs/objects/batch"#
        )
    };
    let reads = [
        format!("-b session=theirs {base}/package"),
        format!("-d {{}} {base}/-/npm/v1/security/advisories/bulk"),
        format!("-d scope=repository:a:pull {base}/token"),
        lfs("download"),
    ];
    assert_eq!(statuses(&bed, "s", &reads.each_ref().map(String::as_str)), "200 200 200 200");
    assert!(!bed.read("seen.log").contains("theirs"));

    let before = bed.read("seen.log");
    let theirs = "-H 'Authorization: Bearer theirs'";
    for request in [
        format!("-X PUT -d code {base}/package"),
        format!("-X GET -d code {base}/package"),
        format!("-X GET -T /etc/passwd -H 'Transfer-Encoding: chunked' {base}/package"),
        format!("--http1.1 -H 'Connection: upgrade' -H 'Upgrade: websocket' {base}/package"),
        format!("-d code {base}/r/git-upload-pack"),
        format!(
            "-d 0000 -H 'Content-Type: application/x-git-upload-pack-request' {base}/r/git-upload-pack?content=code"
        ),
        format!("-d password=theirs {base}/token"),
        lfs("upload"),
        format!("{theirs} {base}/package"),
        format!("{base}/package?access_token=theirs"),
    ] {
        assert_eq!(statuses(&bed, "s", &[&request]), "403", "{request}");
    }
    assert_eq!(bed.read("seen.log"), before);
    bed.event("s", json!({"kind": "http", "method": "PUT", "verdict": "denied"}));

    let curl = |arguments: &str| bed.ssh("s", &format!("curl -sS --fail-with-body {arguments}"));
    let publish = format!("{theirs} -X PUT -d code {base}/@acme%2fweb");
    let command = "paddock allow s npm.origin.test --method PUT --path /app/@acme%2fweb";
    eventually(
        || curl(&publish).stdout + &bed.run("paddock denials s").ok(),
        |it| it.matches(command).count() == 2,
    );
    paste_remedy(&bed, curl(&publish), command);
    let after = [&publish, &format!("{base}/package"), &format!("-X PUT -d code {base}/package")];
    assert_eq!(statuses(&bed, "s", &after.map(String::as_str)), "200 200 403");
    let private = format!("{theirs} {base}/package");
    paste_remedy(&bed, curl(&private), "paddock allow s npm.origin.test --foreign-credentials");
    curl(&private).ok();

    bed.run("paddock policy suggest s >again.toml").ok();
    bed.create_session("again", "--policy again.toml");
    let repeated =
        [&publish, &reads[0], &reads[1], &format!("-X PUT -d code {base}/@acme%2fother")];
    assert_eq!(statuses(&bed, "again", &repeated.map(String::as_str)), "200 200 200 403");
    bed.run(&format!("{command} --undo")).ok();
    curl(&publish).fails_with(&["only downloads"]);
    bed.run(&format!("{command} --undo")).fails_with(&["was not added"]);

    let step = format!(
        "steps = [{{ run = 'curl -sS --fail-with-body -d x {base}/upload' }}]\npresets = ['npm']"
    );
    let key = r#"requests = [{ destination = "npm.origin.test", methods = ["POST"], paths = ["/app/upload"] }]"#;
    bed.build_template("t", &step).fails_with(&[key]);
    bed.build_template("t", &format!("{key}\n{step}")).ok();
}

#[test]
fn a_git_token_fetches_and_each_push_or_deletion_takes_its_own_rule() {
    let bed = Testbed::shared();
    bed.start_providers();
    bed.create_session("s", "--secret github --allow github.com");
    bed.ssh("s", &format!("git clone -q https://github.com/acme/web . && {COMMIT}")).ok();
    let push = |refspec: &str| bed.ssh("s", &format!("git push origin {refspec}"));
    let branches =
        || bed.run("git -C repos/acme/web.git branch --format '%(refname:short) %(subject)'").ok();
    push("--force HEAD:main").fails_with(&["[remote rejected]", "[[git]] rule"]);
    let api =
        r#"-X PATCH -d {} -H "Authorization: token $GITHUB_TOKEN" https://github.com/api/v3/refs"#;
    assert_eq!(statuses(&bed, "s", &[api]), "403");
    paste_remedy(&bed, push("HEAD:topic"), "paddock allow s --push github.com/acme/web:topic");
    push("HEAD:topic").ok();
    push("HEAD:main").fails_with(&["may push only to topic"]);
    assert_eq!(branches(), "main Start\ntopic x");
    paste_remedy(&bed, push(":topic"), "paddock allow s --delete github.com/acme/web:topic");
    push(":topic").ok();

    bed.create_session("public", "--preset github");
    bed.ssh(
        "public",
        &format!(
            "git init -q . && {COMMIT} && git push https://me:theirs@github.com/acme/web HEAD:x"
        ),
    )
    .fails_with(&["paddock allow public --push github.com/acme/web"]);

    let script = format!("-- sh -c {}", quote(&format!("{COMMIT}; git push")));
    let _ = bed.start_run("plain", &script);
    bed.report("plain", "failed");
    assert_eq!(branches(), "main Start");
    bed.start_run("granted", &format!("--push 'github.com/acme/web:agent/*' {script}")).ok();
    bed.report("granted", "succeeded");
    assert_eq!(branches(), "agent/granted x\nmain Start");
}

#[test]
fn a_model_key_runs_inference_and_the_provider_reaches_no_more_than_the_session() {
    let bed = Testbed::shared();
    bed.start_providers();
    bed.create_session("s", "--secret anthropic --allow yes.origin.test");
    let call = |path: &str, flags: &str| {
        let key = r#"-H "x-api-key: $ANTHROPIC_API_KEY""#;
        bed.ssh(
            "s",
            &format!("curl -sS --fail-with-body {key} {flags} https://api.anthropic.com/v1/{path}"),
        )
    };
    let ask = |mut fields: Value| {
        fields["model"] = json!("m");
        call("messages", &format!("-d {}", quote(&fields.to_string())))
    };
    let image = |url: &str| json!({"messages": [{"content": [{"type": "image", "source": {"type": "url", "url": url}}]}]});
    call("models", "").ok();
    call("messages/count_tokens", "-d {}").ok();
    ask(image("https://yes.origin.test/a.png")).ok();
    ask(json!({"messages": [{"content": "See https://no.origin.test"}]})).ok();

    let before = bed.read("calls.log");
    for (path, flags) in [("files", ""), ("files/1", "-X DELETE"), ("messages/batches", "-d {}")] {
        call(path, flags).fails_with(&["403", "only runs inference"]);
    }
    let mcp = json!({"mcp_servers": [{"type": "url", "url": "https://no.origin.test/mcp"}]});
    for request in [image("https://no.origin.test/?code"), mcp] {
        ask(request.clone())
            .fails_with(&["the provider would fetch", "paddock allow s no.origin.test --method"]);
        bed.ssh("s", &format!("printf %s {} | gzip >request", quote(&request.to_string()))).ok();
        call("messages/count_tokens", "-H 'Content-Encoding: gzip' --data-binary @request")
            .fails_with(&["the provider would fetch"]);
    }
    assert_eq!(bed.read("calls.log"), before);
    paste_remedy(
        &bed,
        call("files", ""),
        "paddock allow s api.anthropic.com --method GET --path /v1/files",
    );
    call("files", "").ok();

    let tools =
        json!({"tools": [{"name": "own"}, {"type": "web_search_20250305", "name": "web_search"}]});
    ask(tools.clone()).ok();
    assert_eq!(last_call(&bed)["body"]["tools"], json!([{"name": "own"}]));
    bed.event("s", json!({"kind": "http", "status": 200, "removed_tools": ["web_search"]}));
    let command = "paddock allow s --provider-tool web_search";
    assert!(bed.run("paddock denials s").ok().contains(command));
    bed.run(command).ok();
    ask(tools.clone()).ok();
    assert_eq!(last_call(&bed)["body"]["tools"], tools["tools"]);
}

#[test]
fn a_ceiling_covers_passthrough_and_the_servers_own_push_and_may_just_deny() {
    let bed = Testbed::standin();
    bed.start_providers();
    let set_ceiling = |source: &str| {
        bed.write("top.toml", source);
        bed.run("paddock policy set top && paddock policy ceiling top").ok();
    };
    set_ceiling("mode = 'observe'\ndeny = ['no.origin.test']");
    bed.create_session("s", "--allow '*.origin.test'");
    assert_eq!(statuses(&bed, "s", &["https://yes.origin.test", "https://x.a.test"]), "200 403");
    bed.ssh("s", "curl -sS --fail-with-body https://no.origin.test")
        .fails_with(&["ceiling", "deny = no.origin.test"]);
    let listed =
        eventually(|| bed.run("paddock denials s").ok(), |it| it.contains("no.origin.test"));
    assert!(listed.contains("ceiling") && !listed.contains("allow s no."), "{listed}");
    bed.run("paddock allow s yes.origin.test --passthrough").fails_with(&["ceiling"]);

    bed.start_run("fix", "-- sh -c 'echo new >notes.txt'").ok();
    bed.report("fix", "succeeded");
    bed.run("paddock rm fix").ok();
    let rules = "passthrough = ['yes.origin.test']\ngit = [{ repo = 'github.com/acme/web', push = ['BRANCH'] }]";
    set_ceiling(&rules.replace("BRANCH", "docs/*"));
    bed.run("paddock pr fix").fails_with(&["ceiling", "docs/*"]);
    bed.run("paddock allow s --push github.com/acme/web:main").fails_with(&["ceiling"]);
    assert_eq!(bed.run("git -C repos/acme/web.git branch --list 'agent/*'").ok(), "");
    set_ceiling(&rules.replace("BRANCH", "agent/*"));
    bed.run("paddock pr fix && paddock allow s yes.origin.test --passthrough").ok();
}
