//! `paddock mcp`, driven by the official client.

use paddock_tests::{TOOLS, Testbed};

#[test]
fn an_agent_works_in_its_own_sessions_and_gets_nothing_more() {
    let bed = Testbed::shared();
    bed.run("echo value | paddock secret set key --to api.origin.test --env KEY").ok();
    bed.create_session("theirs", "--secret key");
    bed.run("paddock snapshot create theirs v").ok();
    bed.run(&format!("{} {TOOLS}/sdk/mcp_client.py", Testbed::python("tools"))).ok();
}

#[test]
fn an_agent_starts_and_reads_runs_within_the_servers_flags() {
    let bed = Testbed::shared();
    bed.start_providers();
    bed.start_run("theirs", "-d -- true").ok();
    bed.run(&format!("{} {TOOLS}/sdk/mcp_runs.py", Testbed::python("tools"))).ok();
}

#[test]
fn the_manuals_example_runs() {
    let bed = Testbed::shared();
    bed.save_example(include_str!("../../docs/mcp.md"), "python", "example.py");
    assert_eq!(
        bed.run(&format!("{} example.py", Testbed::python("tools"))).ok(),
        "Exit status 0.\n[stdout]\n42"
    );
}
