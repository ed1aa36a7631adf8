//! Secrets whose short-lived tokens the server renews.

use std::collections::HashSet;

use paddock_tests::{TOOLS, Testbed};
use serde_json::json;

#[test]
fn an_oauth_token_is_renewed_before_it_expires_and_a_failure_says_so() {
    let bed = Testbed::shared();
    bed.background(
        "provider",
        &format!("nsenter --net=internet.ns node {TOOLS}/sdk/oauth_provider.js"),
    );
    bed.wait_for_text("provider.log", "ready");
    bed.write("tokens.log", "");
    let issuer = "--oauth https://id.origin.test:9200/token --client-id paddock --scope read";
    let set = format!(
        "echo wrong | paddock secret set api {issuer} --to api.origin.test:9200 --env TOKEN 2>&1"
    );
    assert!(bed.run(&set).ok().contains("invalid_client"));
    bed.create_session("web", "--secret api");
    let call = || {
        bed.ssh(
            "web",
            "curl -sS https://api.origin.test:9200/api -H \"Authorization: Bearer $TOKEN\"",
        )
        .ok()
    };
    assert!(call().contains(
        "its renewal failed: the token endpoint answered 401 Unauthorized, \"invalid_client\""
    ));
    bed.event("web", json!({"action": "secret.renewal_failed"}));
    assert!(bed.run("paddock secret show api").ok().contains("invalid_client"));

    // A new key keeps the issuer, and so stays on the server.
    assert!(
        !bed.run("echo 'real client+secret' | paddock secret set api 2>&1").ok().contains("failed")
    );
    let tokens = || HashSet::<String>::from_iter(bed.read("tokens.log").lines().map(String::from));
    while tokens().len() < 4 {
        let answer = call();
        assert!(
            answer.starts_with("valid ") && tokens().iter().all(|token| !answer.contains(token)),
            "{answer}"
        );
        std::thread::sleep(std::time::Duration::from_millis(500));
    }

    bed.run("touch provider-down").ok();
    let last = paddock_tests::eventually(call, |answer| !answer.starts_with("valid "));
    assert!(last.contains("renewal failed") || last == "expired", "{last}");
    paddock_tests::eventually(call, |answer| answer.contains("503"));
    bed.run("rm provider-down").ok();
    paddock_tests::eventually(call, |answer| answer.starts_with("valid "));
    assert!(!bed.run("paddock secret show api").ok().contains("failed"));
}

#[test]
fn a_github_apps_token_is_narrowed_to_the_runs_repository() {
    let bed = Testbed::shared();
    bed.start_providers();
    bed.run("echo text | paddock secret set github --github-app 7")
        .fails_with(&["not an app's private key"]);
    let set = bed.run(
        r"paddock secret rm github
          openssl genrsa -traditional -out app.pem 2048; openssl rsa -in app.pem -pubout -out app.pub
          printf '\xef\xbb\xbf' | cat - app.pem | sed 's/$/\r/' | paddock secret set github --github-app 7 2>&1", ).ok();
    assert!(!set.contains("failed"), "{set}");
    bed.start_run("night", "--pr -- sh -c 'echo $GITHUB_TOKEN >token'").ok();
    assert!(bed.report("night", "succeeded")["pull_request"].is_string());
    assert!(bed.run("paddock diff night").ok().contains("+ghs_paddockplaceholder"));
    assert_eq!(bed.run("sort -u issued.log").ok(), "web");
    assert!(bed.run("grep /pulls calls.log").ok().lines().all(|call| call.contains("real-ghs_")));

    bed.create_session("day", "--secret github");
    bed.ssh("day", "git clone -q https://github.com/acme/web").ok();
    assert_eq!(bed.run("tail -n 1 issued.log").ok(), "all");
}
