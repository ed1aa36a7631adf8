//! Other people's images, warm pools and volumes.

use std::time::Instant;

use paddock_tests::eventually;
use serde_json::json;

use super::testbed;

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn images_with_and_without_glibc_boot_with_working_audit() {
    let bed = testbed();
    bed.start_registries();
    bed.run("printf '#!/bin/sh\\necho started >/run/mine\\n' >start; chmod +x start").ok();
    for name in ["glibc", "musl"] {
        let steps = "steps = [{ copy = 'start', to = '/etc/paddock/start.d/' }]";
        bed.build_template(name, &format!("image = 'registry.origin.test:5000/{name}:1'\n{steps}"))
            .ok();
        bed.run(&format!("paddock create {name} --template {name}")).ok();
        assert_eq!(
            bed.ssh(name, "hello there; read it </run/mine; echo $it").ok(),
            "hello\nstarted"
        );
        bed.event(name, json!({"kind": "exec", "argv": ["hello", "there"], "exe": "/opt/bin/hello", "uid": 1000}));
        bed.run(&format!("paddock template rm {name}")).ok();
    }
    eventually(|| bed.on_host("ls store/snapshots").ok(), String::is_empty);
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_vm_from_a_pool_takes_on_its_name_its_policy_and_its_disk_rate() {
    let bed = testbed();
    bed.run("paddock pool set base 1 --cpus 1 --memory 512M --disk 2G").ok();
    eventually(|| bed.run("paddock pool ls --json").json(), |pools| pools[0]["ready"] == 1);
    let warmed = "select distinct session_id from events where detail::text like '%warms up%'";
    let waiting = eventually(|| bed.sql(warmed), |session| !session.is_empty());
    assert_eq!(bed.create_session("one", "--allow allowed.origin.test --disk-rate 1M"), waiting);
    bed.run("paddock pool rm base").ok();
    assert_eq!(
        bed.ssh("one", "hostname; curl -sSf -o /dev/null https://allowed.origin.test").ok(),
        "one"
    );

    // However fast the machine, the disk's rate limit makes this write take 7 s.
    let started = Instant::now();
    bed.ssh("one", "dd if=/dev/zero of=slow bs=256K count=36 oflag=direct").ok();
    assert!(started.elapsed().as_secs() >= 7);
    eventually(|| bed.on_host("ls store/sessions").ok(), |sessions| *sessions == waiting);
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_fork_gets_a_copy_of_a_volume_and_the_parent_stays_its_writer() {
    let bed = testbed();
    bed.run("paddock volume create data --size 3G").ok();
    bed.create_session("parent", "--volume data:/data");
    assert_eq!(
        bed.ssh("parent", "echo both >/data/v; df --output=size -BG /data | tail -n 1 | xargs")
            .ok(),
        "3G"
    );
    bed.run("paddock fork parent child && paddock pause parent").ok();
    assert_eq!(bed.ssh("child", "echo child >>/data/v; sync; xargs </data/v").ok(), "both child");

    // Only the delete syncs this write.
    bed.ssh("parent", "echo parent >>/data/v").ok();
    bed.run("paddock rm parent").ok();
    bed.create_session("next", "--volume data:/data");
    assert_eq!(
        bed.ssh("next", "xargs </data/v; cat /sys/fs/ext4/vdc/errors_count").ok(),
        "both parent\n0"
    );
    bed.run("paddock rm next && paddock volume rm data").ok();
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn a_dockerfile_is_built_in_a_vm_with_its_commands_in_the_trail() {
    let bed = testbed();
    bed.start_registries();
    bed.write(
        "Dockerfile",
        "FROM registry.origin.test:5000/musl:1 AS fetch
         RUN --mount=type=cache,target=/cache wget -qO /fetched http://allowed.origin.test && hello builder
         RUN ! wget -q http://denied.origin.test && mknod /device c 1 3

         FROM registry.origin.test:5000/musl:1
         COPY --from=fetch /fetched /app/
         COPY hello.c /app/
         ENV MODE=test
         USER 1234
         WORKDIR /app",
    );
    let size = "--cpus 1 --memory 512M --disk 2G";
    let flags = format!("--dockerfile Dockerfile --allow allowed.origin.test {size} --json");
    let built = bed.run(&format!("paddock template build web {flags}")).json();
    let builder = built["last_build"]["session"].as_str().unwrap();
    bed.event(builder, json!({"kind": "exec", "argv": ["hello", "builder"]}));
    bed.event(builder, json!({"destination": "denied.origin.test", "verdict": "denied"}));

    bed.run("paddock create web --template web").ok();
    let facts = "echo $(id -u) $PWD $MODE $(sudo id -u) $(ls) $(cut -d ' ' -f 1 fetched)";
    assert_eq!(bed.ssh("web", facts).ok(), "1234 /app test 0 fetched hello.c allowed.origin.test");
    bed.run("paddock template rm web").ok();
}

#[test]
#[ignore = "`make test-slow-vms` runs it"]
fn runs_in_a_dev_container_share_its_build_and_a_cached_install() {
    let bed = testbed();
    bed.start_registries();
    bed.run("git init -q app").ok();
    bed.write(
        "app/Dockerfile",
        r#"FROM registry.origin.test:5000/musl:1
           RUN ["/bin/busybox", "--install", "-s", "/bin"]"#,
    );
    let container = json!({
        "build": {"dockerfile": "Dockerfile"},
        "containerEnv": {"MODE": "test"},
        "postCreateCommand": "cp version ~/created",
    });
    bed.write("app/.devcontainer.json", container.to_string());
    bed.write("app/package.json", "{}");
    let keys = "repo = '.'\ndevcontainer = true\ncpus = 1\nmemory = '512M'\ndisk = '2G'\n";
    bed.write(
        "app/paddock.toml",
        format!("{keys}install = 'mkdir node_modules; cp package.json node_modules'"),
    );
    let work = "sh -c 'cmp version ~/created && cmp package.json node_modules/package.json && test $MODE = test'";
    for (name, is_cached) in [("first", false), ("second", true)] {
        bed.run(&format!(
            "cd app; echo {name} >version; git add .
             git -c user.name=Tester -c user.email=tester@a.test commit -qm Change
             paddock run {name} -- {work}"
        ))
        .ok();
        assert_eq!(bed.report(name, "succeeded")["install"]["cache_hit"], is_cached);
        let log = bed.run(&format!("paddock logs {name}")).ok();
        assert_eq!(log.contains("==> building env-"), !is_cached, "{log}");
    }
    let template = bed.run("paddock show first --json").json()["template"].take();
    bed.run(&format!("paddock rm first second --purge; paddock template rm {template}")).ok();
}
