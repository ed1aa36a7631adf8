//! The `dev` template: its compilers, Docker, and systemd.

use paddock_tests::{Testbed, Tier, World};
use serde_json::json;

const COMPOSE: &str = r#"
services:
  web:
    build: .
    command: httpd -f -h /www
  client:
    image: registry.origin.test:5000/musl:1
    depends_on: [web]
    command: >
      sh -c 'until wget -qO- http://web/page; do sleep 1; done;
      wget -qO- http://allowed.origin.test; wget -qO- http://denied.origin.test; true'
"#;

const DOCKERFILE: &str = "FROM registry.origin.test:5000/musl:1\nWORKDIR /www\nRUN hello >page\n";

#[test]
fn compose_runs_unmodified_under_the_policy_and_systemd_is_an_option() {
    let bed = Testbed::start(&World::unique_name(), Tier::Firecracker);
    bed.start_registries();
    bed.run("paddock create dev --template dev --cpus 1 --memory 1G --allow registry.origin.test:5000 --allow allowed.origin.test").ok();
    bed.write("compose.yaml", COMPOSE);
    bed.write("Dockerfile", DOCKERFILE);
    bed.run("rsync compose.yaml Dockerfile dev@gateway:").ok();
    let said = bed.ssh("dev", "docker compose up --build --exit-code-from client 2>&1").ok();
    for words in [
        "| hello",
        "allowed.origin.test at",
        "HTTP/1.1 403",
        "paddock allow dev denied.origin.test",
    ] {
        assert!(said.contains(words), "{words} is not in {said}");
    }
    assert!(!bed.internet_log().contains("denied.origin.test"));
    bed.event(
        "dev",
        json!({"kind": "connect", "destination": "denied.origin.test", "verdict": "denied"}),
    );
    bed.event(
        "dev",
        json!({"kind": "exec", "argv": ["wget", "-qO-", "http://denied.origin.test"]}),
    );
    bed.run("paddock rm dev").ok();

    // Docker is slow to start under emulation, and has been tried above.
    let steps = "steps = [{ run = 'systemctl disable docker containerd' }]";
    bed.write(
        "units.toml",
        format!("from = 'dev'\ncpus = 1\nmemory = '1G'\nsystemd = true\n{steps}"),
    );
    bed.run("paddock template build units && paddock create s --template units").ok();
    assert_eq!(
        bed.ssh("s", "cat /proc/1/comm; systemctl is-system-running --wait").ok(),
        "systemd\nrunning"
    );
    let limits = "ulimit -n; sudo systemd-run --quiet --pipe sh -c 'ulimit -n'";
    assert_eq!(bed.ssh("s", limits).ok(), "65536\n65536");
    bed.ssh("s", "sudo systemd-run --wait touch /made-by-a-unit").ok();
    bed.event(
        "s",
        json!({"kind": "exec", "argv": ["/usr/bin/touch", "/made-by-a-unit"], "ppid": 1}),
    );
    bed.run("paddock stop s").ok();
    assert!(bed.event("s", json!({"action": "stopped"}))["detail"].is_null());
}

#[test]
fn each_toolchain_builds_and_runs_a_program() {
    let bed = Testbed::standin();
    bed.run("paddock create dev --template dev").ok();
    let script = r#"set -e
        echo 'int main(void) { return 0; }' | cc -x c -o c - && ./c
        cargo new -q rust && (cd rust && cargo run -q)
        echo 'package main; func main() { println("go") }' >main.go && go run main.go 2>&1
        node -p '"node"'; python3 -c 'print("python")'; rg -o world rust/src; tmux -V | cut -c -4"#;
    assert_eq!(
        bed.ssh("dev", script).ok(),
        "Hello, world!\ngo\nnode\npython\nrust/src/main.rs:world\ntmux"
    );
}
