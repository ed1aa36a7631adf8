//! Guests that still run the agent of 0.1.0 get today's trust, and a clear error for what that agent lacks.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use paddock_agent_host::{config::DEFAULT_CACHE_DIR, images::DEV};
use paddock_tests::{ORIGIN, STARTED_BY_TEST, Testbed, Tier, World, eventually};
use serde_json::{Value, json};

use crate::{
    containers::{NODE, RUN, is_clean, start_docker},
    tools::{FILES, PAGE, TEXT, assert_each_prints, assert_seen, create_dev},
};

const OLD_AGENT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/0.1.0/paddock-guest");

/// The old agent was linked dynamically, and looks for its C library beside itself.
fn copy_old_agent_to(bed: &Testbed, folder: &str) {
    bed.write("old_agent.sh", include_str!("old_agent.sh"));
    bed.run(&format!("mkdir {folder}; cd {folder}; sh ../old_agent.sh {OLD_AGENT}")).ok();
}

/// A host whose own agent is the old one has nothing newer to give its guests.
fn restart_host_with_old_agent(bed: &Testbed) {
    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    copy_old_agent_to(bed, "old");
    bed.on_host("cp $TESTBED/old/* agent/").ok();
    bed.start_host(&format!("GUEST_AGENT={OLD_AGENT}"));
    bed.wait_for_host();
}

#[test]
fn a_session_that_runs_a_container_through_an_upgrade_gets_the_trust() {
    let bed = Testbed::standin();
    restart_host_with_old_agent(&bed);
    create_dev(&bed, "");
    bed.ssh("dev", &format!("curl -sSf {FILES}/tools/conda/jdk.tar | tar -x")).ok();
    bed.run("paddock snapshot create dev before").ok();
    start_docker(&bed, "runtimes");
    bed.ssh("dev", &format!("{RUN} --detach --name lasting runtimes sleep infinity")).ok();
    let curl = format!("docker exec lasting env -i curl -sSf {PAGE}lasting");
    assert_eq!(bed.ssh("dev", &curl).status, 60);

    bed.restart_host_agent();
    eventually(|| bed.ssh("dev", &curl), |outcome| outcome.status == 0).ok();
    assert_each_prints(
        &bed,
        &[
            (&format!("docker exec lasting {NODE}"), TEXT),
            (&format!("{RUN} runtimes java /mnt/Fetch.java $PAGE"), TEXT),
            (&format!("docker commit lasting kept; {}", is_clean("docker save kept")), "clean"),
        ],
    );
    assert_seen(&bed, "/lasting");

    // The stand-in boots the old agent again, as a snapshot's memory would bring it back.
    bed.run("paddock restore dev before").ok();
    assert_each_prints(
        &bed,
        &[("/workspace/jvm/bin/java /workspace/published/Fetch.java $PAGE", TEXT)],
    );

    // The disk names the lent agent, which a boot with today's agent does not have.
    bed.on_host("rm -r agent").ok();
    bed.run("paddock stop dev").ok();
    bed.kill_host_agent();
    bed.wait_until_host_is(false);
    bed.restart_host_agent();
    bed.run("paddock start dev").ok();
    assert_each_prints(
        &bed,
        &[("test ! -e /run/paddock/lent-agent; runc --version", "runc version")],
    );
}

/// Restarts a Firecracker host with this guest agent.
fn install_agent(bed: &Testbed, agent: &Path) {
    let agent = agent.display();
    if bed.is_emulated() {
        // The emulated machine keeps running, since a new one may measure another speed for its clock.
        bed.run(&format!("cp {agent} www/agent")).ok();
        let fetch = format!("busybox wget -q -O /run/agent http://{ORIGIN}/files/agent");
        bed.on_host(&format!("{fetch}; install /run/agent /usr/local/bin/paddock-guest")).ok();
        bed.kill_host_agent();
        bed.wait_until_host_is(false);
        bed.restart_host_agent();
    } else {
        let copy = format!("mkdir -p bin; cp $(which paddock) bin; cp {agent} bin/paddock-guest");
        let up = format!("env -u {STARTED_BY_TEST} bin/paddock up --no-install --no-demo");
        bed.run(&format!("paddock down; {copy}; {up}")).ok();
    }
}

