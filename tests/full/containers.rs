//! Programs in containers and build steps trust the proxy, and images keep no trace of that.

use paddock_protocol::guest::network_script;
use paddock_tests::{Testbed, quote};

use crate::tools::{
    FILES, TEXT, USE_MIRROR, apt_install, assert_each_prints, assert_seen, create_dev,
};

fn copy_scripts(bed: &Testbed) {
    bed.write("rootless.sh", include_str!("rootless.sh"));
    bed.write("dockerd.sh", include_str!("dockerd.sh"));
    bed.run("scp rootless.sh dockerd.sh dev@gateway:").ok();
}

/// Starts dockerd in the session `dev`, with the image `bare` or `runtimes`. From then on only
/// containers have a network.
pub fn start_docker(bed: &Testbed, image: &str) {
    copy_scripts(bed);
    bed.ssh("dev", &format!("sudo sh dockerd.sh {}", quote(&network_script()))).ok();
    bed.ssh("dev", &format!("docker import {FILES}/tools/images/{image}.tar {image}")).ok();
}

pub const RUN: &str = "docker run --rm --network host --volume /workspace/published:/mnt:ro";
pub const NODE: &str =
    "node -e 'fetch(process.argv[1]).then(a => a.text()).then(console.log)' $PAGE";
const PYTHON: &str =
    "python3 -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read())' $PAGE";
const REQUESTS: &str =
    "python3 -c 'import sys, requests; print(requests.get(sys.argv[1]).text)' $PAGE";

/// A script that prints `clean` if nothing in `image` holds one of the guest's CAs, or names the kit.
/// `save` writes the image's layers and configuration as a tar.
pub fn is_clean(save: &str) -> String {
    format!("{save} | python3 -c {}", quote(include_str!("traces.py")))
}

fn dev_with_docker(image: &str) -> Testbed {
    let bed = Testbed::standin();
    create_dev(&bed, "");
    start_docker(&bed, image);
    bed
}

#[test]
fn programs_in_docker_run_and_docker_exec_trust_the_proxy() {
    let bed = dev_with_docker("runtimes");
    bed.start_registries();
    let in_layout = |bundle: &str| {
        format!(
            "mkdir -p ./$(dirname {bundle}); echo '# None' >./{bundle}; cp /workspace/published/fetch .
             tar -c . | docker import - layout
             {RUN} --volume /run/paddock/toolbox/usr/bin/busybox:/busybox layout /busybox env -i /fetch $PAGE"
        )
    };
    let own_ca =
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=own -out own.crt -keyout own.key";
    assert_each_prints(
        &bed,
        &[
            (&format!("{RUN} registry.origin.test:5000/musl:1 /mnt/fetch ${{PAGE}}container"), TEXT),
            (&format!("{RUN} runtimes curl -sSf $PAGE"), TEXT),
            (&format!("{RUN} runtimes wget -O- $PAGE"), TEXT),
            (&format!("{RUN} runtimes {NODE}"), TEXT),
            (&format!("{RUN} runtimes {PYTHON}"), TEXT),
            (&format!("{RUN} runtimes {REQUESTS}"), TEXT),
            (&format!("echo \"<$({RUN} runtimes java /mnt/Fetch.java $PAGE 2>&1)>\""), &format!("<{TEXT}>")),
            (&format!("{RUN} --read-only --user 1234 runtimes env -i wget -O- $PAGE"), TEXT),
            (&format!("{RUN} runtimes sh -c \"update-ca-certificates --fresh && curl -sSf $PAGE\""), TEXT),
            (&format!("{RUN} --volume /dev:/dev:ro runtimes curl -sSf $PAGE"), TEXT),
            (&in_layout("etc/ssl/cert.pem"), TEXT),
            (&in_layout("etc/pki/tls/certs/ca-bundle.crt"), TEXT),
            (&in_layout("etc/ssl/ca-bundle.pem"), TEXT),
            (
                &format!(
                    "{own_ca}; run='{RUN} --env NODE_EXTRA_CA_CERTS=/own.crt --volume '$PWD/own.crt:/own.crt
                     $run runtimes sh -c 'cat $NODE_EXTRA_CA_CERTS' | grep -F $(sed -n 2p own.crt)
                     $run runtimes {NODE}"
                ),
                TEXT,
            ),
            (&format!("{RUN} --detach --name lasting runtimes sleep infinity; docker exec lasting {NODE}"), TEXT),
            (&format!("docker commit lasting committed; {}", is_clean("docker save committed")), "clean"),
            ("docker exec lasting env -i curl -sSf $PAGE", TEXT),
            ("docker restart --time 0 lasting; docker exec lasting env -i curl -sSf $PAGE", TEXT),
            (&format!("{RUN} runtimes sh -c 'exit 7' || echo status $?"), "status 7"),
        ],
    );
    assert_seen(&bed, "/container");
}

