//! E2B's own SDKs, unmodified and set up by variables alone.

use paddock_tests::{TOOLS, Testbed};
use serde_json::Value;

fn passes(program: &str) {
    let bed = Testbed::standin();
    bed.write("web.toml", "allow = ['*.origin.test']");
    bed.run("paddock policy set web; paddock policy default web").ok();
    bed.run(program).ok();
}

#[test]
fn the_python_sdk_works() {
    passes(&format!("{} {TOOLS}/sdk/flows.py", Testbed::python("tools")));
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn an_older_python_sdk_works() {
    passes(&format!("{} {TOOLS}/sdk/flows.py", Testbed::python("older")));
}

#[test]
fn the_javascript_sdk_works_and_so_does_an_older_one() {
    passes(&format!("node {TOOLS}/sdk/flows.js e2b && node {TOOLS}/sdk/flows.js e2b-older"));
}

#[test]
fn the_manuals_examples_run() {
    let bed = Testbed::shared();
    let page = include_str!("../../docs/e2b.md");
    bed.save_example(page, "python", "example.py");
    bed.save_example(page, "js", "example.mjs");
    let script = format!(
        "{} example.py; ln -s {TOOLS}/node_modules .; node example.mjs",
        Testbed::python("tools")
    );
    assert_eq!(bed.run(&script).ok(), "42\n\n42");
}

#[test]
fn bad_frames_large_uploads_and_foreign_tokens_are_refused() {
    let bed = Testbed::shared();
    let rest =
        |path: &str| bed.api("", "POST", &format!("/e2b{path}"), r#"-H "X-API-Key: $E2B_API_KEY""#);
    let (_, one) = rest("/sandboxes");
    let (_, two) = rest("/sandboxes");
    let headers = |sandbox: &Value, token: &Value| {
        format!(
            "-H X-Access-Token:{} -H E2b-Sandbox-Id:{}",
            token["envdAccessToken"], sandbox["sandboxID"]
        )
    };
    assert_eq!(
        [&one, &two].map(|token| bed.api("", "GET", "/e2b/health", &headers(&one, token)).0),
        [204, 401]
    );
    assert_eq!(bed.api(one["envdAccessToken"].as_str().unwrap(), "GET", "/v1/me", "").0, 401);
    let ordinary = bed.create_session("ordinary", "");
    assert_eq!(rest(&format!("/sandboxes/{ordinary}/connect")).0, 404);

    let own = headers(&one, &one);
    for frame in [
        r"",
        r"\0\0",
        r"\0\0\0\0\x09{}",
        r"\0\xff\xff\xff\xff{}",
        r"\x01\0\0\0\x02{}",
        r"\0\0\0\0\x02[{",
        r"\0\0\0\0\x02{}",
    ] {
        let stream = "-H Content-Type:application/connect+json --data-binary @- $E2B_API_URL/process.Process/Start";
        let said = bed.run(&format!("printf '{frame}' | curl -sSf {own} {stream}")).ok();
        assert!(
            said.starts_with('\u{2}') && said.contains("invalid_argument"),
            "{frame}: {said:?}"
        );
    }
    bed.run("head -c 20M /dev/zero >zeros; gzip <zeros | head -c 9000 >cut.gz").ok();
    for (flags, status) in [
        ("-H Content-Length:99000000000 -d x", 413),
        ("-H Content-Encoding:gzip --data-binary @cut.gz", 400),
        ("-H 'Content-Type: multipart/form-data; boundary=x' --data-binary @zeros", 400),
    ] {
        let (seen, answer) = bed.api("", "POST", "/e2b/files?path=big", &format!("{own} {flags}"));
        assert_eq!((seen, &answer["code"]), (status, &status.into()), "{flags}: {answer}");
    }
    bed.wait_until(&format!("[ -z \"$(paddock exec {} -- ls -A)\" ]", one["sandboxID"]));
}
