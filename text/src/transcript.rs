//! Reads what agents print as JSON Lines. The four formats are told apart by their shapes, and a
//! line of any other shape is shown as it is.

use serde::Serialize;
use serde_json::Value;

const MAX_LINE_BYTES: usize = 4 << 20;
const SHOWN_CHARACTERS: usize = 300;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", content = "text", rename_all = "snake_case")]
pub enum Entry {
    Said(String),
    Tool(String),
    ToolResult(String),
    Error(String),
    Plain(String),
}

#[derive(Default)]
pub struct Reader {
    line: String,
    /// Gemini says things a few words at a time.
    partial_message: String,
    is_raw: bool,
}

impl Reader {
    /// With `is_raw`, every line is shown as it is.
    pub fn new(is_raw: bool) -> Self {
        Self { is_raw, ..Self::default() }
    }

    pub fn feed(&mut self, text: &str) -> Vec<Entry> {
        let mut entries = Vec::new();
        for piece in text.split_inclusive('\n') {
            self.line.push_str(piece);
            if piece.ends_with('\n') || self.line.len() > MAX_LINE_BYTES {
                self.flush_line(&mut entries);
            }
        }
        entries
    }

    pub fn finish(&mut self) -> Vec<Entry> {
        let mut entries = Vec::new();
        if !self.line.is_empty() {
            self.flush_line(&mut entries);
        }
        self.flush_message(&mut entries);
        entries
    }

    fn flush_line(&mut self, entries: &mut Vec<Entry>) {
        let line = std::mem::take(&mut self.line);
        let event =
            if self.is_raw { Value::Null } else { serde_json::from_str(&line).unwrap_or_default() };
        if event["type"] == "message"
            && event["role"] == "assistant"
            && self.partial_message.len() < MAX_LINE_BYTES
        {
            return self.partial_message.push_str(event["content"].as_str().unwrap_or_default());
        }
        self.flush_message(entries);
        entries.extend(
            parse_event(&event).unwrap_or_else(|| {
                vec![Entry::Plain(line.trim_end_matches(['\r', '\n']).to_owned())]
            }),
        );
    }

    fn flush_message(&mut self, entries: &mut Vec<Entry>) {
        entries.extend(
            (!self.partial_message.is_empty())
                .then(|| Entry::Said(std::mem::take(&mut self.partial_message))),
        );
    }
}

pub fn entries(text: &str) -> Vec<Entry> {
    let mut reader = Reader::default();
    [reader.feed(text), reader.finish()].concat()
}

/// Whether the agent's last word on its whole task is an error. Gemini CLI exits with 0 after some errors.
pub fn ends_in_failure(text: &str) -> bool {
    let events = text.lines().rev().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut events = events.skip_while(|event| event["type"] != "result");
    events.next().is_some_and(|end| end["is_error"] == true || end["status"] == "error")
        || events.next().is_some_and(|event| gives_up_on_loop(&event))
}

/// Gemini CLI drops its task when it finds itself in a loop, and then reports success.
pub(crate) fn gives_up_on_loop(event: &Value) -> bool {
    event["type"] == "error"
        && event["message"].as_str().is_some_and(|it| it.starts_with("Loop detected"))
}

