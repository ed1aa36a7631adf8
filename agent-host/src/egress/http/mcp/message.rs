//! Reads what a client sends to an MCP server. Servers differ in how they read JSON: which of two equal keys counts,
//! whether a key's case does, and which escapes they undo. So a message passes only in the one plain spelling.

use paddock_protocol::{policy::is_tool_name, text::quoted};
use serde_json::value::RawValue;

use crate::egress::http::json::{self, Member};

const MAX_BATCH: usize = 64;
const MAX_DEPTH: usize = 32;
const ENVELOPE_KEYS: &[&str] = &["jsonrpc", "id", "method", "params", "result", "error"];
const CALL_KEYS: &[&str] =
    &["name", "arguments", "_meta", "task", "inputResponses", "requestState"];
pub const LIST: &str = "tools/list";
const CALL: &str = "tools/call";
/// The specification's other methods. A method of a server's own could do what a tool does.
#[rustfmt::skip]
const OTHER_METHODS: &[&str] = &[
    "completion/complete", "initialize", "logging/setLevel", "ping", "prompts/get", "prompts/list", "resources/list",
    "resources/read", "resources/subscribe", "resources/templates/list", "resources/unsubscribe", "server/discover",
    "subscriptions/listen", "tasks/cancel", "tasks/get", "tasks/list", "tasks/result", "tasks/update", LIST,
];

#[derive(Debug)]
pub struct Message<'a> {
    pub id: Option<&'a RawValue>,
    /// `None` for a response to a request of the server's.
    pub method: Option<String>,
    pub call: Option<Call<'a>>,
}

#[derive(Debug)]
pub struct Call<'a> {
    pub tool: String,
    arguments: Option<&'a RawValue>,
}

/// The messages of a request's body. More than one are a batch.
pub fn read(body: &[u8]) -> Result<Vec<Message<'_>>, String> {
    let whole: &RawValue = serde_json::from_slice(body).map_err(unreadable)?;
    let items = match whole.get().starts_with('[') {
        true => json::items(whole).map_err(unreadable)?,
        false => vec![whole],
    };
    if !(1..=MAX_BATCH).contains(&items.len()) {
        return Err(format!("a batch holds 1 to {MAX_BATCH} messages"));
    }
    items.into_iter().map(read_one).collect()
}

fn read_one(message: &RawValue) -> Result<Message<'_>, String> {
    let members = plain_members(message, ENVELOPE_KEYS)?;
    let has = |name: &str| members.iter().any(|member| member.name == name);
    let id = json::find(&members, "id");
    if has("method") == (has("result") || has("error")) || (has("params") && !has("method")) {
        return Err("a message is either a request or a response".to_owned());
    } else if !has("method") {
        return Ok(Message { id, method: None, call: None });
    }
    let method = string(&members, "method")?;
    let is_notification = method.strip_prefix("notifications/").is_some_and(|name| {
        !has("id") && name.bytes().all(|byte| byte.is_ascii_alphabetic() || b"/_".contains(&byte))
    });
    let call = match method.as_str() {
        CALL => Some(read_call(json::find(&members, "params").ok_or("a call has no `params`")?)?),
        other if is_notification || OTHER_METHODS.contains(&other) => None,
        other => return Err(format!("{} is not a method of MCP", quoted(other))),
    };
    Ok(Message { id, method: Some(method), call })
}

fn read_call(params: &RawValue) -> Result<Call<'_>, String> {
    let members = plain_members(params, CALL_KEYS)?;
    let tool = string(&members, "name")?;
    match is_tool_name(&tool) {
        true => Ok(Call { tool, arguments: json::find(&members, "arguments") }),
        false => Err(format!("{} is not a tool's name", quoted(&tool))),
    }
}

/// The members of an object whose keys are all among `known`, each once and written just so.
fn plain_members<'a>(object: &'a RawValue, known: &[&str]) -> Result<Vec<Member<'a>>, String> {
    let members = json::members(object).map_err(unreadable)?;
    let mut keys = members.iter().map(|member| member.written.get());
    match keys.find(|key| !known.contains(&&key[1..key.len() - 1])) {
        Some(key) => Err(format!(
            "the key {} is not one of {}",
            quoted(key.trim_matches('"')),
            known.join(", ")
        )),
        None => Ok(members),
    }
}

fn string(members: &[Member<'_>], name: &str) -> Result<String, String> {
    let text = json::find(members, name).and_then(|value| json::short_string(value, 1024));
    text.ok_or_else(|| format!("`{name}` is not a short string"))
}

/// The parser's own words could quote a megabyte.
fn unreadable(error: serde_json::Error) -> String {
    format!("it is not plain JSON in UTF-8: {}", quoted(&error.to_string()))
}

impl Call<'_> {
    pub fn argument_bytes(&self) -> usize {
        self.arguments.map_or(0, |arguments| arguments.get().len())
    }

    /// The arguments in the one form that every spelling of them has. A person reads this form, and a yes is for it.
    pub fn canonical_arguments(&self) -> Result<String, String> {
        self.arguments.map_or(Ok("{}".to_owned()), |arguments| canonical(arguments, 0))
    }
}

