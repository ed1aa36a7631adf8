//! Whatever was stored by a release, or written for one, works with this build.

use std::{fs, path::PathBuf};

use paddock_agent_host::{
    config::{Config, DEFAULT_CACHE_DIR},
    images::BASE,
};
use paddock_tests::{Testbed, names};

const CHANGELOG: &str = include_str!("../../CHANGELOG.md");

fn releases() -> Vec<PathBuf> {
    let all = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/releases")).into_iter().flatten();
    let all: Vec<PathBuf> = all.flatten().map(|entry| entry.path()).collect();
    assert!(!all.is_empty());
    all
}

#[test]
fn no_command_flag_route_field_or_setting_has_gone_unannounced() {
    let now = names::current();
    for release in releases() {
        let version = release.file_name().unwrap().to_str().unwrap();
        let then = fs::read_to_string(release.join(format!("../../names/{version}.txt"))).unwrap();
        let gone: Vec<_> = then
            .lines()
            .filter(|name| !now.contains(*name))
            .filter(|name| !names::is_removal_announced(CHANGELOG, version, name))
            .collect();
        assert!(
            gone.is_empty(),
            "{version} had these, and CHANGELOG.md does not remove them: {gone:#?}"
        );
        Config::load(&release.join("host.toml")).unwrap();
        paddock_server::config::Config::load(&release.join("server.toml")).unwrap();
    }
}

#[test]
fn a_releases_database_host_state_and_audit_export_open_whole() {
    for release in releases() {
        let mut bed = Testbed::without_host();
        bed.write("host.toml", bed.host_config("standin", "up/host"));
        bed.make_sparse_store("up/host", "8G");
        bed.signal("server", "KILL");
        bed.sql("drop schema public cascade; create schema public");
        bed.run(&format!(
            "ln -s {} old; zcat old/database.sql.gz | psql -q -v ON_ERROR_STOP=1 -h $PADDOCK_DIR/postgres -U paddock postgres
             tar -C up/server -xf old/server.tar.gz
             cd up/host; mkdir store; mount store.xfs store
             tar -xf ../../old/host.tar.gz; find store -name '*.ext4' -empty -exec cp {}/disk.ext4 {{}} ';'",
            release.display(), BASE.folder(DEFAULT_CACHE_DIR.as_ref()).display(),
        )).ok();
        bed.use_admins_token();
        bed.up();
        bed.start_host("");
        bed.start_origins();

        bed.run("paddock verify old/running.audit --key $(cat old/audit.pub)").ok();
        bed.wait_until("paddock audit running | grep 'DENIED  spooled.test:80'");
        assert_eq!(["paused", "deleted"].map(|name| bed.state(name)), ["paused", "deleted"]);
        assert_eq!(bed.run("paddock show running --json").json()["labels"]["kept"], "yes");
        bed.wait_until(r#"ssh running@gateway 'mountpoint /data && curl -sf -H "Authorization: $KEY" https://api.origin.test/app/'"#);
        assert_eq!(bed.last_request()["headers"]["authorization"], "real-value");
        let push = r#"curl -sS --fail-with-body -X PUT -H "Authorization: $KEY" https://api.origin.test/app/r/info/lfs/objects/a"#;
        bed.ssh("running", push).fails_with(&["paddock allow running --push"]);
        bed.run("paddock resume paused; paddock create copy --from paused:first; ssh copy@gateway curl -sf https://www.origin.test").ok();
        assert_eq!(bed.run("paddock audit running --export again --json").json()["recordings"], 1);
        bed.run(
            "paddock server-key rotate audit; paddock audit --team default --export team.audit",
        )
        .ok();
        assert!(bed.run("paddock diff night").ok().contains("+new"));
        assert_eq!(bed.report("night", "succeeded")["check"]["passed"], true);
        bed.run("paddock user ls | grep auditor; paddock webhook ls | grep hook; paddock policy ls | grep web").ok();
    }
}
