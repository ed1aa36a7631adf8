//! Tells coding agents that their key is the session's placeholder, before a person first starts one.
//!
//! On a first start, these agents ask how to sign in, and Claude Code exits unless it can reach its maker's
//! sign-in host. With the answers in their settings, they open at their prompts, and need no more egress.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::process::CommandExt,
    path::Path,
    process::Stdio,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::secret::Binding;
use serde_json::{Map, Value, json};

use crate::{account::Account, atomic_file, program};

const MAX_SETTINGS_BYTES: u64 = 16 << 20;
/// Claude Code knows a key by this many of its last characters.
const KEY_END_LENGTH: usize = 20;

type Settings = Map<String, Value>;

struct Agent {
    /// The variable that holds the agent's key.
    key: &'static str,
    /// The agent's settings, under the user's home.
    file: &'static str,
    /// Adds the answers that are missing. `None` if the settings have another shape than is known.
    answer: fn(&mut Settings, &str) -> Option<()>,
    /// Tells the agent not to ask whether a folder is trusted, since the session is the sandbox.
    trust: Option<(&'static str, &'static str)>,
}

const AGENTS: [Agent; 3] = [
    Agent {
        key: "ANTHROPIC_API_KEY",
        file: ".claude.json",
        answer: answer_claude,
        trust: Some(("CLAUDE_CODE_SANDBOXED", "1")),
    },
    Agent { key: "OPENAI_API_KEY", file: ".codex/auth.json", answer: answer_codex, trust: None },
    Agent {
        key: "GEMINI_API_KEY",
        file: ".gemini/settings.json",
        answer: answer_gemini,
        trust: Some(("GEMINI_CLI_TRUST_WORKSPACE", "true")),
    },
];

/// Each user and placeholder that has been dealt with since the boot.
static ONBOARDED: Mutex<BTreeSet<(u32, String)>> = Mutex::new(BTreeSet::new());

/// Prepares for a process that will have the variables `env`, and returns more variables for that process.
pub fn prepare(
    account: &Account,
    env: &BTreeMap<String, String>,
) -> Vec<(&'static str, &'static str)> {
    let mut onboarded = ONBOARDED.lock().unwrap_or_else(PoisonError::into_inner);
    let mut variables = Vec::new();
    for agent in &AGENTS {
        let Some(key) = env.get(agent.key).filter(|key| key.contains(Binding::MARK)) else {
            continue;
        };
        variables.extend(agent.trust);
        if onboarded.insert((account.uid.as_raw(), format!("{}={key}", agent.key))) {
            // The files are the user's, so a process of that user writes them. A failure stops no command.
            let _ = program::command()
                .args(["onboard", agent.key, key, &account.home])
                .uid(account.uid.as_raw())
                .gid(account.gid.as_raw())
                .stdin(Stdio::null())
                .status();
        }
    }
    variables
}

/// A file that is a link, or that is not plain JSON, is the user's own and is left alone.
pub fn run(variable: &str, key: &str, home: &Path) -> Result<()> {
    let agent = AGENTS.iter().find(|agent| agent.key == variable).context("no such agent")?;
    let path = home.join(agent.file);
    let old: Settings = match path.symlink_metadata() {
        Ok(file) => {
            ensure!(file.is_file() && file.len() < MAX_SETTINGS_BYTES, "not a file of settings");
            serde_json::from_str(atomic_file::read(&path)?.trim_start_matches('\u{feff}'))?
        }
        Err(_) => Settings::new(),
    };
    let mut new = old.clone();
    (agent.answer)(&mut new, key).context("the settings have an unknown shape")?;
    if new != old {
        atomic_file::replace(path, serde_json::to_vec_pretty(&new)?, 0o600)?;
    }
    Ok(())
}

fn answer_claude(settings: &mut Settings, key: &str) -> Option<()> {
    settings.insert("hasCompletedOnboarding".to_owned(), true.into());
    let end = json!(key.get(key.len().saturating_sub(KEY_END_LENGTH)..)?);
    let responses = section(settings, "customApiKeyResponses")?;
    let approved = responses.entry("approved").or_insert(json!([])).as_array_mut()?;
    if !approved.contains(&end) {
        approved.push(end);
    }
    Some(())
}

/// A login of the user's own stays. An earlier placeholder, as in a snapshot, is replaced.
fn answer_codex(login: &mut Settings, key: &str) -> Option<()> {
    let old_key = login.get("OPENAI_API_KEY").and_then(Value::as_str);
    if login.is_empty() || old_key.is_some_and(|old| old.contains(Binding::MARK)) {
        login.insert("auth_mode".to_owned(), "apikey".into());
        login.insert("OPENAI_API_KEY".to_owned(), key.into());
    }
    Some(())
}

fn answer_gemini(settings: &mut Settings, _key: &str) -> Option<()> {
    let auth = section(section(settings, "security")?, "auth")?;
    auth.entry("selectedType").or_insert("gemini-api-key".into());
    Some(())
}

fn section<'a>(settings: &'a mut Settings, name: &str) -> Option<&'a mut Settings> {
    settings.entry(name).or_insert(json!({})).as_object_mut()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const KEY: &str = "sk-paddockplaceholder01234567890123456789";

    /// The agent's file after onboarding, in a home where that file held `before`.
    fn onboard(agent: &Agent, before: &str) -> String {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join(agent.file);
        atomic_file::replace(&path, before, 0o600).unwrap();
        let _ = run(agent.key, KEY, home.path());
        fs::read_to_string(path).unwrap()
    }

    #[test]
    fn answers_are_added_to_the_settings_that_are_there() {
        let before = r#"{"theme": "light", "customApiKeyResponses": {"approved": ["own"]}}"#;
        let after: Value = serde_json::from_str(&onboard(&AGENTS[0], before)).unwrap();
        let responses = json!({"approved": ["own", "01234567890123456789"]});
        let expected = json!({"theme": "light", "hasCompletedOnboarding": true, "customApiKeyResponses": responses});
        assert_eq!(after, expected);
        assert!(onboard(&AGENTS[1], r#"{"OPENAI_API_KEY": "paddockplaceholder0"}"#).contains(KEY));
    }

    #[test]
    fn a_users_own_login_and_a_file_that_is_not_understood_are_left_alone() {
        for (agent, before) in [
            (&AGENTS[0], r#"{"customApiKeyResponses": 1}"#),
            (&AGENTS[1], r#"{"OPENAI_API_KEY": null, "tokens": {}}"#),
            (&AGENTS[2], r#"{"security": {"auth": {"selectedType": "vertex-ai"}}}"#),
            (&AGENTS[2], "// A comment\n{}"),
        ] {
            assert_eq!(onboard(agent, before), before);
        }
    }
}
