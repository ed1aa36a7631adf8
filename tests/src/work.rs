//! Driving `paddock work`, on either tier.

use crate::{Outcome, Testbed, quote};

/// The options of the smallest session.
pub const SMALL: &str = "--cpus 1 --memory 512M --disk 2G";

impl Testbed {
    /// Runs a script in a folder of the laptop, which is made if need be.
    pub fn in_folder(&self, folder: &str, script: &str) -> Outcome {
        let identity = "GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=tester";
        self.run(&format!("mkdir -p {folder}; cd {folder}; export {identity}; {script}"))
    }

    /// Runs a script in a session's copy of its folder.
    pub fn in_repo(&self, session: &str, script: &str) -> Outcome {
        self.ssh(session, &format!("set -e; cd /workspace/repo; {script}"))
    }

    /// Runs a command in a folder, on a terminal that [`Self::press`] types into. The screen's output is
    /// in `NAME.log`, which ends with `ended with STATUS`.
    pub fn on_terminal(&self, name: &str, folder: &str, command: &str) {
        self.run(&format!("rm -f {name}.keys {name}.log; mkfifo {name}.keys")).ok();
        let script = format!("stty cols 120 rows 40; cd {folder}; {command}; echo ended with $?");
        let on_pty = format!("script -qc {} /dev/null <>{name}.keys", quote(&script));
        self.background(name, &format!("env SHELL=/bin/bash TERM=xterm-256color {on_pty}"));
    }

    /// `keys` is a format for `printf`.
    pub fn press(&self, name: &str, keys: &str, expected: &str) {
        self.run(&format!("printf {} >{name}.keys", quote(keys))).ok();
        self.wait_for_text(&format!("{name}.log"), expected);
    }

    /// A checkout goes into a session, changes flow under a terminal, and the same command returns to
    /// that terminal after the laptop has gone and `meanwhile` has run.
    pub fn a_day_of_work(&self, meanwhile: &str) {
        self.in_folder(
            "day",
            "git init -qb topic; echo .env >.gitignore; echo 1 >a; git add .; git commit -qm first
             echo SECRET >.env; echo 2 >a; echo new >untracked",
        )
        .ok();
        let work = format!("paddock work {SMALL}");
        self.on_terminal("first", "day", &work);
        self.wait_for_text("first.log", "agent@day");
        self.press(
            "first",
            r"kept=$(ls -A | xargs); echo $(git status -sb) >seen; echo up$((1 + 1))\r",
            "up2",
        );
        self.wait_for_text("day/seen", "## topic M a ?? untracked");
        self.write("day/later", "from the laptop\n");
        self.press("first", r"until cat later; do sleep 0.2; done\r", "from the laptop");

        self.run(&format!("kill -KILL $(cat first.pid); {meanwhile}")).ok();
        self.on_terminal("second", "day", &work);
        self.wait_for_text("second.log", "from the laptop");
        let command = r"echo 3 >a; echo evil >.envrc; echo was $kept\r";
        self.press("second", command, "was .git .gitignore a untracked");
        self.press("second", r"\035", "ended with 0");
        let said = self.read("second.log");
        assert!(said.contains("Received: a") && said.contains("sync day --accept"), "{said}");
        assert_eq!(self.in_folder("day", "cat a; test ! -e .envrc").ok(), "3");
        assert_eq!(self.in_folder("day", "paddock sync day --undo >&2; cat a").ok(), "2");
    }
}