fn parse_event(event: &Value) -> Option<Vec<Entry>> {
    let item = &event["item"];
    let part = &event["part"];
    let said = |text: &Value| Entry::Said(text.as_str().unwrap_or_default().to_owned());
    Some(match (event["type"].as_str()?, item["type"].as_str()) {
        // Claude Code.
        ("assistant" | "user", _) => {
            let blocks = event["message"]["content"].as_array().into_iter().flatten();
            let entry = |block: &Value| match block["type"].as_str()? {
                "text" if event["type"] == "assistant" => Some(said(&block["text"])),
                "tool_use" => Some(tool(&block["name"], &block["input"])),
                "tool_result" => Some(Entry::ToolResult(summarise(&block["content"]))),
                _ => None,
            };
            blocks.filter_map(entry).collect()
        }
        ("result", _) if event["is_error"] == true => {
            // An agent that was interrupted has no result.
            vec![Entry::Error(summarise(event.get("result").unwrap_or(&event["subtype"])))]
        }
        ("system", _) if event["subtype"] == "api_retry" => vec![Entry::Error(retry(event))],
        // Codex.
        ("item.completed", Some("agent_message")) => vec![said(&item["text"])],
        ("item.started", Some("command_execution")) => {
            vec![Entry::Tool(summarise(&item["command"]))]
        }
        ("item.completed", Some("command_execution")) => {
            vec![Entry::ToolResult(summarise(&item["aggregated_output"]))]
        }
        ("item.completed", Some("file_change")) => vec![tool(&item["type"], &item["changes"][0])],
        ("item.completed", Some("error")) => vec![Entry::Error(summarise(item))],
        // OpenCode.
        ("text", _) if part.is_object() => vec![said(&part["text"])],
        ("tool_use", _) if part.is_object() => vec![
            tool(&part["tool"], &part["state"]["input"]),
            Entry::ToolResult(summarise(&part["state"]["output"])),
        ],
        // Gemini CLI.
        ("tool_use", _) => vec![tool(&event["tool_name"], &event["parameters"])],
        ("tool_result", _) => {
            vec![Entry::ToolResult(summarise(event.get("output").unwrap_or(&event["status"])))]
        }
        ("error" | "turn.failed" | "result", _)
            if event["type"] == "error" || event.get("error").is_some() =>
        {
            vec![Entry::Error(summarise(event.get("error").unwrap_or(event)))]
        }
        (kind, _) if is_bookkeeping(kind) => Vec::new(),
        _ => return None,
    })
}

fn is_bookkeeping(kind: &str) -> bool {
    ["system", "result", "init", "message", "rate_limit_event", "tool_progress"].contains(&kind)
        || ["item.", "turn.", "thread.", "step_"].iter().any(|start| kind.starts_with(start))
}

fn retry(event: &Value) -> String {
    let status = event["error_status"].as_u64().map(|status| format!(" ({status})"));
    let seconds = event["retry_delay_ms"].as_f64().unwrap_or_default() / 1000.0;
    format!(
        "{}{}. Trying again in {} s",
        summarise(&event["error"]),
        status.unwrap_or_default(),
        seconds.ceil()
    )
}

fn tool(name: &Value, input: &Value) -> Entry {
    Entry::Tool(format!("{}: {}", name.as_str().unwrap_or("tool"), summarise(input)))
}

/// The gist of a value, on one line.
pub(crate) fn summarise(value: &Value) -> String {
    let places = [
        "",
        "/command",
        "/file_path",
        "/filePath",
        "/path",
        "/pattern",
        "/message",
        "/data/message",
        "/0/text",
    ];
    let gist = places.iter().find_map(|place| value.pointer(place)?.as_str());
    let text = gist.map_or_else(|| value.to_string(), |text| text.trim().replace('\n', " ⏎ "));
    let cut = text.char_indices().nth(SHOWN_CHARACTERS);
    cut.map_or_else(|| text.clone(), |(end, _)| format!("{}…", &text[..end]))
}

impl std::fmt::Display for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Said(text) | Self::Plain(text) => f.write_str(text),
            Self::Tool(text) => write!(f, "→ {text}"),
            Self::ToolResult(text) => write!(f, "  ← {text}"),
            Self::Error(text) => write!(f, "error: {text}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agents_own_retries_are_shown() {
        let printed = r#"{"type":"system","subtype":"init"}
{"type":"system","subtype":"api_retry","attempt":2,"retry_delay_ms":1184,"error_status":529,"error":"overloaded"}
{"type":"error","message":"Reconnecting... 1/5 (stream disconnected before completion: Overloaded)"}"#;
        let shown = [
            "error: overloaded (529). Trying again in 2 s",
            "error: Reconnecting... 1/5 (stream disconnected before completion: Overloaded)",
        ];
        assert_eq!(Vec::from_iter(entries(printed).iter().map(Entry::to_string)), shown);
    }

    #[test]
    fn only_the_last_result_says_whether_the_agent_failed() {
        let failed = r#"{"type":"result","status":"error"}"#;
        let finished = r#"{"type":"result","is_error":false}"#;
        assert!(ends_in_failure(&format!("{finished}\n{failed}\nBye\n")));
        assert!(!ends_in_failure(&format!("{failed}\n{finished}\n")));
        assert!(!ends_in_failure(r#"{"type":"error","message":"Reconnecting"}"#));
        let gave_up = r#"{"type":"error","severity":"warning","message":"Loop detected, stopping execution"}"#;
        assert!(ends_in_failure(&format!("{gave_up}\n{finished}\n")));
    }
}