#[test]
fn a_session_that_was_paused_with_its_memory_gets_the_trust_on_firecracker() {
    let bed = Testbed::start(&World::unique_name(), Tier::Firecracker);
    copy_old_agent_to(&bed, "old");
    bed.write("old/launcher.c", include_str!("old_agent.c"));
    bed.run("cd old; gcc -static -o launcher launcher.c").ok();
    install_agent(&bed, "old/launcher".as_ref());
    bed.write("p.toml", "[[http]]\ndestination = 'www.origin.test'\nmethods = ['GET']");
    bed.create_session("dev", "--policy p.toml --idle 20s");
    let disk = DEV.folder(DEFAULT_CACHE_DIR.as_ref()).join("disk.ext4");
    let keystore = concat!(env!("CARGO_MANIFEST_DIR"), "/../guest/src/trust/stores/example.jks");
    bed.run(&format!("debugfs -R 'dump /usr/sbin/runc runc' {}", disk.display())).ok();
    bed.run(&format!("scp runc {keystore} dev@gateway:")).ok();
    bed.ssh("dev", include_str!("bundle.sh")).ok();
    let step = "sudo runc run --bundle /workspace step";
    assert!(bed.ssh("dev", step).stderr.contains("certificate"));
    bed.run("paddock pause dev").ok();

    install_agent(&bed, &Testbed::programs().join("paddock-guest"));
    bed.run("paddock resume dev").ok();
    let java =
        "install -D /usr/bin/grep bin/java; install -D /workspace/example.jks lib/security/cacerts
        bin/java -c paddock:0 lib/security/cacerts";
    let layer = "echo \"layer: <$(sudo find /workspace/upper -type f)>\"";
    assert_each_prints(&bed, &[(step, TEXT), (layer, "layer: <>"), (java, "1")]);
    assert_seen(&bed, "/step");
    // The old agent does not take the watcher for a job.
    bed.wait_for_state("dev", "paused");

    bed.run("paddock stop dev; paddock start dev").ok();
    assert_each_prints(&bed, &[(java, "1"), ("runc --version", "runc version")]);
}

#[test]
fn a_memory_snapshot_from_the_first_release_works_and_says_at_once_what_its_agent_lacks() {
    let mut bed = Testbed::without_host();
    let up = |paddock: &str| {
        format!("env -u {STARTED_BY_TEST} {paddock} up --no-install --no-demo --store-size 16G")
    };
    let old = Path::new(OLD_AGENT).with_file_name("paddock").display().to_string();
    bed.run(&format!("paddock down; rm -r up; {}", up(&old))).ok();
    bed.use_admins_token();
    bed.run(&format!(
        "{old} create first --cpus 1 --memory 512M --disk 2G
         {old} exec first --background --name lasting -- sleep 3600
         {old} snapshot create first old; {old} stop first; {old} down"
    ))
    .ok();
    bed.run(&up("paddock")).ok();
    bed.wait_for_host();
    bed.run("paddock create redis --from first:old; paddock ssh-config").ok();
    assert!(bed.run("paddock ps redis").ok().contains("lasting"), "the memory was not restored");

    let ordinary = r#"mkdir folder; echo hi >folder/f; scp folder/f redis@gateway:by-scp
        paddock cp folder redis:; paddock cp redis:folder/f back; cat back
        ssh -qtt redis@gateway cat by-scp | tr -d '\r'; paddock exec redis -- cat folder/f
        paddock exec redis -- sh -c 'sleep 600 & echo hi'; paddock kill redis lasting"#;
    assert_eq!(bed.run(ordinary).ok(), "hi\nhi\nhi\nhi");

    let remedy = "paddock stop redis && paddock start redis";
    let newer = [
        "paddock cp folder/f 'redis:~/by-cp'",
        "scp folder/f 'redis@gateway:~/by-scp'",
        "paddock exec redis --cwd '~' -- true",
    ];
    for command in newer {
        let started = Instant::now();
        bed.run(command).fails_with(&["guest agent of an older Paddock", remedy]);
        // A request that the agent dropped would be tried for a minute.
        assert!(started.elapsed() < Duration::from_secs(30), "{command}");
    }
    let closed = bed.run("mkfifo open; timeout 30 ssh redis@gateway yes <>open | head -n 1");
    assert_eq!(closed.status, 255, "{closed:#?}");
    assert_eq!(bed.ssh("redis", "ls").ok(), "by-scp\nfolder");

    bed.run(&format!("{remedy}; {}", newer.join("; "))).ok();
    let facts = "echo $(ls ~) $(ulimit -n) $(sudo sh -c 'ulimit -n') >/dev/stdout; sudo useradd --system redis";
    assert_eq!(bed.ssh("redis", facts).ok(), "by-cp by-scp 65536 65536");
    let daemon = "paddock exec redis -b --name tree -- sudo env -i setsid -f sleep 601";
    bed.run(daemon).ok();
    bed.wait_until("ssh redis@gateway pgrep -x sleep");
    bed.run("paddock kill redis tree").ok();
    bed.wait_until("ssh redis@gateway '! pgrep -x sleep'");
    bed.event("redis", json!({"kind": "exec", "argv": ["sleep", "601"]}));
    let is_of_pipe = |event: &Value| {
        event["op"] == "chown" && event["exe"].to_string().contains("paddock-guest")
    };
    assert_eq!(bed.events("redis").into_iter().find(is_of_pipe), None);
}
