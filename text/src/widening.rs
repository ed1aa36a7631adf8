//! How to allow something in a template's file.

use paddock_protocol::policy::{HttpRule, Widening};

/// A template's build is gone by the time that anyone reads its log, so its file must change.
pub fn template_key(widening: &Widening) -> String {
    let text = |value: &dyn ToString| toml::Value::from(value.to_string());
    let in_policy = |line: String| format!("policy = \"NAME\", of a policy with {line}");
    match widening {
        Widening::Allow(rule) => format!("allow = [{}]", text(rule)),
        Widening::Passthrough(rule) => format!("passthrough = [{}]", text(rule)),
        Widening::Push(refs) => format!("push = [{}]", text(refs)),
        Widening::Fetch(repo) => in_policy(format!("git = [{{ repo = {} }}]", text(repo))),
        Widening::Requests(HttpRule { destination, methods, paths, .. }) => {
            let methods =
                toml::Value::from(Vec::from_iter(methods.iter().map(|method| text(method))));
            let paths = toml::Value::from(Vec::from_iter(paths.iter().map(|path| text(path))));
            let destination = text(destination);
            format!(
                "requests = [{{ destination = {destination}, methods = {methods}, paths = {paths} }}]"
            )
        }
        Widening::ForeignCredentials(_) => in_policy("foreign_credentials = true".to_owned()),
        Widening::Tool(_) => in_policy("an [[mcp]] rule that names the tool".to_owned()),
        Widening::Delete(_) => in_policy("a [[git]] rule that has `delete`".to_owned()),
        Widening::ProviderTool(tool) => in_policy(format!("provider_tools = [{}]", text(tool))),
    }
}
