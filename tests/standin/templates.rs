//! Templates and warm pools.

use paddock_tests::{Testbed, UNLISTED, eventually, heavy};
use serde_json::json;

const WEB: &str = r#"
allow = ["www.origin.test"]
env = { MODE = "test" }

[[steps]]
run = "curl -sSf https://www.origin.test >/fetched; cat /proc/sys/kernel/random/uuid >/stamp; echo fetched in $MODE"

[[steps]]
copy = "app"
to = "/workspace/app"
user = "agent"

[[steps]]
copy = "app/a file"
to = "/etc/"
"#;

fn layers(bed: &Testbed) -> String {
    bed.on_host("ls store/snapshots | wc -l").ok()
}

#[test]
fn steps_run_under_a_policy_and_only_changed_ones_run_again() {
    let bed = Testbed::standin();
    bed.run("mkdir app && echo one >'app/a file'").ok();
    let built = bed.build_template("web", WEB);
    assert!(built.stderr.contains("fetched in test"), "{built:#?}");
    built.ok();
    bed.run("paddock create old --template web").ok();
    let facts = "cat /fetched app/* '/etc/a file'; stat -c %U app; echo $MODE; curl -so /dev/null -w '%{http_code}' http://www.origin.test";
    assert_eq!(
        bed.ssh("old", facts).ok(),
        "www.origin.test at 198.51.100.10\none\none\nagent\ntest\n403"
    );
    let stamp = bed.ssh("old", "cat /stamp").ok();

    bed.run("touch app/*").ok();
    assert_eq!(bed.build_template("web", WEB).stderr.matches("(cached)").count(), 4);
    bed.run("echo two >'app/a file'").ok();
    assert_eq!(bed.build_template("web", WEB).stderr.matches("(cached)").count(), 1);
    bed.run("paddock create new1 --template web").ok();
    assert_eq!(bed.ssh("new1", "cat /stamp app/*").ok(), format!("{stamp}\ntwo"));

    bed.run("rm -r app; paddock template rebuild web").ok();
    bed.build_template(
        "child",
        "from = 'web'\nuser = 'root'\nsteps = [{ run = 'echo $MODE >/child' }]",
    )
    .ok();
    bed.run("paddock create new2 --template child").ok();
    assert_ne!(bed.ssh("new2", "cat /stamp").ok(), stamp);
    assert_eq!(bed.ssh("new2", "cat app/* /child; whoami").ok(), "two\ntest\nroot");
    eventually(|| layers(&bed), |count| count == "6");

    bed.run("paddock template rm web && paddock template rm child").ok();
    bed.wait_until(
        "cd up/host/store; left=$(find snapshots templates -mindepth 1) && [ -z \"$left\" ]",
    );
    bed.run("paddock stop old && paddock start old").ok();
    assert_eq!(bed.ssh("old", "cat /stamp").ok(), stamp);
    bed.run("paddock create --template web").fails_with(&["no template web"]);
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_failing_step_says_why_and_leaves_the_last_good_build_in_use() {
    let bed = Testbed::standin();
    let first = "[[steps]]\nrun = 'echo good >/v'\n";
    bed.build_template("t", first).ok();
    let denied =
        "[[steps]]\nrun = \"printf '\\\\033[2J'; echo bad >/v; curl -sSf http://www.origin.test\"";
    let failed = bed.build_template("t", &format!("{first}{denied}"));
    assert!(!failed.stderr.contains('\x1b'));
    failed.fails_with(&["error: 403", "Step 2", "status 22", "paddock denials build-"]);
    bed.run("paddock template logs t").fails_with(&["error: 403"]);
    let builder = &bed.run("paddock template show t --json").json()["last_build"]["session"];
    bed.event(
        builder.as_str().unwrap(),
        json!({"destination": "www.origin.test", "verdict": "denied"}),
    );
    assert_eq!(bed.run("paddock create s --template t >&2; ssh s@gateway cat /v").ok(), "good");

    // Output that arrives cut within a character and within the cause reads as if it had come whole.
    let pieces = r"printf 'caf\303'; sleep 0.3; printf '\251: No spa'; sleep 0.3; echo ce left; sleep 0.3; echo done; false";
    bed.build_template("full", &format!("steps = [{{ run = '''{pieces}''' }}]"))
        .fails_with(&["café: No space left", "The disk is full"]);

    for (definition, words) in [
        ("imgae = 'x'", "Did you mean `image`?"),
        ("image = 'r.test/No Good'", "not an image reference"),
        ("from = 'nothing'", "no template nothing"),
        ("from = 'base'\nimage = 'r.test/x'", "only one of"),
        ("steps = [{ copy = 'missing', to = '/x' }]", "cannot read missing"),
        ("steps = [{ copy = 'ca.crt', to = 'x' }]", "step 1 needs `to`"),
        ("archive = 'ca.crt'", "not an image archive"),
        ("systemd = true", "has no systemd"),
    ] {
        bed.build_template("bad", definition).fails_with(&[words]);
    }
    bed.run("paddock create --template bad").fails_with(&["no build of bad has succeeded"]);
    bed.run("paddock template rebuild base").fails_with(&["built in", "--refresh"]);

    // A build does not outlive its server, and neither does its session.
    bed.write("slow.toml", "steps = [{ run = 'echo begun; sleep 600' }]");
    bed.run("setsid -f paddock template build slow >slow.log 2>&1").ok();
    bed.wait_for_text("slow.log", "\nbegun");
    bed.signal("server", "KILL");
    bed.up();
    bed.run("paddock template logs slow").fails_with(&["its server stopped"]);
    eventually(|| bed.run("paddock ls --json").json(), |sessions| sessions[1].is_null());
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn images_come_from_private_registries_and_from_archives() {
    let bed = Testbed::standin();
    bed.start_registries();
    bed.build_template("glibc", "image = 'registry.origin.test:5001/glibc:1'")
        .fails_with(&["access is denied", "--registry-user"]);
    bed.run("echo hunter2 | paddock template build glibc --registry-user ci").ok();
    bed.run("paddock create g --template glibc").ok();
    assert_eq!(
        bed.ssh("g", "hello; echo $FLAVOUR $USER $PWD; ls /opt /old").ok(),
        "hello\nglibc agent /workspace\n/old:\nnew\n\n/opt:\nbin"
    );
    assert!(
        !bed.run("pg_dump -h $PADDOCK_DIR/postgres -U paddock postgres").ok().contains("hunter2")
    );

    bed.write(
        "config.json",
        json!({"auths": {"registry.origin.test:5001": {"auth": "Y2k6aHVudGVyMg=="}}}).to_string(),
    );
    bed.run("DOCKER_CONFIG=. paddock template rebuild glibc").ok();

    bed.run("gzip -k musl.tar; skopeo copy --insecure-policy --dest-compress-format zstd docker-archive:musl.tar oci-archive:oci.tar").ok();
    // Docker 25 saves its own manifest beside an OCI layout, which alone has the media types.
    bed.run(
        r#"mkdir both; cd both; tar -xf ../oci.tar
         blobs() { grep -oE '[0-9a-f]{64}' $1 | sed 's,^,blobs/sha256/,'; }
         printf '[{"Config": "%s", "Layers": ["%s"]}]' $(blobs $(blobs index.json)) >manifest.json
         tar -cf ../both.tar *"#,
    )
    .ok();
    for (name, archive) in [("a", "musl.tar.gz"), ("b", "oci.tar"), ("c", "both.tar")] {
        bed.build_template(
            name,
            &format!("archive = '{archive}'\nsteps = [{{ run = 'hello >/said' }}]"),
        )
        .ok();
        bed.run(&format!("paddock create {name} --template {name}")).ok();
        assert_eq!(bed.ssh(name, "cat /said").ok(), "hello");
    }

    let packets = bed.packets_seen();
    bed.build_template("x", &format!("image = '{}:5000/musl:1'", UNLISTED))
        .fails_with(&["private or local", "permit_ranges"]);
    bed.build_template("x", "image = 'localhost:7420/musl:1'").fails_with(&["private or local"]);
    assert_eq!(bed.packets_seen(), packets);
    bed.build_template("x", "image = 'registry.origin.test:5000/musl:2'")
        .fails_with(&["no such image"]);
}

#[test]
fn a_hostile_or_damaged_image_spoils_only_its_own_build() {
    let _turn = heavy();
    let bed = Testbed::standin();
    bed.start_registries();
    bed.create_session("neighbour", "");
    bed.run(
        "mkdir outside && touch planted && ln -s $TESTBED/outside link
         tar -Pcf dots-layer.tar --transform \"s,.*,../../../../../../../..$TESTBED/outside/planted,\" planted
         tar -cf link-layer.tar link && tar -rf link-layer.tar --transform 's,^,link/,' planted
         truncate -s 1100M zeros && tar -c zeros | zstd -q >bomb-layer.tar.zst
         for name in dots link bomb; do sh archive $name $name-layer.tar*; done",
    )
    .ok();
    bed.build_template("x", "archive = 'dots.tar'").fails_with(&["leads out of the image"]);
    bed.build_template("x", "archive = 'link.tar'").fails_with(&["cannot unpack \"link/planted\""]);
    bed.build_template("x", "archive = 'bomb.tar'").fails_with(&["disk is full", "Raise `disk`"]);
    assert_eq!(bed.run("ls outside").ok(), "");

    let manifest = "https://registry.origin.test:5000/v2/musl/manifests";
    let kind = "application/vnd.docker.distribution.manifest.v2+json";
    let mut huge = bed.run(&format!("curl -sSf -H 'Accept: {kind}' {manifest}/1")).json();
    let digest = huge["layers"][0]["digest"].as_str().unwrap().replace("sha256:", "");
    huge["layers"][0]["size"] = json!(1u64 << 50);
    bed.write("huge.json", huge.to_string());
    bed.run(&format!("curl -sSf -X PUT -H 'Content-Type: {kind}' -d @huge.json {manifest}/huge"))
        .ok();
    bed.build_template("x", "image = 'registry.origin.test:5000/musl:huge'")
        .fails_with(&["there is room for", "Raise `disk`"]);
    // Only the time in the layer's gzip header changes, so that nothing but the digest can tell.
    bed.run(&format!(
        "printf X | dd of=$(find registry -path '*/{digest}/data') bs=1 seek=4 conv=notrunc"
    ))
    .ok();
    bed.build_template("x", "image = 'registry.origin.test:5000/musl:1'").fails_with(&["damaged"]);
    bed.ssh("neighbour", "touch fine").ok();
}

#[test]
fn a_pool_hands_out_each_vm_once_and_fills_again() {
    let bed = Testbed::standin();
    let ready = |count: u64| {
        eventually(|| bed.run("paddock pool ls --json").json(), |pools| pools[0]["ready"] == count)
    };
    let waiting = || bed.on_host("ls store/sessions").ok();
    bed.build_template("t", "steps = [{ run = 'echo 1 >/v' }]").ok();
    bed.run("paddock pool set t 2").ok();
    ready(2);
    let before = waiting();
    assert_eq!(bed.run("paddock ls --json").json(), json!([]));

    let taken = bed.run("paddock create a --template t --allow www.origin.test --json").json();
    assert!(before.contains(taken["id"].as_str().unwrap()));
    assert_eq!(
        bed.ssh(
            "a",
            "touch used; hostname; curl -so /dev/null -w '%{http_code}' http://www.origin.test"
        )
        .ok(),
        "a\n200"
    );
    bed.run("paddock rm a").ok();
    ready(2);
    let other = bed.run("paddock create other --template t --cpus 2 --json").json();
    assert!(!before.contains(other["id"].as_str().unwrap()));
    assert_eq!(
        bed.run(
            "for it in b c d; do paddock create $it --template t >&2; ssh $it@gateway ls; done"
        )
        .ok(),
        ""
    );

    bed.build_template("t", "steps = [{ run = 'echo 2 >/v' }]").ok();
    assert_eq!(bed.run("paddock create e --template t >&2; ssh e@gateway cat /v").ok(), "2");
    bed.run("paddock pool rm t && paddock rm b c d e other").ok();
    eventually(waiting, String::is_empty);

    bed.run("paddock pool set base 1 --memory 100G").ok();
    eventually(|| bed.run("paddock pool ls").ok(), |listed| listed.contains("no host has room"));
}
