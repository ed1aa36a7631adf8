//! Scenarios that run on both tiers.

use std::process::Stdio;

use serde_json::json;

use crate::{Testbed, eventually};

const COUNT_AND_KNOCK: &str = "setsid -f sh -c 'n=0; while :; do n=$((n + 1)); echo $n >count.new; \
    mv count.new count; [ -e knock ] && curl -s -o /dev/null -w \"%{http_code}\\n\" http://denied.test >>knocks; \
    sleep PAUSE; done' </dev/null >/dev/null 2>&1";

impl Testbed {
    /// Saves the example in this language from a page of the manual.
    pub fn save_example(&self, page: &str, language: &str, file: &str) {
        let example = page
            .split(&format!("```{language}\n"))
            .nth(1)
            .and_then(|rest| rest.split("```").next());
        self.write(file, example.unwrap_or_else(|| panic!("there is no example in {language}")));
    }

    /// Runs a script of `tools/browser`, which leaves its screenshots in `target/tmp`.
    pub fn browse(&self, script: &str) {
        let programs = Self::programs();
        let tools = crate::TOOLS;
        self.run(&format!(
            "SCREENSHOTS={}/../tmp/screenshots node {tools}/browser/{script}.js",
            programs.display()
        ))
        .ok();
    }

    /// Logs in with a terminal, which [`Self::type_into`] writes to. The terminal's output is in
    /// `NAME.log`.
    pub fn log_in(&self, name: &str, login: &str) {
        self.run(&format!("rm -f {name}.keys {name}.log; mkfifo {name}.keys")).ok();
        self.background(name, &format!("ssh -tt {login} <>{name}.keys"));
        self.wait_for_text(&format!("{name}.log"), "agent@");
    }

    pub fn type_into(&self, name: &str, line: &str, expected: &str) {
        self.run(&format!("echo {} >{name}.keys", crate::quote(line))).ok();
        self.wait_for_text(&format!("{name}.log"), expected);
    }

    pub fn every_kind_of_copy_keeps(&self, session: &str, file: &str) {
        for (there, back) in [
            ("scp $file $session@gateway:copy", "scp $session@gateway:copy back"),
            ("scp -O $file $session@gateway:copy", "scp -O $session@gateway:copy back"),
            (
                "sftp -b - $session@gateway <<<\"put $file copy\"",
                "sftp -b - $session@gateway <<<'get copy back'",
            ),
            ("paddock cp $file $session:copy", "paddock cp $session:copy back"),
        ] {
            self.run(&format!("file={file} session={session}; {there}; {back}; cmp $file back; rm back; ssh $session@gateway rm copy")).ok();
        }
    }

    /// Endless input to one channel holds up no other, and a slow reader makes the gateway wait
    /// instead of grow.
    pub fn stalled_channels_cost_little(&self, session: &str, file: &str) {
        let server = self.run("cat up/run/server.json").json()["record"]["pid"].clone();
        let shared = format!("-S master {session}@gateway");
        let growth = self.memory_growth(server, || {
            self.run(&format!("ssh -fNM {shared} >/dev/null 2>&1")).ok();
            self.background("stuck", &format!("ssh {shared} 'echo begun; sleep 600' </dev/zero"));
            self.wait_for_text("stuck.log", "begun");
            self.run(&format!(
                "ssh -o RekeyLimit=16M {session}@gateway cat <{file} | (sleep 2; cmp - {file})"
            ))
            .ok();
            assert_eq!(
                self.run(&format!("ssh {shared} echo answers; ssh -O exit {shared}")).ok(),
                "answers"
            );
        });
        assert!(growth < 64 * 1024, "the server grew by {growth} KiB");
    }

    /// A shell keeps its variables and its screen when `interrupt` ends the login.
    pub fn a_terminal_survives(&self, session: &str, interrupt: impl Fn()) {
        let login = format!("{session}@gateway");
        self.log_in("first", &login);
        self.type_into(
            "first",
            "kept=$((6 * 7)); printf '\\033[31mred%s\\033[m\\n' $kept",
            "red42",
        );
        interrupt();
        let attached =
            || self.run(&format!("paddock ps {session} --json")).json()[0]["attached"].clone();
        eventually(attached, |attached| *attached == false);
        self.log_in("second", &login);
        self.wait_for_text("second.log", "\x1b[31mred42");
        self.type_into("second", "echo again$kept; exit", "again42");
        eventually(
            || self.run(&format!("paddock ps {session} --json")).json(),
            |jobs| *jobs == json!([]),
        );
    }