fn canonical(value: &RawValue, depth: usize) -> Result<String, String> {
    if depth > MAX_DEPTH {
        return Err(format!("its arguments are nested more than {MAX_DEPTH} deep"));
    }
    let inner = |value: &RawValue| canonical(value, depth + 1);
    Ok(match value.get().as_bytes().first() {
        Some(b'{') => {
            let mut members = json::members(value).map_err(unreadable)?;
            members.sort_by(|a, b| a.name.cmp(&b.name));
            let pairs = members
                .iter()
                .map(|it| Ok(format!("{}: {}", inner(it.written)?, inner(it.value)?)));
            format!("{{{}}}", pairs.collect::<Result<Vec<_>, String>>()?.join(", "))
        }
        Some(b'[') => {
            let items = json::items(value).map_err(unreadable)?.into_iter().map(inner);
            format!("[{}]", items.collect::<Result<Vec<_>, _>>()?.join(", "))
        }
        Some(b'"') => {
            let text: String = serde_json::from_str(value.get()).map_err(unreadable)?;
            serde_json::Value::from(text).to_string().chars().map(visible).collect()
        }
        // A number stays as it is written, since two numbers can be the same float.
        _ => value.get().to_owned(),
    })
}

/// Spells out a character that a reader would not see.
fn visible(character: char) -> String {
    if character.is_ascii_graphic() || character.escape_debug().len() == 1 {
        return character.to_string();
    }
    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tools(body: &str) -> Result<Vec<String>, String> {
        Ok(read(body.as_bytes())?.into_iter().filter_map(|it| Some(it.call?.tool)).collect())
    }

    fn arguments(json: &str) -> Result<String, String> {
        let body =
            format!(r#"{{"method":"tools/call","params":{{"name":"a","arguments":{json}}}}}"#);
        read(body.as_bytes())?.remove(0).call.unwrap().canonical_arguments()
    }

    #[test]
    fn every_call_is_found_however_its_strings_are_escaped() {
        let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools\/c\u0061ll","params":{"name":"\u0061","_meta":{}}}"#;
        assert_eq!(tools(call).unwrap(), ["a"]);
        let batch = format!(r#" [{{"method":"ping"}}, {call}, {{"id":2,"result":{{}}}}, {call}] "#);
        assert_eq!(tools(&batch).unwrap(), ["a", "a"]);
        assert_eq!(tools(r#"{"method":"notifications/roots/list_changed"}"#).unwrap(), [""; 0]);
    }

    #[test]
    fn whatever_a_server_could_read_in_another_way_is_refused() {
        for body in [
            r#"{"method":"ping","method":"tools/call","params":{"name":"a"}}"#,
            r#"{"method":"ping","Method":"tools/call","params":{"name":"a"}}"#,
            r#"{"METHOD":"tools/call","result":{},"params":{"name":"a"}}"#,
            r#"{"\u006dethod":"tools/call","params":{"name":"a"}}"#,
            r#"{"method":"tools/call","params":{"name":"a"},"paramſ":{"name":"b"}}"#,
            r#"{"method":"tools/call","params":{"name":"a","name":"b"}}"#,
            r#"{"method":"tools/call","params":{"name":"a","Name":"b"}}"#,
            r#"{"method":"tools/call","params":{"name":"a","name\u0000":"b"}}"#,
            r#"{"method":"tools/call","params":{"name":"a","__proto__":{"name":"b"}}}"#,
            r#"{"method":"tools/call","params":{"name":"a\u0000b"}}"#,
            r#"{"method":"tools/call","params":{"name":"a "}}"#,
            r#"{"method":"tools/call","params":{"name":"а"}}"#,
            r#"{"method":"tools/call","params":{"name":["a"]}}"#,
            r#"{"method":"tools/call","params":["a",{}]}"#,
            r#"{"method":"tools/call","params":"{\"name\":\"a\"}"}"#,
            r#"{"method":"Tools/Call","params":{"name":"a"}}"#,
            r#"{"method":["tools/call"],"params":{"name":"a"}}"#,
            r#"{"method":"notifications/../tools/call","params":{"name":"a"}}"#,
            r#"{"method":"delete_all"}"#,
            r#"{"method":null,"result":1}"#,
            r#"{"method":"ping"}{"method":"tools/call","params":{"name":"a"}}"#,
            r#"{"method":"ping"/*,"method":"tools/call"*/}"#,
            r#"[[{"method":"tools/call","params":{"name":"a"}}]]"#,
            r#""{\"method\":\"tools/call\"}""#,
            "\u{feff}{\"method\":\"ping\"}",
            "[]",
        ] {
            assert!(tools(body).is_err(), "{body}");
        }
        assert!(read(b"{\"method\":\"ping\",\"params\":\"\xff\"}").is_err());
    }

    #[test]
    fn arguments_have_one_form_in_which_nothing_hides() {
        let shown = r#"{"a": [1.0, 9007199254740993], "b": "é \u202e\udb40\udc41\n\"'"}"#;
        for spelling in [
            shown,
            "{\"b\":\"\\u00e9 \u{202e}\u{e0041}\\n\\\"'\",\"\\u0061\":[1.0 ,9007199254740993]}",
        ] {
            assert_eq!(arguments(spelling).unwrap(), shown);
        }
        assert!(arguments(r#"{"a":{"path":"/tmp","path":"/"}}"#).is_err());
        assert!(arguments(&("[".repeat(1000) + &"]".repeat(1000))).is_err());
    }
}
