//! The least that a person can add to let one refused thing through.

use std::fmt;

use super::{
    git::{Repo, RepoRefs},
    http::HttpRule,
    inference::ProviderTool,
    path::readings,
    request::Request,
    rule::Rule,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Widening {
    Allow(Rule),
    Passthrough(Rule),
    ForeignCredentials(Rule),
    Requests(HttpRule),
    Fetch(Repo),
    Push(RepoRefs),
    Delete(RepoRefs),
    ProviderTool(ProviderTool),
}

/// As the arguments of `paddock allow`. Some come from the guest, so each is safe to paste into a shell.
impl fmt::Display for Widening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words: Vec<String> = match self {
            Self::Allow(rule) => vec![rule.to_string()],
            Self::Passthrough(rule) => vec![rule.to_string(), "--passthrough".to_owned()],
            Self::ForeignCredentials(rule) => {
                vec![rule.to_string(), "--foreign-credentials".to_owned()]
            }
            Self::Requests(HttpRule { destination, methods, paths }) => {
                let methods = methods.iter().flat_map(|method| flag("--method", method));
                let paths = paths.iter().flat_map(|path| flag("--path", path));
                [destination.to_string()].into_iter().chain(methods).chain(paths).collect()
            }
            Self::Fetch(repo) => flag("--fetch", repo).into(),
            Self::Push(refs) => flag("--push", refs).into(),
            Self::Delete(refs) => flag("--delete", refs).into(),
            Self::ProviderTool(tool) => flag("--provider-tool", tool).into(),
        };
        let words: Vec<String> = words.iter().map(|word| crate::text::shell_word(word)).collect();
        f.write_str(&words.join(" "))
    }
}

impl Widening {
    /// Allows this method at this path, and no other.
    pub fn for_request(request: &Request) -> Option<Self> {
        HttpRule::for_request(request, &readings(&request.path)?).map(Self::Requests)
    }

    pub fn command(&self, session: &str) -> String {
        format!("paddock allow {session} {self}")
    }

    /// A template's build is gone by the time that anyone reads its log, so its file must change.
    pub fn template_key(&self) -> String {
        let text = |value: &dyn ToString| toml::Value::from(value.to_string());
        let in_policy = |line: String| format!("policy = \"NAME\", of a policy with {line}");
        match self {
            Self::Allow(rule) => format!("allow = [{}]", text(rule)),
            Self::Passthrough(rule) => format!("passthrough = [{}]", text(rule)),
            Self::Push(refs) => format!("push = [{}]", text(refs)),
            Self::Fetch(repo) => in_policy(format!("git = [{{ repo = {} }}]", text(repo))),
            Self::Requests(HttpRule { destination, methods, paths }) => {
                let methods = toml::Value::from(Vec::from_iter(methods.iter().map(|it| text(it))));
                let paths = toml::Value::from(Vec::from_iter(paths.iter().map(|it| text(it))));
                let destination = text(destination);
                format!(
                    "requests = [{{ destination = {destination}, methods = {methods}, paths = {paths} }}]"
                )
            }
            Self::ForeignCredentials(_) => in_policy("foreign_credentials = true".to_owned()),
            Self::Delete(_) => in_policy("a [[git]] rule that has `delete`".to_owned()),
            Self::ProviderTool(tool) => in_policy(format!("provider_tools = [{}]", text(tool))),
        }
    }
}

fn flag(name: &str, value: &impl ToString) -> [String; 2] {
    [name.to_owned(), value.to_string()]
}
