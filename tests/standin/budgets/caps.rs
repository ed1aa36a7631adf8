//! Sessions that are no runs are metered too, and a team's monthly cap holds across hosts.

use paddock_tests::Fleet;

use super::{CALL, PRICES, agent, billed, testbed};

#[test]
fn a_session_by_day_is_metered_and_shares_its_budget_with_its_forks() {
    let bed = testbed();
    let call = |session: &str| bed.ssh(session, &format!("{CALL}\ncall \"$asked\"")).ok();
    bed.create_session("free", "--secret anthropic");
    bed.create_session("own-key", "--allow api.anthropic.com --env ANTHROPIC_API_KEY=real-own");
    bed.create_session("day", "--secret anthropic --budget 0.23");
    bed.run("paddock fork day fork").ok();
    for session in ["free", "own-key", "day", "fork"] {
        assert!(call(session).contains("message_stop"), "{session}");
    }
    assert!(call("day").contains("the session's budget has $0.01 left"));
    bed.run("paddock budget day 1").ok();
    assert!(call("fork").contains("message_stop"));
    let spend = bed.wait_until("paddock spend --by run | grep -A 9 '0.55$'");
    let rows = Vec::from_iter(
        spend.lines().skip(3).map(|row| Vec::from_iter(row.split_whitespace()).join(" ")),
    );
    assert_eq!(rows, ["day default $0.33 3", "free default $0.11 1", "own-key default $0.11 1"]);
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn parallel_runs_on_two_hosts_stay_within_the_cap_with_every_server_away() {
    let fleet = Fleet::start("");
    fleet.start_providers();
    fleet.write("prices.toml", PRICES);
    fleet.write("shell.toml", "secret = 'anthropic'\ncommand = ['sh']");
    fleet.run("paddock prices set prices.toml; paddock profile set shell shell.toml; paddock team quota default --monthly-spend 4").ok();
    let flood = r#"call "$asked"; until curl -sf www.origin.test/files/go; do sleep 0.2; done
        for lane in 1 2 3; do (while call "$asked" messages -f; do :; done) & done; sleep 999"#;
    let names = ["one", "two", "three"];
    let sessions = names.map(|name| {
        fleet
                .start_run(name, &format!("--json --allow www.origin.test {}", agent(flood)))
                .json()["session"]
                .take()
    });
    assert!(names.iter().any(|name| fleet.host_of(name) != fleet.host_of("one")));
    fleet.signal("server", "KILL");
    fleet.kill_second_server();
    fleet.write("www/go", "");
    for session in sessions {
        fleet.wait_until(&format!("test -d */store/sessions/{session}/saved"));
    }
    let billed = billed(&fleet, 10.0, 1000.0);
    assert!((3.0..=4.0).contains(&billed), "{billed}");
    fleet.up();
    for name in names {
        assert!(fleet.report(name, "over_budget")["reason"].to_string().contains("monthly cap"));
    }
    fleet.wait_until("paddock spend | grep 'hold $0.00 more'");
    let counted = fleet.run("paddock spend --json").json()["total_usd"].as_f64().unwrap();
    assert!(counted >= billed - 1e-9 && counted <= 4.0, "{counted}");
}