    /// Kills the host agent and then the server, while two sessions count. One of them keeps trying
    /// a denied destination, and a command streams from the other.
    pub fn sessions_ride_out_killed_daemons(&self, [first, second]: [&str; 2]) {
        // Loops that never rest would leave the emulated CPU nothing for the test.
        let pause = if self.is_emulated() { 3.0 } else { 0.2 };
        let count =
            |session| self.ssh(session, "cat count").stdout.trim().parse::<u64>().unwrap_or(0);
        let boot = |session| self.ssh(session, "cut -d ' ' -f 22 /proc/1/stat").ok();
        let sessions = [first, second].map(|session| {
            self.ssh(session, &COUNT_AND_KNOCK.replace("PAUSE", &pause.to_string())).ok();
            (session, boot(session))
        });
        self.ssh(first, "touch knock").ok();
        let all_is_well = || {
            let listed = self.run("paddock ls").ok();
            for (session, started) in &sessions {
                assert!(
                    listed
                        .lines()
                        .any(|line| line.starts_with(session) && line.contains("running")),
                    "{listed}"
                );
                let before = count(session);
                eventually(|| count(session), |now| *now > before);
                assert_eq!(boot(session), *started, "{session} was restarted");
            }
        };
        all_is_well();

        let numbers = format!(
            "n=0; until [ -e enough ]; do n=$((n + 1)); echo $n; sleep {}; done; exit 7",
            pause / 4.0
        );
        let mut stream = self.command(&format!("ssh {second}@gateway '{numbers}' >streamed"));
        let stream = stream.stderr(Stdio::inherit()).spawn();
        let streamed = || self.read("streamed").lines().count();
        self.wait_for_text("streamed", "\n");
        self.kill_host_agent();
        self.wait_until_host_is(false);
        let before = streamed();
        self.restart_host_agent();
        all_is_well();
        eventually(streamed, |lines| *lines > before);
        self.ssh(second, "touch enough").ok();
        let status = stream.and_then(|mut stream| stream.wait()).map(|status| status.code());
        assert_eq!(status.ok(), Some(Some(7)));
        let expected: String = (1..=streamed()).map(|number| format!("{number}\n")).collect();
        assert_eq!(self.read("streamed"), expected, "the stream lost or repeated lines");

        self.signal("server", "KILL");
        self.up();
        self.wait_for_host();
        all_is_well();

        // Every attempt was refused by the proxy, and is in the trail exactly once.
        self.ssh(
            first,
            "rm knock; n=$(cat count); until [ $(cat count) -gt $((n + 1)) ]; do sleep 0.2; done",
        )
        .ok();
        let knocks = self.ssh(first, "cat knocks").ok();
        assert!(knocks.lines().all(|status| status == "403"), "{knocks}");
        let denial = json!({"kind": "connect", "destination": "denied.test", "verdict": "denied"});
        let recorded =
            || self.events(first).iter().filter(|event| crate::matches(event, &denial)).count();
        eventually(recorded, |events| *events == knocks.lines().count());
        assert!(!self.internet_log().contains("denied.test"));
    }

    /// A session that works is never paused, and one whose client has died is.
    pub fn a_job_keeps_a_session_awake_and_a_dead_client_does_not(&self) {
        self.create_session("working", "--idle 3s");
        self.ssh("working", "setsid -f sleep 3600 </dev/null >/dev/null 2>&1").ok();
        self.create_session("left", "--idle 3s");
        // `working` may have paused before its job began. The host's events arrive in order, so any
        // such pause is in the trail once the start of `left` is.
        self.event("left", json!({"action": "started"}));
        let before = self.count_actions("working", "paused");

        self.log_in("client", "left@gateway");
        self.run("kill -KILL $(cat client.pid)").ok();
        self.wait_for_state("left", "paused");
        assert_eq!(self.state("working"), "running");
        assert_eq!(self.count_actions("working", "paused"), before);
    }
}
