//! Two servers on one Postgres, and three stand-in hosts.
//!
//! Each host dials the servers at a loopback address of its own, so its links can be cut alone.

use std::ops::Deref;

use serde_json::json;

use crate::{Testbed, eventually};

/// Each host has its name as the label `rack`.
pub const HOSTS: [&str; 3] = ["a", "b", "c"];
/// A prefix for scripts, with which `paddock` and `ssh` go to the second server.
pub const SECOND_SERVER: &str =
    r#"export PADDOCK_URL=http://127.0.0.1:7421; ssh() { command ssh -p 2223 "$@"; };"#;

pub struct Fleet {
    testbed: Testbed,
}

impl Deref for Fleet {
    type Target = Testbed;

    fn deref(&self) -> &Testbed {
        &self.testbed
    }
}

impl Fleet {
    /// `settings` go into both servers' configuration.
    pub fn start(settings: &str) -> Self {
        let fleet = Self { testbed: Testbed::without_host() };
        fleet.write(
            "up/up.toml",
            fleet.read("up/up.toml").replace("127.0.0.1", "0.0.0.0") + settings,
        );
        fleet.up();
        fleet
            .run("cp -r up/server second; rm -r second/objects; ln -s ../up/server/objects second")
            .ok();
        let config =
            fleet.read("up/run/server.toml").replace(":7420", ":7421").replace(":2222", ":2223");
        fleet.write("second.toml", config.replace("/up/server", "/second"));
        fleet.start_second_server();
        for host in HOSTS {
            let address = Self::address_for(host);
            let config = fleet.host_config(host, host).replace("127.0.0.1", &address);
            let more =
                format!("other_servers = ['http://{address}:7421']\nlabels.rack = '{host}'\n");
            fleet.write(&format!("{host}.toml"), more + &config);
            fleet.make_sparse_store(host, "5G");
            fleet.start_agent(host);
        }
        fleet.wait_until_healthy();
        fleet
    }

    fn address_for(host: &str) -> String {
        format!("127.0.{}.1", host.as_bytes()[0])
    }

    pub fn start_second_server(&self) {
        self.run("setsid -f sh -c 'echo $$ >second.pid; exec paddock serve --config second.toml' >>up/logs/second.log 2>&1").ok();
    }

    pub fn kill_second_server(&self) {
        self.run("kill -KILL $(cat second.pid); while [ -e /proc/$(cat second.pid) ]; do sleep 0.02; done").ok();
    }

    pub fn start_agent(&self, host: &str) {
        let program = Testbed::programs().join("examples/testbed");
        self.run(&format!(
            "setsid -f {} standin-host {host}.toml >>up/logs/{host}.log 2>&1",
            program.display()
        ))
        .ok();
    }

    /// Kills the processes whose records, in the host's state folder, match `pattern`.
    pub fn kill_on(&self, host: &str, pattern: &str) {
        self.run(&format!(
            r#"cd {host}; grep -hoP '"pid":\K\d+' {pattern} | xargs -r kill -KILL || true"#
        ))
        .ok();
    }

    pub fn power_off(&self, host: &str) {
        self.kill_on(
            host,
            "supervisor-process.json egress-process.json store/sessions/*/run/process.json",
        );
    }

    pub fn cut_links(&self, host: &str) {
        let rule =
            format!("ip daddr {} meta l4proto tcp reject with tcp reset", Self::address_for(host));
        self.run(&format!("nft 'table inet cut-{host} {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}'")).ok();
    }

    pub fn restore_links(&self, host: &str) {
        self.run(&format!("nft delete table inet cut-{host}")).ok();
    }

    pub fn wait_until_healthy(&self) {
        self.wait_until("curl -sf 127.0.0.1:7420/readyz 127.0.0.1:7421/readyz; [ $(ss -Htn state established 'dst 127.0.96.0/22' | wc -l) = 6 ]");
        let online = || self.run("paddock host ls").stdout.matches(" online ").count();
        eventually(online, |online| *online == HOSTS.len());
    }

    pub fn host_of(&self, session: &str) -> String {
        self.run(&format!("paddock show {session} --json")).json()["host"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    }

    pub fn losing_a_server_and_a_host_leaves_the_rest_working(&self) {
        self.create_session("stranded", "--on rack=a");
        self.create_session("safe", "--on rack=b --allow www.origin.test");
        self.run(&format!("{SECOND_SERVER} ssh safe@gateway 'echo kept >file'")).ok();
        self.run("ssh -tt safe@gateway echo recorded").ok();
        let recording = self.event("safe", json!({"kind": "recording"}))["id"].clone();
        self.power_off("a");
        let online_once_unlinked = "select online_until > now() from hosts where name = 'a'
            and not exists (select from host_links where host_id = hosts.id and until > now())";
        assert_eq!(eventually(|| self.sql(online_once_unlinked), |row| !row.is_empty()), "f");
        self.wait_until("paddock host ls | grep '^a  *offline'");
        self.signal("server", "KILL");

        let second = |script: &str| self.run(&format!("{SECOND_SERVER} {script}"));
        assert_eq!(second("ssh safe@gateway cat file").ok(), "kept");
        second("paddock create fresh; paddock fork safe twin; ssh twin@gateway curl -sf https://www.origin.test").ok();
        self.wait_until(&format!(
            "{SECOND_SERVER} paddock audit twin --kind connect | grep www.origin.test"
        ));
        let cast = format!(
            r#"curl -sf -H "Authorization: Bearer $PADDOCK_TOKEN" $PADDOCK_URL/v1/sessions/safe/recordings/{recording}"#
        );
        assert!(second(&cast).ok().contains("recorded"));
        let stranded = second("paddock show stranded --json").json();
        assert_eq!(
            (&stranded["host"], &stranded["host_online"]),
            (&json!("a"), &json!(false)),
            "a silent host lost its session"
        );
    }

    pub fn a_drained_hosts_sessions_continue_elsewhere(&self) {
        self.run("paddock host drain b; paddock host drain c").ok();
        self.build_template("tools", "[[steps]]\nrun = 'echo built >/made'").ok();
        self.create_session("busy", "--allow www.origin.test");
        self.create_session("resting", "");
        self.ssh(
            "busy",
            "head -c 3M /dev/urandom >data; truncate -s 500M sparse; sha1sum data >sums",
        )
        .ok();
        self.run(
            "ssh resting@gateway touch mine; paddock snapshot create busy v; paddock pause resting",
        )
        .ok();

        self.run("paddock host undrain b; paddock host drain a --wait").ok();
        self.power_off("a");
        self.ssh(
            "busy",
            "sha1sum -c sums && curl -sf https://www.origin.test && test $(stat -c %b sparse) = 0",
        )
        .ok();
        self.ssh("busy", "curl -sSf https://denied.test").fails_with(&["403"]);
        assert_eq!(self.run("paddock show resting --json").json()["archived"], true);
        self.run(
            "paddock fork resting twin; ssh twin@gateway ls mine; ssh resting@gateway ls mine",
        )
        .ok();
        self.run("paddock create --from busy:v copy; ssh copy@gateway sha1sum -c sums; paddock restore busy v").ok();
        assert_eq!(
            self.run("paddock create --template tools new-one >&2; ssh new-one@gateway cat /made")
                .ok(),
            "built"
        );
        assert_eq!(
            ["busy", "resting", "twin", "copy", "new-one"].map(|session| self.host_of(session)),
            ["b"; 5]
        );
        assert_eq!(self.run("ls a/store/sessions").ok(), "");
        self.run("paddock audit busy --export bundle; paddock verify bundle").ok();
    }
}
