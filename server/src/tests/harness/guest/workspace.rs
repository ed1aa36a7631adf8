//! What the server's commands print in a scripted guest. None is run. Each is known by a few of its
//! words, and a command that is not known succeeds in silence.

use paddock_protocol::{
    guest::{Command, Exit, Process, Tool, tool_status},
    run::saved::WORK_REF,
};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Script;

const BASE: &str = "1111111111111111111111111111111111111111";
const WORK_WITH_BASE_TESTS: &str = "2222222222222222222222222222222222222222";

pub struct Workspace {
    /// The name of the script that it follows.
    pub script_name: String,
    pub is_rescue: bool,
    /// `None` for the base commit.
    checked_out: Option<String>,
}

/// Output, and how the process ended. A job that is still at work has no exit.
#[derive(Clone)]
pub struct Effect {
    pub output: String,
    pub exit: Option<Exit>,
}

impl Effect {
    pub fn success(output: impl ToString) -> Self {
        Self::exit(0, output)
    }

    pub fn exit(status: u8, output: impl ToString) -> Self {
        Self { output: output.to_string(), exit: Some(Exit::Code(status)) }
    }
}

impl Workspace {
    pub fn new(script_name: &str) -> Self {
        Self { script_name: script_name.to_owned(), is_rescue: false, checked_out: None }
    }

    /// A run's jobs are named for their phases.
    pub fn job(&self, script: &Script, name: &str) -> Effect {
        match name.rsplit('-').next().unwrap() {
            "clone" => Effect::exit(script.clone_status, "cloning\n"),
            "setup" => Effect::exit(script.setup_status, "setting up\n"),
            "again" => Effect::exit(script.second_setup_status, "setting up again\n"),
            "agent" => Effect {
                output: script.agent_output.to_owned(),
                exit: script.agent_status.map(Exit::Code),
            },
            "check" => {
                let exit = match self.checked_out.as_deref() {
                    None => script.check_on_base,
                    Some(WORK_WITH_BASE_TESTS) => script.check_with_base_tests,
                    Some(_) => script.check,
                };
                Effect { output: "checking\n".to_owned(), exit: Some(exit) }
            }
            _ => Effect { output: String::new(), exit: None },
        }
    }

    pub fn process(&mut self, script: &Script, process: &Process) -> Effect {
        match &process.command {
            Command::Argv(argv) => self.command(script, argv),
            Command::Tool(tool) => answer(tool),
            _ => Effect::success(""),
        }
    }

    fn command(&mut self, script: &Script, argv: &[String]) -> Effect {
        let has_argument = |word: &str| argv.iter().any(|argument| argument == word);
        let mentions = |words: &str| argv.iter().any(|argument| argument.contains(words));
        if argv[0] == "echo" {
            Effect::success(argv[1..].join(" "))
        } else if has_argument("record") {
            Effect::success(format!("base {BASE}\0"))
        } else if has_argument("save") {
            self.save(script)
        } else if mentions("rev-parse HEAD") {
            Effect::success(BASE)
        } else if mentions("^{tree}") {
            Effect::success(&argv[argv.len() - 1])
        } else if mentions("with_files") {
            Effect::success("\n")
        } else if mentions("git fast-import") {
            Effect::success(WORK_WITH_BASE_TESTS)
        } else if mentions("git update-ref") {
            self.checked_out = argv.iter().find(|argument| argument.len() == BASE.len()).cloned();
            Effect::success("")
        } else if mentions("git diff-tree") {
            let entry = |(path, is_deleted)| diff_entry(mentions, path, is_deleted);
            Effect::success(changes(script).map(entry).collect::<String>())
        } else {
            Effect::success("")
        }
    }

    /// Notes, and then a bundle that has only its header.
    fn save(&self, script: &Script) -> Effect {
        if let Some(error) = if self.is_rescue { script.rescue_error } else { script.save_error } {
            return Effect::exit(1, error);
        }
        let notes: String = script.save_notes.iter().map(|note| format!("{note}\0")).collect();
        let changes = Vec::from_iter(changes(script));
        if changes.is_empty() {
            return Effect::success(format!("{notes}\0"));
        }
        let commit = hex::encode(&Sha256::digest(format!("{changes:?}"))[..20]);
        Effect::success(format!("{notes}\0# v2 git bundle\n-{BASE}\n{commit} {WORK_REF}\n\nPACK"))
    }
}

/// Each path, and whether it was deleted.
fn changes(script: &Script) -> impl Iterator<Item = (&'static str, bool)> {
    let edited = script.edited.iter().map(|path| (*path, false));
    edited.chain(script.deleted.iter().map(|path| (*path, true)))
}

/// One file in the output of `git diff-tree`. An edit adds two lines, and every change removes one.
fn diff_entry(has_option: impl Fn(&str) -> bool, path: &str, is_deleted: bool) -> String {
    if has_option("--name-only") {
        format!("{path}\0")
    } else if has_option("--numstat") {
        format!("{}\t1\t{path}\0", if is_deleted { 0 } else { 2 })
    } else if has_option("--patch") {
        format!("diff --git a/{path} b/{path}\n")
    } else if is_deleted {
        format!(":100644 000000 {} {} D\0{path}\0", "a".repeat(40), "0".repeat(40))
    } else {
        format!(":100644 100644 {} {} M\0{path}\0", "a".repeat(40), "b".repeat(40))
    }
}

/// Every path is an empty file, and only the workspace is a folder too.
fn answer(tool: &Tool) -> Effect {
    match tool {
        Tool::Stat { path } => Effect::success(json!({
            "path": path, "kind": "file", "size": 0, "mode": 0o644, "uid": 1000, "gid": 1000,
            "owner": "agent", "group": "agent", "modified_at": "2020-01-01T00:00:00Z",
        })),
        Tool::List { .. } => Effect::success(json!({"items": []})),
        Tool::Usage => Effect::success(json!([0, 0])),
        Tool::Watch { path, .. } if path == "a" => Effect::exit(tool_status::OTHER, "not a folder"),
        Tool::Watch { path, .. } => {
            Effect::success(format!("{}\n", json!({"change": "watching", "path": path})))
        }
        _ => Effect::success(""),
    }
}
