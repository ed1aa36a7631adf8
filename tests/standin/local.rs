//! `up`, `down` and `doctor`, as far as they need no VM.

use paddock_local::qemu_with_interrupt_fix;
use paddock_tests::{SITE, Testbed, World, shell_line};

fn empty_world() -> World {
    World::create(&World::unique_name(), &Testbed::programs(), false)
        .unwrap_or_else(|error| panic!("{error:#}"))
}

#[test]
fn up_can_be_repeated_and_down_keeps_the_data() {
    let world = empty_world();
    world.run("printf 'Host mine\n    User me\n' >~/.ssh/config").ok();
    let server = || world.read("up/run/server.json");
    world.run("paddock up --no-host --no-install --port 7500 && paddock team create kept").ok();
    let first = server();
    world.run("paddock up --no-host --no-install").ok();
    assert_eq!(server(), first, "a server that was running was restarted");
    assert_eq!(
        world.run("ss -Hltn | awk '{print $4}' | sort | xargs").ok(),
        "127.0.0.1:2222 127.0.0.1:7500"
    );
    assert!(world.read("ssh/config").ends_with("gateway.conf\"\n\nHost mine\n    User me\n"));
    assert_eq!(world.read("ssh/config").matches("Include").count(), 1);

    world
        .run("paddock ssh-config --alias mine")
        .fails_with(&["already has a Host mine", "--alias"]);
    world
        .run("paddock up --no-host --listen 198.51.100.99")
        .fails_with(&["this machine's addresses"]);
    assert_eq!(server(), first, "a mistyped address took the server down");

    world.run("paddock down && paddock down").ok();
    assert_eq!(world.run("pgrep -x 'postgres|paddock'").stdout, "");
    world.run("paddock ls").fails_with(&["cannot reach http://127.0.0.1:7500", "paddock up"]);
    world.run("paddock doctor").fails_with(&["7500 and 2222 are free", "cannot reach"]);
    assert!(
        world.run("paddock up --no-host --no-install && paddock team ls").ok().contains("kept")
    );
    world.run("paddock doctor").fails_with(&["answers at 127.0.0.1:2222", "none is online"]);
}

#[test]
fn the_servers_own_commands_find_what_up_has_configured() {
    let world = empty_world();
    world.run("paddock up --no-host --no-install").ok();
    let saved = world.run("paddock backup create saved.tar && tar -tf saved.tar").ok();
    assert!(saved.contains(".dump") && saved.contains("secrets.keys"), "{saved}");
    world.run("paddock backup restore saved.tar").fails_with(&["the database is not empty"]);
    world.run("env -u PADDOCK_DIR paddock backup create again.tar --dir up").ok();

    world.run("paddock serve --admin-token >key && PADDOCK_TOKEN=$(cat key) paddock ls").ok();
    assert_eq!(
        world.run("paddock serve --fingerprint").ok(),
        world.run("paddock serve --fingerprint --config up/run/server.toml").ok()
    );
    world
        .run("DATABASE_URL=postgres://127.0.0.1:1/none paddock serve --admin-token")
        .fails_with(&["cannot connect to Postgres"]);
}

#[test]
fn a_taken_port_or_a_missing_program_is_named_with_its_remedy() {
    let world = empty_world();
    let hidden = "unshare --mount sh -c 'mount -t tmpfs tmpfs /usr/lib/postgresql; paddock up --no-host --no-install'";
    world.run(hidden).fails_with(&["apt-get install postgresql"]);
    world.run("paddock up --no-host --no-install").ok();
    let second = "paddock up --dir second --no-host --no-install";
    world.run(second).fails_with(&["127.0.0.1:7420", "in use", "--port PORT"]);
    world.run(&format!("{second} --port 7500")).fails_with(&["127.0.0.1:2222", "--ssh-port PORT"]);
    assert!(!world.folder.join("second/postgres").exists());
}

