//! Paddock, started in a world by its own `paddock up`.

use std::{
    fmt::Display,
    io::{BufRead, BufReader, Write},
    ops::Deref,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::Value;

use crate::{Outcome, World, eventually, internet::RANGES, matches, quote, turns::Slot};

/// A variable that marks the processes which a test has started, as opposed to the testbed's own.
pub const STARTED_BY_TEST: &str = "STARTED_BY_TEST";

/// The folder in `FIRECRACKER_DIR`, for trying another Firecracker than `paddock up` would get.
pub fn own_firecracker() -> Option<PathBuf> {
    std::env::var_os("FIRECRACKER_DIR").map(PathBuf::from)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    StandIn,
    /// On this machine's KVM if a probe boots, and in the emulated host otherwise.
    Firecracker,
}

pub struct Testbed {
    world: World,
    tier: Tier,
    /// `None` where a lease holds the slot.
    _slot: Option<Slot>,
}

impl Deref for Testbed {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Testbed {
    /// A stand-in testbed of the test's own, in which it may change or break anything.
    pub fn standin() -> Self {
        let slot = Slot::take();
        Self { _slot: Some(slot), ..Self::start(&World::unique_name(), Tier::StandIn) }
    }

    /// Like [`Self::standin`], for a test that sets up its hosts itself.
    pub fn without_host() -> Self {
        let slot = Slot::take();
        let testbed = Self::without_standin(&World::unique_name(), Tier::StandIn, false);
        Self { _slot: Some(slot), ..testbed }
    }

    pub fn start(name: &str, tier: Tier) -> Self {
        Self::create(name, tier, false)
    }

    pub fn start_detached(name: &str, tier: Tier) {
        Self::create(name, tier, true).world.leave_running();
    }

    /// The folder that holds `paddock`.
    pub fn programs() -> PathBuf {
        crate::programs::programs()
    }

    /// The interpreter that has the packages of `tools/requirements/NAME.txt`.
    pub fn python(name: &str) -> String {
        format!("{}/../venvs/{name}/bin/python", Self::programs().display())
    }

    fn create(name: &str, tier: Tier, detached: bool) -> Self {
        let testbed = Self::without_standin(name, tier, detached);
        if tier == Tier::StandIn {
            testbed.add_standin(&Self::programs());
        }
        testbed
    }

    /// Starts afresh with the server, the CLI and a stand-in host from this folder. Those programs are used for as long
    /// as the link `release` exists.
    pub fn reinstall_from(&mut self, programs: &Path) {
        self.run(&format!("paddock down; rm -r up; ln -s {} release", programs.display())).ok();
        let path = self.run("echo $TESTBED/release:$PATH").ok();
        self.set("PATH", &path);
        self.up();
        self.use_admins_token();
        self.add_standin(programs);
    }

    /// Enrols a stand-in host that runs the programs in this folder, and waits for the host.
    pub fn add_standin(&self, programs: &Path) {
        self.write("host.toml", self.host_config("standin", "up/host"));
        self.make_sparse_store("up/host", "8G");
        self.start_host_from(programs, "");
        self.wait_for_host();
    }

    /// Makes the image that a host with this state folder will mount. An image that a host makes
    /// for itself is reserved in full, and a run's many hosts would reserve more than a disk has.
    pub fn make_sparse_store(&self, state: &str, size: &str) {
        self.run(&format!(
            "mkdir -pm 700 {state}; cd {state}; truncate -s {size} store.xfs; mkfs.xfs -q store.xfs"
        ))
        .ok();
    }

    pub fn host_config(&self, name: &str, state: &str) -> String {
        let token = self.run("paddock host token").ok();
        format!(
            include_str!("host.toml"),
            folder = self.folder.display(),
            token = token,
            name = name,
            state = state
        )
    }

    pub fn without_standin(name: &str, tier: Tier, detached: bool) -> Self {
        let world = World::create(name, &Self::programs(), detached)
            .unwrap_or_else(|error| panic!("{error:#}"));
        if tier == Tier::StandIn {
            crate::cluster::copy_into(&world).unwrap_or_else(|error| panic!("{error:#}"));
        }
        let mut testbed = Self { world, tier, _slot: None };
        testbed.up();
        testbed.use_admins_token();
        testbed
    }

    pub fn use_admins_token(&mut self) {
        let token = self.read("up/server/admin.token");
        let e2b = "http://127.0.0.1:7420/e2b";
        let key = token.replace("pdk_", "e2b_");
        for (name, value) in [
            ("PADDOCK_URL", "http://127.0.0.1:7420"),
            ("PADDOCK_TOKEN", &token),
            ("E2B_API_URL", e2b),
            ("E2B_SANDBOX_URL", e2b),
            ("E2B_API_KEY", &key),
        ] {
            self.set(name, value);
        }
    }

    /// Sets a variable for every later command.
    pub fn set(&mut self, name: &str, value: &str) {
        self.world.set(name, value).unwrap_or_else(|error| panic!("{error:#}"));
    }

    /// Starts whatever is not running, apart from a stand-in host.
    pub fn up(&self) {
        let host = match (self.tier, own_firecracker()) {
            (Tier::StandIn, _) => "--no-host".to_owned(),
            (Tier::Firecracker, None) => "--store-size 16G".to_owned(),
            (Tier::Firecracker, Some(own)) => {
                format!("--store-size 16G --firecracker-dir {}", quote(&own.to_string_lossy()))
            }
        };
        // The host's steps are for the benchmarks' profiles, and for reading after a failure.
        let log = "PADDOCK_LOG=warn,paddock=info,paddock_agent_host=debug";
        self.run(&format!(
            "{log} env -u {STARTED_BY_TEST} paddock up --no-install --no-demo {host} {RANGES}"
        ))
        .ok();
    }

    /// Starts the stand-in's host agent, with these variables, in place of one that is running.
    pub fn start_host(&self, variables: &str) {
        self.start_host_from(&Self::programs(), variables);
    }

    fn start_host_from(&self, programs: &Path, variables: &str) {
        let program = programs.join("examples/testbed");
        let start = format!("{} standin-host host.toml", quote(&program.to_string_lossy()));
        self.run(&format!(
            "{variables} env -u {STARTED_BY_TEST} setsid --fork {start} >>up/logs/host.log 2>&1"
        ))
        .ok();
    }

    pub fn wait_for_host(&self) {
        self.wait_until_host_is(true);
    }

    pub fn wait_until_host_is(&self, online: bool) {
        eventually(
            || self.run("paddock host ls --json").json(),
            |hosts| hosts[0]["online"] == online,
        );
    }

    pub fn is_emulated(&self) -> bool {
        self.folder.join("up/emulated").exists()
    }

    /// Runs a one-line script as root on the host, in the host's state folder.
    pub fn on_host(&self, script: &str) -> Outcome {
        if !self.is_emulated() {
            return self.run(&format!("cd up/host; {script}"));
        }
        let converse = || -> std::io::Result<Outcome> {
            let mut port = UnixStream::connect(self.folder.join("up/emulated/control.sock"))?;
            port.set_read_timeout(Some(Duration::from_secs(600)))?;
            writeln!(port, "set -e; cd /var/lib/paddock/host; {script}")?;
            let mut outcome = Outcome {
                command: script.to_owned(),
                status: -1,
                stdout: String::new(),
                stderr: String::new(),
            };
            for line in BufReader::new(port).lines() {
                let line = line?;
                if let Some(status) = line.strip_prefix("status=") {
                    outcome.status = status.parse().unwrap_or(-1);
                    break;
                }
                outcome.stdout += &format!("{line}\n");
            }
            Ok(outcome)
        };
        converse().unwrap_or_else(|error| panic!("{script}: {error}"))
    }

    /// The pid in one of the host's process records.
    pub fn pid_on_host(&self, record: &str) -> u64 {
        self.on_host(&format!("cat {record}")).json()["record"]["pid"].as_u64().unwrap_or_default()
    }

    /// The agent stays down until it is restarted.
    pub fn kill_host_agent(&self) {
        let agent = self.pid_on_host("supervisor-process.json");
        if self.is_emulated() {
            self.hold_emulated_restarts();
        }
        self.on_host(&format!("kill -KILL {agent}")).ok();
    }

    /// Stops the loop that starts the emulated host's agent again whenever it ends.
    pub fn hold_emulated_restarts(&self) {
        let agent = self.pid_on_host("supervisor-process.json");
        let parent = format!("cut -d ' ' -f 4 /proc/{agent}/stat");
        self.on_host(&format!("{parent} >/run/held; kill -STOP $(cat /run/held)")).ok();
    }

    pub fn restart_host_agent(&self) {
        match self.tier {
            Tier::StandIn => self.start_host(""),
            Tier::Firecracker if self.is_emulated() => {
                self.on_host("kill -CONT $(cat /run/held)").ok();
            }
            Tier::Firecracker => self.up(),
        }
        self.wait_for_host();
    }

    /// Signals the `server` or the `database`, and waits until that daemon has ended.
    pub fn signal(&self, daemon: &str, signal: &str) {
        let pid = &self.run(&format!("cat up/run/{daemon}.json")).json()["record"]["pid"];
        self.run(&format!("kill -{signal} {pid}; while [ -e /proc/{pid} ]; do sleep 0.02; done"))
            .ok();
    }

    /// Creates a session of the smallest size that the tier is comfortable with, and returns its id.
    pub fn create_session(&self, name: &str, flags: &str) -> String {
        let session = self
            .run(&format!("paddock create {name} --json --cpus 1 --memory 512M --disk 2G {flags}"))
            .json();
        session["id"].as_str().unwrap_or_default().to_owned()
    }

    /// Builds a template of the smallest size from this TOML.
    pub fn build_template(&self, name: &str, definition: &str) -> Outcome {
        self.write(
            &format!("{name}.toml"),
            format!("cpus = 1\nmemory = '512M'\ndisk = '1G'\n{definition}"),
        );
        self.run(&format!("paddock template build {name}"))
    }

    /// Runs a command of this machine's in a stand-in guest's network, with that guest's variables
    /// and CAs. This serves for clients that the guest's image lacks.
    pub fn as_guest(&self, session: &str, command: &str) -> Outcome {
        let id = self.run(&format!("paddock show {session} --json")).json()["id"].clone();
        let outer = self.pid_on_host(&format!("store/sessions/{id}/run/process.json"));
        self.run(&format!(
            "ssh {session}@gateway 'cat $SSL_CERT_FILE' >guest.crt; ssh {session}@gateway 'env | sed -n /{}/p' >guest.env
             nsenter -t $(pgrep -P {outer}) -n env $(grep -v GIT_ guest.env) SSL_CERT_FILE=guest.crt {command}",
            paddock_protocol::secret::Binding::MARK,
        ))
    }

    /// Runs a script in a session, through stock OpenSSH.
    pub fn ssh(&self, session: &str, script: &str) -> Outcome {
        self.run(&format!("ssh {session}@gateway {}", quote(script)))
    }

    /// Logs in and opens no channel. `idle.log` says "ended" once the connection has ended.
    pub fn hold_idle_connection(&self, session: &str) {
        let logins = || self.sql("select count(*) from events where detail ->> 'action' = 'login'");
        let before = logins();
        let connect = format!("ssh -N -o ControlPath=none {session}@gateway; echo ended");
        self.background("idle", &format!("sh -c {}", quote(&connect)));
        eventually(logins, |count| *count != before);
        assert!(!self.read("idle.log").contains("ended"));
    }

    pub fn state(&self, session: &str) -> String {
        let session = self.run(&format!("paddock show {session} --json")).json();
        session["state"].as_str().unwrap_or_default().to_owned()
    }

    #[track_caller]
    pub fn wait_for_state(&self, session: &str, state: &str) {
        eventually(|| self.state(session), |seen| seen == state);
    }

    pub fn events(&self, session: &str) -> Vec<Value> {
        let lines = self.run(&format!("paddock audit {session} --json")).ok();
        lines
            .lines()
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}")))
            .collect()
    }

    /// Runs `work`, and returns by how many KiB it raised the memory of the process `pid`, at most.
    pub fn memory_growth(&self, pid: impl Display, work: impl FnOnce()) -> u64 {
        let peak = || -> u64 {
            let found = self.run(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{pid}/status")).ok();
            found.parse().unwrap_or_else(|error| panic!("{error}: {found}"))
        };
        // Otherwise an earlier peak would hide this one.
        self.run(&format!("echo 5 >/proc/{pid}/clear_refs")).ok();
        let before = peak();
        work();
        peak().saturating_sub(before)
    }

    pub fn count_actions(&self, session: &str, action: &str) -> usize {
        self.events(session).iter().filter(|event| event["action"] == action).count()
    }

    /// Waits for an event with these fields, and returns it.
    #[track_caller]
    pub fn event(&self, session: &str, pattern: Value) -> Value {
        let look = || {
            let events = self.events(session);
            let found = events.iter().find(|event| matches(event, &pattern)).cloned();
            found.ok_or_else(|| {
                (
                    pattern.to_string(),
                    events.iter().rev().take(40).map(Value::to_string).collect::<Vec<_>>(),
                )
            })
        };
        eventually(look, Result::is_ok).unwrap_or_default()
    }

    /// Waits until exactly `count` of the session's requests wait for approval, and returns them, oldest first.
    #[track_caller]
    pub fn questions(&self, session: &str, count: usize) -> Vec<Value> {
        let look = || {
            self.run(&format!("paddock approvals {session} --json"))
                .json()
                .as_array()
                .cloned()
                .unwrap_or_default()
        };
        eventually(look, |waiting| waiting.len() == count)
    }

    /// Waits for the session's one question, and runs `paddock` with `answer` and the question's id.
    #[track_caller]
    pub fn answer(&self, session: &str, answer: &str) -> Value {
        self.run(&format!("paddock {answer} {} --json", self.questions(session, 1)[0]["id"])).json()
    }

    /// Starts a small run on the mock's repository.
    pub fn start_run(&self, name: &str, flags: &str) -> Outcome {
        self.run(&format!(
            "paddock run {name} --repo github.com/acme/web --cpus 1 --memory 512M {flags}"
        ))
    }

    /// Rewrites a run's limit in the records of a host whose agent is down, so that no test waits
    /// for a real limit. Returns the limit that the host had been given.
    pub fn change_hosts_limit(&self, session: &str, limit: &str, value: Value) -> Value {
        let file = format!("up/host/sessions/{session}/intent.json");
        let mut intent: Value = serde_json::from_str(&self.read(&file)).expect("an intent is JSON");
        let given = std::mem::replace(&mut intent["record"]["spec"]["run"][limit], value);
        self.write(&file, intent.to_string());
        given
    }

    /// Waits for a run to end with this outcome, and returns its report.
    #[track_caller]
    pub fn report(&self, name: &str, outcome: &str) -> Value {
        let waited = self.run(&format!("timeout 900 paddock wait {name}"));
        let report = self.run(&format!("paddock report {name} --json")).json();
        let log = || self.run(&format!("paddock logs {name} | tail -n 40")).stdout;
        assert!(
            report["outcome"] == outcome && (waited.status == 0) == (outcome == "succeeded"),
            "{report:#}\n{}",
            log()
        );
        report
    }

    pub fn sql(&self, statement: &str) -> String {
        self.run(&format!(
            "psql -h $PADDOCK_DIR/postgres -U paddock postgres -Atc {}",
            quote(statement)
        ))
        .ok()
    }

    /// Calls the API with curl, and returns the status and the body.
    pub fn api(&self, token: &str, method: &str, path: &str, curl_flags: &str) -> (u16, Value) {
        let script = format!(
            r#"curl -sS -X {method} -H "Authorization: Bearer {token}" -w '\n%{{http_code}}' {curl_flags} "$PADDOCK_URL"{}"#,
            quote(path)
        );
        let answer = self.run(&script).ok();
        let (body, status) = answer.rsplit_once('\n').unwrap_or_default();
        (status.parse().unwrap_or(0), serde_json::from_str(body).unwrap_or_default())
    }

    /// Makes a user with a login and an SSH key of their own. Returns their API key, and a prefix
    /// for scripts that act as them, in which the gateway is `NAME-gateway`.
    pub fn add_user(&self, name: &str, team: &str, role: &str) -> (String, String) {
        self.run(&format!("paddock user create {name} --team {team} --role {role}")).ok();
        let token = self.run(&format!("paddock token create test --user {name}")).ok();
        let prefix = format!("export PADDOCK_TOKEN={token};");
        self.run(&format!("{prefix} paddock ssh-config --alias {name}-gateway")).ok();
        (token, prefix)
    }
}