/// One step installs the CAs and a JDK and uses them at once. Other steps change the stores in each
/// way.
fn dockerfile() -> String {
    let use_mirror = USE_MIRROR.replace('\n', ";");
    format!(
        "FROM bare
         ARG PAGE
         COPY Fetch.java /
         RUN {use_mirror}; set -e; mkdir -p /usr/share/man/man1; \\
             apt-get install -qq --no-install-recommends ca-certificates curl default-jre-headless wget; \\
             curl -sSf $PAGE; wget -O- $PAGE; java /Fetch.java $PAGE
         RUN cat /etc/ssl/certs/ca-certificates.crt $SSL_CERT_FILE >/all.pem && cp /etc/ssl/certs/java/cacerts /
         RUN env -i curl -sSf $PAGE && env -i java /Fetch.java $PAGE
         RUN openssl req -x509 -newkey ed25519 -nodes -subj /CN=own -out /own.crt -keyout /own.key \\
             && cp /own.crt /usr/local/share/ca-certificates && update-ca-certificates && wget -O- $PAGE
         RUN echo '# Appended' >>/etc/ssl/certs/ca-certificates.crt \\
             && keytool -cacerts -storepass changeit -importcert -noprompt -alias imported -file /own.crt
         RUN grep -F $(sed -n 2p /own.crt) /etc/ssl/certs/ca-certificates.crt \\
             && grep -x '# Appended' /etc/ssl/certs/ca-certificates.crt \\
             && keytool -cacerts -storepass changeit -list -alias imported && curl -sSf ${{PAGE}}step"
    )
}

fn builds_a_clean_image(bed: &Testbed, build: &str, save: &str) {
    bed.write("Dockerfile", dockerfile());
    bed.run("scp Dockerfile dev@gateway:published").ok();
    let build =
        format!("{build} --network host --build-arg PAGE=$PAGE --tag built /workspace/published");
    assert_each_prints(bed, &[(&format!("{build} >&2; {}", is_clean(save)), "clean")]);
    assert_seen(bed, "/step");
}

#[test]
fn buildkit_steps_trust_the_proxy_and_leave_no_trace() {
    builds_a_clean_image(
        &dev_with_docker("bare"),
        "DOCKER_BUILDKIT=1 docker build",
        "docker save built",
    );
}

#[test]
fn classic_build_steps_trust_the_proxy_and_leave_no_trace() {
    builds_a_clean_image(
        &dev_with_docker("bare"),
        "DOCKER_BUILDKIT=0 docker build",
        "docker save built",
    );
}

#[test]
fn chromium_in_a_container_trusts_the_proxy() {
    let bed = dev_with_docker("bare");
    let install = format!(
        "{USE_MIRROR}\napt-get install -qq --no-install-recommends chromium-headless-shell"
    );
    let open = "chromium-headless-shell --no-sandbox --disable-gpu --dump-dom $PAGE";
    assert_each_prints(
        &bed,
        &[(
            &format!(
                "docker run --name browser --network host bare sh -ec '{install}' >&2
                 docker commit browser browser; {RUN} browser {open}"
            ),
            TEXT,
        )],
    );
}

#[test]
fn podman_that_is_installed_after_boot_runs_and_builds_with_the_trust() {
    let bed = Testbed::standin();
    create_dev(&bed, "");
    apt_install(&bed, "crun podman");
    copy_scripts(&bed);
    let podman = "sudo sh /workspace/rootless.sh podman --cgroup-manager cgroupfs";
    let options = "--network host --ulimit nofile=1024 --ulimit nproc=1024";
    let fetch = "/usr/lib/apt/apt-helper download-file ${PAGE}podman /page";
    let run = format!("{podman} run {options} --cgroups disabled --name ran bare {fetch}");
    let build = format!(
        "printf \"FROM bare\\nRUN {fetch}\" >Dockerfile; {podman} build {options} --tag built ."
    );
    let is_clean = |image| is_clean(&format!("{podman} save {image}"));
    assert_each_prints(
        &bed,
        &[
            (
                &format!("curl -sSf $FILES/tools/images/bare.tar | {podman} import - bare; {run}"),
                "Fetched",
            ),
            (&format!("{podman} commit ran kept; {}", is_clean("kept")), "clean"),
            (&format!("{build}; {}", is_clean("built")), "clean"),
        ],
    );
    assert_seen(&bed, "/podman");
}
