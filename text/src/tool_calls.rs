//! An agent's calls to its tools, as its JSON Lines tell of them, and whether the agent is going round in a loop.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::transcript::{gives_up_on_loop, summarise};

/// How often one call must fail, with nothing new tried in between, to be a loop.
const LOOP_LENGTH: usize = 5;

/// Describes a call that the agent keeps making, and that keeps failing. An agent that edits between two
/// runs of a failing test is trying something new, and so is in no loop.
pub fn find_loop(transcript: &str) -> Option<String> {
    let events = transcript.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let events = Vec::from_iter(events);
    if events.iter().any(gives_up_on_loop) {
        return Some("the agent found itself in a loop, and gave up".to_owned());
    }
    let mut seen = HashSet::new();
    let mut failures = HashMap::new();
    for (input, has_failed) in calls(&events) {
        // A model words its description of the same command anew each time.
        let key = input.get("command").unwrap_or(&input).to_string();
        if seen.insert(key.clone()) {
            failures.clear();
        }
        let count: &mut usize = failures.entry(key).or_default();
        *count = if has_failed { *count + 1 } else { 0 };
        if *count >= LOOP_LENGTH {
            let call = summarise(&input);
            return Some(format!(
                "`{call}` failed {count} times, with nothing new tried in between"
            ));
        }
    }
    None
}

/// Each finished call's input, and whether the call failed.
fn calls(events: &[Value]) -> Vec<(Value, bool)> {
    let mut begun = HashMap::new();
    let mut calls = Vec::new();
    for event in events {
        let item = &event["item"];
        let state = &event["part"]["state"];
        let is_nonzero = |status: &Value| status.as_i64().is_some_and(|status| status != 0);
        match event["type"].as_str().unwrap_or_default() {
            // Claude Code.
            "assistant" | "user" => {
                for block in event["message"]["content"].as_array().into_iter().flatten() {
                    if block["type"] == "tool_use" {
                        begun.insert(block["id"].to_string(), block["input"].clone());
                    } else if let Some(input) = begun.remove(&block["tool_use_id"].to_string()) {
                        calls.push((input, block["is_error"] == true));
                    }
                }
            }
            // Codex. It does not show what an edit has changed, so each edit counts as new.
            "item.completed" if item["type"] == "file_change" => calls.push((item.clone(), false)),
            "item.completed" if item["type"] == "command_execution" => {
                calls.push((item["command"].clone(), is_nonzero(&item["exit_code"])));
            }
            // OpenCode.
            "tool_use" if state.is_object() => {
                let has_failed =
                    state["status"] == "error" || is_nonzero(&state["metadata"]["exit"]);
                calls.push((state["input"].clone(), has_failed));
            }
            // Gemini CLI.
            "tool_use" => {
                _ = begun.insert(event["tool_id"].to_string(), event["parameters"].clone())
            }
            // It gives no command's exit status, so every command counts as failed.
            "tool_result" => {
                calls.extend(begun.remove(&event["tool_id"].to_string()).map(|input| {
                    let has_failed = event["status"] == "error" || input.get("command").is_some();
                    (input, has_failed)
                }))
            }
            _ => {}
        }
    }
    calls
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// One call in each agent's format.
    fn formats(command: &str, status: u8) -> [String; 4] {
        let input = json!({"command": command});
        let message = |kind, block| json!({"type": kind, "message": {"content": [block]}});
        [
            vec![
                message("assistant", json!({"type": "tool_use", "id": "a", "input": input})),
                message("user", json!({"type": "tool_result", "tool_use_id": "a", "is_error": status != 0})),
            ],
            vec![json!({"type": "item.completed", "item": {"type": "command_execution", "command": command, "exit_code": status}})],
            vec![json!({"type": "tool_use", "part": {"state": {"input": input, "metadata": {"exit": status}}}})],
            vec![
                json!({"type": "tool_use", "tool_id": "a", "parameters": input}),
                json!({"type": "tool_result", "tool_id": "a", "status": "success"}),
            ],
        ]
        .map(|events| events.iter().map(|event| format!("{event}\n")).collect())
    }

    #[test]
    fn a_failing_call_is_a_loop_only_while_nothing_new_is_tried() {
        for agent in 0..4 {
            let call = |command: &str, status| formats(command, status)[agent].clone();
            let round = call("make test", 2) + &call("cat log", 0);
            assert_eq!(find_loop(&round.repeat(LOOP_LENGTH - 1)), None);
            assert!(find_loop(&round.repeat(LOOP_LENGTH + 1)).is_some());
            let with_edits = (0..20).map(|edit| call(&format!("edit {edit}"), 0) + &round);
            assert_eq!(find_loop(&with_edits.collect::<String>()), None);
        }
        let [claude, ..] = formats("git status", 0);
        assert_eq!(find_loop(&claude.repeat(20)), None);
        let [claude, ..] = formats("make test", 2);
        assert!(
            find_loop(&claude.repeat(LOOP_LENGTH))
                .unwrap()
                .starts_with("`make test` failed 5 times")
        );
    }
}
