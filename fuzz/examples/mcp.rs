//! A body that the proxy lets through names the same tools to a lenient server: one that takes the last of two
//! equal keys, in any case. The input is also spliced into a call, so that the fuzzer need not find the envelope.
#![no_main]

use paddock_agent_host::egress::http::mcp::message::read;
use serde_json::Value;

fn lenient<'a>(object: &'a Value, key: &str) -> Option<&'a Value> {
    let mut members = object.as_object()?.iter().rev();
    members.find(|(name, _)| name.to_uppercase() == key.to_uppercase()).map(|(_, value)| value)
}

fn check(body: &[u8]) {
    let Ok(messages) = read(body) else { return };
    // The proxy takes nesting and numbers that a tree of values does not.
    let Ok(tree) = serde_json::from_slice::<Value>(body) else { return };
    let trees = tree.as_array().cloned().unwrap_or(vec![tree]);
    assert_eq!(trees.len(), messages.len());
    for (tree, message) in trees.iter().zip(&messages) {
        let method = lenient(tree, "method").and_then(Value::as_str).unwrap_or_default();
        let params =
            lenient(tree, "params").filter(|_| method.trim().eq_ignore_ascii_case("tools/call"));
        let tool = params.and_then(|params| lenient(params, "name")?.as_str());
        assert_eq!(tool, message.call.as_ref().map(|call| call.tool.as_str()));
        let shown = message.call.as_ref().and_then(|call| call.canonical_arguments().ok());
        let sent =
            params.and_then(|params| lenient(params, "arguments")).filter(|it| !it.is_null());
        if let Some((shown, sent)) = shown.zip(sent) {
            assert_eq!(serde_json::from_str::<Value>(&shown).ok().as_ref(), Some(sent));
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    for (before, after) in [
        (r#"{"method":"tools/call","params":{"name":"a"},"#, "}"),
        (r#"[{"method":"tools/call","params":{"name":"a","#, "}}]"),
        (r#"{"method":"tools/call","params":{"name":"a","arguments":"#, "}}"),
    ] {
        check(&[before.as_bytes(), bytes, after.as_bytes()].concat());
    }
});
