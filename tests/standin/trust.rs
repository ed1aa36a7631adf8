//! How a guest comes to trust the proxy's CA. `make test-trust` runs the real package managers, Java
//! and Docker.

use paddock_tests::{Testbed, heavy, quote};
use serde_json::json;

const PAGE: &str = "https://www.origin.test/";
const TEXT: &str = "www.origin.test at 198.51.100.10";

#[test]
fn trust_outlasts_sudo_logins_and_a_rebuilt_bundle() {
    let bed = Testbed::shared();
    bed.create_session("s", "--allow www.origin.test");
    for start in ["", "sudo", "sudo -i", "sudo su - agent -c 'exec \"$0\" \"$@\"' --"] {
        let seen =
            bed.ssh("s", &format!("{start} printenv NODE_EXTRA_CA_CERTS DENO_CERT | uniq -c")).ok();
        assert_eq!(seen.trim(), "2 /etc/ssl/certs/ca-certificates.crt", "{start}");
    }
    let rebuilt = format!("sudo update-ca-certificates >&2; env -i curl -sSf {PAGE}rebuilt");
    assert_eq!(bed.ssh("s", &rebuilt).ok(), TEXT);
    bed.event("s", json!({"kind": "http", "path": "/rebuilt", "status": 200}));
}

#[test]
fn a_jdk_has_the_cas_in_its_keystore_by_the_time_that_it_first_runs() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/../guest/src/trust/stores");
    bed.run(&format!("scp {examples}/example.jks {examples}/example.p12 s@gateway:")).ok();
    // Here `java` is grep, which looks for the name of the proxy's CA.
    let script = "for kind in jks p12; do
        install -D /usr/bin/grep $kind/bin/java; install -Dm 440 example.$kind $kind/lib/security/cacerts
        touch -d @5 $kind/lib/security/cacerts
        $kind/bin/java -q \"sessions' root CA\" $kind/lib/security/cacerts && stat -c '%U %a %Y' $kind/lib/security/cacerts
    done";
    assert_eq!(bed.ssh("s", script).ok(), "agent 440 5\nagent 440 5");
}

#[test]
fn chromium_opens_an_allowed_site_with_the_database_that_its_guest_makes() {
    let _turn = heavy();
    let bed = Testbed::shared();
    bed.create_session("s", "--allow www.origin.test");
    // The image has no browser. A program that looks like one gets the guest to prepare a home, and
    // this machine's Chromium then runs with that home.
    let pretend = "install -D /bin/true browser/chrome; touch browser/icudtl.dat
        mkdir home; HOME=$PWD/home browser/chrome; cp -r /etc/paddock/nssdb home; stat -c %U home/.pki/nssdb/*";
    assert_eq!(bed.ssh("s", pretend).ok(), "agent");
    bed.run("rsync -a s@gateway:home/ browser-home; sed -i \"s|/etc/paddock|$PWD/browser-home|\" browser-home/.pki/nssdb/*").ok();
    let flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom";
    // Chromium exits with 0 when a page fails to load, and gives the cause only on stderr.
    let open = format!("HOME=$PWD/browser-home chromium {flags} {PAGE}browser 2>&1");
    let page = bed.as_guest("s", &open).ok();
    assert!(page.contains(TEXT), "{page}");
    bed.event("s", json!({"kind": "http", "path": "/browser", "status": 200}));
}

/// Takes runc's place behind the wrapper, and runs the script `step` in the container's root.
const RUNTIME: &str = "#!/bin/sh\ncd $3/merged; exec sh ../step";

#[test]
fn a_build_step_has_the_cas_and_its_layer_keeps_only_what_the_step_wrote() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let config = json!({
        "root": {"path": "merged"},
        "process": {"env": ["PIP_CERT=/made/later.pem"], "rlimits": [{"hard": u64::MAX}]},
        "mounts": [{"destination": "/dev", "type": "tmpfs"}],
    });
    let prepare = format!(
        "echo {} >/usr/bin/runc; chmod +x /usr/bin/runc; echo {} >config.json
         mkdir -p lower/etc/ssl/certs upper work merged; echo theirs >lower/etc/ssl/certs/ca-certificates.crt
         ln -s /etc/ssl/certs/ca-certificates.crt lower/etc/ssl/cert.pem
         mount -t overlay -o lowerdir=$PWD/lower,upperdir=$PWD/upper,workdir=$PWD/work overlay merged",
        quote(RUNTIME),
        quote(&config.to_string()),
    );
    bed.ssh("s", &format!("sudo sh -ec {}", quote(&prepare))).ok();
    let run_step = |step: &str| {
        let layer = "find upper -type f -exec cat {} +";
        bed.ssh(
            "s",
            &format!(
                "echo {} >step; sudo runc run --bundle $PWD id; echo $?; {layer}",
                quote(step)
            ),
        )
        .ok()
    };
    let bundle = "etc/ssl/certs/ca-certificates.crt";
    assert_eq!(run_step(&format!("grep -c BEGIN {bundle}; exit 7")), "2\n7");
    assert_eq!(run_step(&format!("cp {bundle} copy.pem")), "0\ntheirs");
    assert_eq!(run_step(&format!("rm copy.pem; echo added >>{bundle}")), "0\ntheirs\nadded");

    let config = bed.ssh("s", "cat config.json").json();
    let variables = config["process"]["env"].as_array().unwrap();
    for variable in ["PIP_CERT=/made/later.pem", "SSL_CERT_FILE=/dev/.paddock/ca-bundle.crt"] {
        assert!(variables.contains(&json!(variable)), "{variables:?}");
    }
    assert_eq!(config["process"]["rlimits"][0]["hard"], u64::MAX);
    assert_eq!(config["mounts"].as_array().unwrap().len(), 2);
}

#[test]
fn an_image_with_red_hats_layout_and_a_runc_of_its_own_keeps_both() {
    let bed = Testbed::shared();
    bed.create_session("s", "--allow www.origin.test");
    let rearrange = "rm /etc/ssl/certs/ca-certificates.crt /usr/local/sbin/runc; mkdir -p /etc/pki/ca-trust/source/anchors
        echo '# Theirs' | install -D /dev/stdin /etc/pki/tls/certs/ca-bundle.crt; install /bin/echo /usr/local/sbin/runc";
    bed.ssh("s", &format!("sudo sh -ec {}", quote(rearrange))).ok();
    bed.run("paddock stop s; paddock start s").ok();
    let look = format!(
        "head -n 1 $SSL_CERT_FILE; curl -sSf --capath /none --cacert /etc/pki/tls/certs/ca-bundle.crt {PAGE}
         ls /etc/pki/ca-trust/source/anchors; runc list"
    );
    assert_eq!(bed.ssh("s", &look).ok(), format!("# Theirs\n{TEXT}\npaddock.crt\nlist"));

    let upgrade = "sudo install /usr/bin/basename /usr/local/sbin/runc; runc a/b; runc c/d; head -c 2 /usr/local/sbin/runc";
    assert_eq!(bed.ssh("s", upgrade).ok(), "b\nd\n#!");
}