#[test]
fn a_database_off_loopback_must_prove_its_name_to_the_server_and_to_a_backup() {
    let world = empty_world();
    let postgres = |command: &str| {
        let programs = "$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)";
        world.run(&format!("runuser -u postgres -- {programs}/{command} -D db </dev/null")).ok()
    };
    world.run("chmod o+x .; install -d -o postgres db").ok();
    postgres("initdb -U paddock --no-sync");
    world.write("db/pg_hba.conf", "host all all all trust");
    postgres(&format!("pg_ctl start -l db/log -o '-h {SITE} --unix_socket_directories='"));
    let url = format!("postgres://paddock@{SITE}/postgres");
    let up =
        |url: &str| world.run(&format!("DATABASE_URL={url} paddock up --no-host --no-install"));
    up(&url).fails_with(&["does not support TLS", "sslrootcert"]);

    world.write("server.toml", format!("state_dir = 'up/server'\ndatabase_url = '{url}'"));
    let back_up = "paddock backup create saved.tar --config server.toml";
    world.run(back_up).fails_with(&["does not support TLS"]);

    // The playbook makes its certificate in this way.
    world
        .run(&format!(
            "cd db; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={SITE} \
                 -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:{SITE} \
                 -keyout server.key -out server.crt
             chown postgres: server.*; echo 'ssl = on' >>postgresql.conf"
        ))
        .ok();
    postgres("pg_ctl restart -l db/log");
    world.run(back_up).fails_with(&["invalid peer certificate"]);
    up(&url).fails_with(&["invalid peer certificate"]);
    up(&format!("{url}?sslrootcert=$PWD/db/server.crt")).ok();
    world.run(&format!("SSL_CERT_FILE=$PWD/db/server.crt {back_up}")).ok();
}

#[test]
fn database_url_replaces_the_private_cluster() {
    let world = empty_world();
    world.run("paddock up --no-host --no-install && paddock team create shared").ok();
    let second = "paddock up --dir second --no-host --no-install --port 7500 --ssh-port 7501";
    world
        .run(&format!("DATABASE_URL=postgres://127.0.0.1:1/none {second}"))
        .fails_with(&["cannot connect to Postgres"]);
    let url = "\"postgres://paddock@localhost/postgres?host=$PADDOCK_DIR/postgres\"";
    world.run(&format!("DATABASE_URL={url} {second}")).fails_with(&["lacks audit.key"]);
    world.run("cp -r up/server second").ok();
    assert!(
        world
            .run(&format!("DATABASE_URL={url} {second} && paddock team ls"))
            .ok()
            .contains("shared")
    );
    assert!(world.run(&format!("{second} && paddock team ls")).ok().contains("shared"));
    assert!(!world.folder.join("second/postgres").exists());
}

#[test]
fn a_working_installation_passes_the_doctor() {
    let bed = Testbed::shared();
    let checks = bed.run("paddock doctor --json --fetch www.origin.test").json();
    let names = checks
        .as_array()
        .unwrap()
        .iter()
        .filter(|check| check["status"] == "ok")
        .map(|check| &check["name"]);
    assert_eq!(names.rev().take(4).collect::<Vec<_>>(), ["denial", "egress", "vm", "hosts"]);
    assert_eq!(bed.run("paddock ls --json").ok(), "[]");
    bed.run("paddock doctor --fetch www.origin.test:9").fails_with(&["failed", "could not fetch"]);
    bed.run("paddock doctor --report missing/report").fails_with(&["cannot write missing/report"]);
}

#[test]
fn an_interrupted_acceptance_test_leaves_nothing_behind() {
    let bed = Testbed::shared();
    bed.background("doctor", "paddock doctor --full --fetch www.origin.test");
    bed.wait_until("paddock ls | grep doctor- && paddock secret ls | grep doctor-");
    bed.run("kill -INT $(cat doctor.pid)").ok();
    bed.wait_for_text("doctor.log", "What the doctor made is deleted");
    assert_eq!(bed.run("paddock ls --json; paddock secret ls --json").ok(), "[]\n[]");
}

/// With an emulator that delivers an interrupt twice, the kernel prints `IVV`.
#[test]
fn the_emulator_delivers_each_interrupt_once() {
    let world = empty_world();
    world.write("kernel.s", include_str!("two_interrupts.s"));
    let folder = world.folder.join("odd: name");
    std::fs::create_dir(&folder).unwrap();
    world.run("as --32 --fatal-warnings kernel.s -o kernel.o").ok();
    world.run("ld -m elf_i386 --nmagic -Ttext 0x100000 kernel.o -o kernel").ok();

    let qemu = shell_line(&qemu_with_interrupt_fix(&folder).unwrap());
    let booted = world.run(&format!(
        "{qemu} -nodefaults -no-reboot -display none -accel tcg -cpu EPYC,+svm,check=off \
         -kernel ../kernel -debugcon stdio -device isa-debug-exit,iobase=0xf4"
    ));
    assert_eq!(booted.stdout, "IV", "{}", booted.stderr);
}
