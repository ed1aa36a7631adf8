//! Several servers and hosts, the object store, and backups.

mod backups;
mod skew;

use paddock_tests::{Fleet, SECOND_SERVER, eventually};
use serde_json::json;

const PACKS: &str = "up/server/objects/v1/snapshots";

#[test]
fn losing_a_server_and_a_host_leaves_the_rest_working() {
    Fleet::start("").losing_a_server_and_a_host_leaves_the_rest_working();
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_drained_hosts_sessions_continue_elsewhere() {
    Fleet::start("").a_drained_hosts_sessions_continue_elsewhere();
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_silent_hosts_sessions_move_only_once_it_is_fenced() {
    let fleet = Fleet::start("");
    fleet.run("paddock create --on rack=z").fails_with(&["no host with rack=z"]);
    fleet.run("paddock host drain b; paddock host drain c").ok();
    fleet.create_session("saved", "");
    fleet.create_session("unsaved", "");
    fleet.run("ssh saved@gateway touch early; paddock snapshot create saved v; ssh saved@gateway touch late").ok();
    eventually(
        || fleet.run("paddock host ls --json").json(),
        |hosts| hosts.as_array().unwrap().iter().all(|host| host["sole_copies"] == 0),
    );
    fleet.run("paddock host undrain b; paddock host fence a").fails_with(&["is online"]);

    fleet.run("paddock host revoke a").ok();
    fleet.wait_for_text("up/logs/a.log", "cannot enrol");
    assert_eq!([fleet.host_of("saved"), fleet.state("saved")], ["a", "running"]);
    fleet.power_off("a");
    let losses = ["saved.default, back to its snapshot v", "unsaved.default, whole", "--force"];
    fleet.run("paddock host fence a").fails_with(&losses);
    fleet.run("paddock host fence a --force").ok();
    fleet.ssh("saved", "true").fails_with(&["fenced", "the snapshot v", "paddock start"]);
    assert_eq!(fleet.run("paddock start saved >&2; ssh saved@gateway ls").ok(), "early");
    fleet.event("saved", json!({"kind": "gap"}));
    assert_eq!([fleet.host_of("saved"), fleet.state("unsaved")], ["b", "failed"]);
    fleet.run("paddock start unsaved").fails_with(&["lost with its host"]);
    fleet.run("paddock rm unsaved saved; paddock snapshot rm saved:v").ok();
    assert_eq!(fleet.run("paddock ls --json").ok(), "[]");
    fleet.wait_until(&format!("[ -z \"$(find {PACKS} b/store/snapshots -type f)\" ]"));
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn an_idle_session_is_archived_and_a_damaged_archive_is_never_used() {
    let fleet = Fleet::start("archive_after_seconds = 1");
    fleet.create_session("s", "");
    let first = fleet.host_of("s");
    fleet.run("ssh s@gateway touch mine; paddock pause s").ok();
    fleet.wait_until(&format!("paddock ls | grep archived; [ -z \"$(find {first}/store/{{sessions,snapshots}} -type f)\" ]"));
    fleet.run(&format!("paddock allow s www.origin.test; paddock host drain {first}")).ok();

    let pack = fleet.run(&format!("ls {PACKS}/*")).ok();
    assert_eq!(fleet.run(&format!("tar -tf {pack} | grep ext4")).ok(), "disk.ext4");
    fleet
        .run(&format!("cp {pack} whole; printf damage | dd of={pack} bs=1 seek=9M conv=notrunc"))
        .ok();
    fleet.run("paddock resume s").fails_with(&["damaged"]);
    fleet.run(&format!("cp whole {pack}; paddock start s; ssh s@gateway 'ls mine && curl -sf https://www.origin.test'")).ok();
    assert_ne!(fleet.host_of("s"), first);
    fleet.wait_until(&format!("[ ! -e {pack} ]"));
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn servers_share_secrets_and_take_a_new_key_only_together() {
    let fleet = Fleet::start("");
    fleet.run("echo value | paddock secret set it --to a.test --env A").ok();
    eventually(|| fleet.sql("select count(*) from servers"), |servers| servers == "2");
    fleet.run("paddock secret rotate-key").fails_with(&["several servers"]);
    fleet.run("openssl rand -hex 32 | tee -a up/server/secrets.keys >>second/secrets.keys").ok();
    fleet.wait_until(&format!("{SECOND_SERVER} paddock secret rotate-key"));
}
