//! Schemathesis, against the description that the server gives of itself.

use paddock_tests::{TOOLS, Testbed};

#[test]
fn generated_requests_cause_no_server_error() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    let schemathesis = Testbed::python("tools").replace("bin/python", "bin/schemathesis");
    bed.run(&format!(
        r#"PYTHONPATH={TOOLS} {schemathesis} --config-file {TOOLS}/schemathesis.toml run "$PADDOCK_URL/v1/openapi.json" --url "$PADDOCK_URL""#
    ))
    .ok();
    assert_eq!(bed.run("grep ERROR up/logs/server.log").stdout, "");
}
