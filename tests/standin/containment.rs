//! Quarantines, blocks and a team's own addresses, with real traffic.

use paddock_tests::Testbed;
use serde_json::json;

#[test]
fn a_block_and_a_quarantine_cut_what_is_open_and_an_investigator_gets_a_copy_with_no_network() {
    let bed = Testbed::standin();
    bed.start_origins();
    bed.write("watch.toml", "mode = 'observe'");
    bed.run("paddock policy set watch").ok();
    bed.create_session("s", "--policy watch");
    let hold = |site: &str| {
        bed.background(
            site,
            &format!("ssh s@gateway 'curl -sN https://{site}/app/events; echo cut'"),
        );
        bed.wait_for_text(&format!("{site}.log"), "data: ");
    };
    let fetch =
        |session: &str, site: &str| bed.ssh(session, &format!("curl -sf -m 20 https://{site}"));

    hold("api.origin.test");
    bed.run("paddock block add api.origin.test --reason leak").ok();
    bed.wait_for_text("api.origin.test.log", "cut");
    assert_ne!(fetch("s", "api.origin.test").status, 0);
    bed.event("s", json!({"destination": "api.origin.test", "verdict": "denied"}));
    bed.run("paddock allow s api.origin.test").fails_with(&["block"]);

    hold("www.origin.test");
    bed.ssh("s", "echo clue >note").ok();
    bed.hold_idle_connection("s");
    bed.run("paddock quarantine add s --reason odd").ok();
    assert_eq!(bed.state("s"), "paused");
    bed.wait_for_text("www.origin.test.log", "closed by remote host");
    bed.wait_for_text("idle.log", "ended");
    bed.ssh("s", "true").fails_with(&["quarantine", "odd"]);
    bed.run("paddock quarantine copy s evidence").ok();
    assert_eq!(bed.ssh("evidence", "cat note").ok(), "clue");
    assert_ne!(fetch("evidence", "www.origin.test").status, 0);
    bed.run("paddock allow evidence www.origin.test").fails_with(&["no network"]);

    bed.run("paddock quarantine rm s; paddock block rm api.origin.test").ok();
    fetch("s", "api.origin.test").ok();
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_teams_private_range_is_closed_to_other_teams() {
    let bed = Testbed::without_host();
    bed.start_origins();
    bed.run("paddock team create inner").ok();
    let ranges = format!("\n[egress.team_ranges]\ninner = ['{}/32']\n", paddock_tests::UNLISTED);
    bed.write("host.toml", bed.host_config("standin", "up/host") + &ranges);
    bed.make_sparse_store("up/host", "8G");
    bed.start_host("");
    bed.wait_for_host();
    bed.set_dns_record("private.origin.test", paddock_tests::UNLISTED);
    for team in ["inner", "default"] {
        bed.create_session(team, &format!("--team {team} --allow private.origin.test"));
    }
    let fetch =
        |session| bed.ssh(session, "curl -sS --fail-with-body -m 20 http://private.origin.test");
    fetch("inner").ok();
    assert_ne!(fetch("default").status, 0);
    bed.event("default", json!({"destination": "private.origin.test", "verdict": "denied"}));
}
