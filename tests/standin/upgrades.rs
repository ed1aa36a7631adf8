//! Keys that are missing, and the backup that comes before a migration.

use paddock_tests::Testbed;

const KEYS: [&str; 6] =
    ["audit.key", "ca.pem", "jwt.key", "secrets.keys", "ssh_host_ed25519_key", "tls.pem"];
const SERVE: &str = "paddock serve --config up/run/server.toml";
const UP: &str = "paddock up --no-host --no-install";
const VERSION: &str = "select max(version) from _sqlx_migrations";

/// The server is stopped, and the database and its keys are those of 0.1.0.
fn first_release() -> Testbed {
    let bed = Testbed::without_host();
    bed.signal("server", "KILL");
    bed.sql("drop schema public cascade; create schema public");
    bed.run(&format!(
        "zcat {0}/database.sql.gz | psql -q -v ON_ERROR_STOP=1 -h $PADDOCK_DIR/postgres -U paddock postgres
         tar -C up/server -xf {0}/server.tar.gz",
        concat!(env!("CARGO_MANIFEST_DIR"), "/releases/0.1.0")
    ))
    .ok();
    bed
}

#[test]
fn a_used_database_gets_no_new_key_unless_a_person_asks_for_it() {
    let bed = first_release();
    let version = bed.sql(VERSION);
    bed.run("paddock backup create saved.tar --config up/run/server.toml").ok();
    for key in KEYS {
        bed.run(&format!("rm up/server/{key}")).ok();
        for command in [SERVE, &format!("{SERVE} --fingerprint"), UP] {
            bed.run(command).fails_with(&[&format!("lacks {key}"), &format!("--new-key {key}")]);
        }
        bed.run(&format!("test ! -e up/server/{key} && tar -xf saved.tar -C up/server {key}")).ok();
    }
    assert_eq!(bed.sql(VERSION), version);
    bed.up();

    bed.run(
        "mv up/server/secrets.keys .; export PADDOCK_TOKEN=$(cat up/server/admin.token)
             ! paddock secret rotate-key && test ! -e up/server/secrets.keys",
    )
    .ok();
    bed.signal("server", "KILL");
    bed.run("touch up/server/secrets.keys").ok();
    bed.run(UP).fails_with(&["lacks secrets.keys"]);
    bed.run(&format!("{SERVE} --new-key audit.key")).fails_with(&["not a missing key"]);
    bed.run(&format!("{SERVE} --new-key secrets.keys")).ok();
    bed.up();
}

#[test]
fn an_admins_key_can_be_made_before_the_servers_keys() {
    let bed = Testbed::without_host();
    bed.signal("server", "KILL");
    bed.sql("drop schema public cascade; create schema public");
    bed.run(&format!("rm -r up/server; {SERVE} --admin-token")).ok();
    bed.up();
    bed.run("test ! -e up/server/backups").ok();
}

#[test]
fn up_and_a_server_by_itself_back_the_database_up_before_migrating_it() {
    for start in [UP, &format!("setsid -f {SERVE} >serve.log 2>&1")] {
        let bed = first_release();
        let version = bed.sql(VERSION);
        bed.run(start).ok();
        bed.wait_until("curl -sf $PADDOCK_URL/readyz");
        assert_ne!(bed.sql(VERSION), version);
        let saved = bed.run(
            "tar -xOf up/server/backups/* paddock-backup-1.dump >saved.dump
             pg_restore --data-only -t _sqlx_migrations -f - saved.dump | grep -c '^[0-9]'
             tar -xOf up/server/backups/* secrets.keys | cmp - up/server/secrets.keys",
        );
        assert_eq!(saved.ok(), version);
    }
}

#[test]
fn nothing_is_migrated_when_the_backup_fails_until_a_person_waives_it() {
    let bed = first_release();
    let version = bed.sql(VERSION);
    bed.run("touch up/server/backups").ok();
    for command in [UP, SERVE, &format!("{SERVE} --admin-token")] {
        bed.run(command).fails_with(&["was not migrated", "--migrate-without-backup"]);
    }
    assert_eq!(bed.sql(VERSION), version);
    bed.run(&format!("{SERVE} --migrate-without-backup")).ok();
    bed.up();
}
