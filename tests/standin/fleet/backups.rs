//! Backups, and what waits for an admin after a restore.

use paddock_tests::{Outcome, Testbed, eventually};
use serde_json::json;

const USE_SECRET: &str = r#"curl -sSf -H "Authorization: $KEY" https://api.origin.test/app/"#;

fn backup(bed: &Testbed, verb: &str) -> Outcome {
    bed.run(&format!("paddock backup {verb} --config up/run/server.toml"))
}

fn lose_the_database(bed: &Testbed) {
    bed.signal("server", "KILL");
    bed.sql("drop schema public cascade; create schema public");
}

#[test]
fn a_restore_keeps_unchanged_sessions_running_and_holds_whatever_it_would_undo() {
    let bed = Testbed::standin();
    bed.start_origins();
    bed.run("echo real-value | paddock secret set key --to api.origin.test --env KEY").ok();
    bed.create_session("same", "--secret key");
    bed.create_session("changed", "--secret key --allow www.origin.test --allow a.origin.test");
    let (_, as_leaver) = bed.add_user("leaver", "default", "member");
    let (_, as_stayer) = bed.add_user("stayer", "default", "member");
    bed.run("mkdir -p up/server/objects/v1/runs; echo work >up/server/objects/v1/runs/saved.zst")
        .ok();
    backup(&bed, "create saved.tar").ok();
    let unknown = bed.create_session("unknown", "--secret key --allow www.origin.test");
    let unwanted = bed.create_session("unwanted", "");
    bed.run(
        "paddock deny changed www.origin.test; paddock secret revoke changed key; paddock allow changed later.test
         paddock user rm leaver; ssh same@gateway touch /dev/shm/alive; ssh unknown@gateway 'touch work; sync'",
    )
    .ok();
    backup(&bed, "restore saved.tar").fails_with(&["not empty"]);

    lose_the_database(&bed);
    bed.run("rm -r up/server/*.{pem,key,keys} up/server/{ssh_*,objects}; head -c -4000 saved.tar >short.tar")
        .ok();
    backup(&bed, "restore short.tar").fails_with(&["damaged"]);
    let fresh = backup(&bed, "restore saved.tar").ok();
    assert_eq!(bed.read("up/server/objects/v1/runs/saved.zst"), "work\n");
    let as_admin = |script: &str| bed.run(&format!("export PADDOCK_TOKEN={fresh}; {script}"));
    bed.up();

    bed.run(&format!("{as_leaver} paddock ls")).fails_with(&["paddock adopt --keys"]);
    bed.run("ssh same@leaver-gateway true").fails_with(&["Permission denied"]);
    let waiting = eventually(
        || as_admin("paddock adopt --json").json(),
        |waiting| waiting["sessions"].as_array().is_some_and(|held| held.len() == 3),
    );
    assert_eq!(waiting["keys"]["users"], json!(["admin", "leaver", "stayer"]));
    assert_eq!(waiting["sessions"][1]["id"], unknown);
    as_admin("paddock user rm leaver; paddock adopt --keys").ok();
    bed.run(&format!("{as_leaver} paddock ls")).fails_with(&["revoked"]);
    bed.run(&format!("{as_stayer} paddock ls; ssh same@stayer-gateway ls /dev/shm/alive")).ok();
    bed.ssh("same", USE_SECRET).ok();
    assert_eq!(bed.last_request()["headers"]["authorization"], "real-value");
    bed.event("same", json!({"kind": "gap"}));

    for held in ["changed", "unknown"] {
        bed.wait_for_state(held, "paused");
        bed.ssh(held, "true").fails_with(&["paddock adopt"]);
        bed.run(&format!("paddock resume {held}")).fails_with(&["paddock adopt"]);
        bed.run(&format!("paddock fork {held} twin")).fails_with(&["paddock adopt"]);
        bed.event(held, json!({"kind": "gap"}));
    }
    bed.run(&format!("paddock adopt changed {unknown}; paddock rm {unwanted}")).ok();
    bed.on_host(&format!("test ! -e store/sessions/{unwanted}")).ok();
    bed.ssh("changed", "curl -sSf http://a.origin.test").ok();
    for closed in ["curl -sSf http://www.origin.test", "curl -sSf http://later.test", USE_SECRET] {
        bed.ssh("changed", closed).fails_with(&["403"]);
    }
    bed.ssh("unknown", "ls work && curl -sSf http://www.origin.test").ok();
    bed.ssh("unknown", USE_SECRET).fails_with(&["403"]);
    assert_eq!(
        bed.run("paddock adopt --json").json(),
        json!({"sessions": [], "keys": {"users": []}})
    );
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_pool_member_that_was_taken_after_the_backup_is_held_and_so_is_a_deleted_session() {
    let bed = Testbed::standin();
    let deleted = bed.create_session("deleted", "");
    bed.run("paddock pool set base 1 --cpus 1 --memory 512M --disk 2G").ok();
    eventually(|| bed.run("paddock pool ls --json").json(), |pools| pools[0]["ready"] == 1);
    backup(&bed, "create saved.tar").ok();
    let taken = bed.create_session("taken", "");
    bed.run("ssh taken@gateway 'touch work; sync'; paddock pool rm base; paddock rm deleted").ok();

    lose_the_database(&bed);
    let fresh = backup(&bed, "restore saved.tar").ok();
    bed.up();
    bed.run(&format!("PADDOCK_TOKEN={fresh} paddock adopt --keys")).ok();
    for held in [&taken, &deleted] {
        bed.wait_until(&format!("paddock adopt | grep {held}"));
    }
    bed.run("paddock rm deleted; paddock adopt taken; ssh taken@gateway ls work").ok();
}
