//! The least that a person can add to let one refused thing through.

use std::fmt;

use super::{
    git::{Repo, RepoRefs},
    http::HttpRule,
    inference::ProviderTool,
    mcp_names::McpTool,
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
    Tool(Box<McpTool>),
}

/// As the arguments of `paddock allow`. Some arguments come from the guest, so each is safe to
/// paste into a shell.
impl fmt::Display for Widening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words: Vec<String> = match self {
            Self::Allow(rule) => vec![rule.to_string()],
            Self::Passthrough(rule) => vec![rule.to_string(), "--passthrough".to_owned()],
            Self::ForeignCredentials(rule) => {
                vec![rule.to_string(), "--foreign-credentials".to_owned()]
            }
            Self::Requests(HttpRule { destination, methods, paths, .. }) => {
                let methods = methods.iter().flat_map(|method| flag("--method", method));
                let paths = paths.iter().flat_map(|path| flag("--path", path));
                [destination.to_string()].into_iter().chain(methods).chain(paths).collect()
            }
            Self::Fetch(repo) => flag("--fetch", repo).into(),
            Self::Push(refs) => flag("--push", refs).into(),
            Self::Delete(refs) => flag("--delete", refs).into(),
            Self::ProviderTool(tool) => flag("--provider-tool", tool).into(),
            Self::Tool(tool) => flag("--tool", tool).into(),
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
}

fn flag(name: &str, value: &impl ToString) -> [String; 2] {
    [name.to_owned(), value.to_string()]
}
