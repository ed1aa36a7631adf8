//! Leaves the tools that a session may not call out of a server's answer to `tools/list`. That only spares an agent
//! a refusal: each call is decided whatever was listed.

use serde_json::value::RawValue;

use crate::egress::http::json;

/// `None` if the text stays as it is.
pub fn filter(text: &str, is_kept: &impl Fn(&str) -> bool) -> Option<String> {
    let whole: &RawValue = serde_json::from_str(text).ok()?;
    let Ok(batch) = json::items(whole) else { return filter_one(whole, is_kept) };
    let filtered = batch.iter().map(|it| filter_one(it, is_kept).unwrap_or_else(|| it.to_string()));
    Some(format!("[{}]", Vec::from_iter(filtered).join(",")))
}

fn filter_one(message: &RawValue, is_kept: &impl Fn(&str) -> bool) -> Option<String> {
    let tools = json::items(member(member(message, "result")?, "tools")?).ok()?;
    let name = |tool: &RawValue| json::short_string(member(tool, "name")?, 1024);
    let kept = tools.iter().filter(|tool| name(tool).is_some_and(|name| is_kept(&name)));
    let kept = Vec::from_iter(kept.map(|tool| tool.get()));
    json::set(message.get(), "result/tools", Some(&format!("[{}]", kept.join(",")))).ok()
}

fn member<'a>(object: &'a RawValue, name: &str) -> Option<&'a RawValue> {
    json::find(&json::members(object).ok()?, name)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_list_of_tools_changes() {
        let filtered = |text: Value| {
            filter(&text.to_string(), &|name| name == "a")
                .map(|it| serde_json::from_str::<Value>(&it).unwrap())
        };
        let list = |tools: Value| json!({"id": 1, "result": {"tools": tools, "nextCursor": "x"}});
        let all = list(json!([{"name": "a", "title": "A"}, {"name": "b"}, {}]));
        let left = list(json!([{"name": "a", "title": "A"}]));
        assert_eq!(filtered(all.clone()), Some(left.clone()));
        assert_eq!(filtered(json!([all, {"id": 2}])), Some(json!([left, {"id": 2}])));
        assert_eq!(filtered(json!({"id": 1, "result": {"content": []}})), None);
    }
}
