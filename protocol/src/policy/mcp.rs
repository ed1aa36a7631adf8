//! Rules on the tools of MCP servers, and the decisions on calls to those tools.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Policy,
    decision::{Decision, Denial},
    path::{PathPattern, Segments, glob, literal_length, readings},
    request::{Body, Request},
    rule::Rule,
    widening::Widening,
};
use crate::text::quoted;

const MAX_TOOL_BYTES: usize = 128;

/// Allows an MCP server, for these tools only. In a tool's name, `*` stands for anything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct McpRule {
    pub url: McpUrl,
    #[serde(default)]
    pub tools: Vec<String>,
    /// Tools whose every call a person must approve.
    #[serde(default)]
    pub ask: Vec<String>,
    /// Beats `tools` and `ask`.
    #[serde(default)]
    pub deny: Vec<String>,
}

/// The address that an MCP client is given, for Streamable HTTP or for SSE.
#[derive(Clone, Debug, PartialEq, Eq, ToSchema)]
#[schema(value_type = String, example = "https://mcp.example.com/mcp")]
pub struct McpUrl((url::Url, Rule, PathPattern));

/// `URL#TOOL`.
#[derive(Clone, Debug, PartialEq, Eq, ToSchema)]
#[schema(value_type = String, example = "https://mcp.example.com/mcp#create_issue")]
pub struct McpTool((McpUrl, String));

/// Whether every server reads this name of a tool as it is written.
pub fn is_tool_name(name: &str) -> bool {
    (1..=MAX_TOOL_BYTES).contains(&name.len())
        && name.trim() == name
        && name.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

fn check_tool_pattern(pattern: &str) -> Result<(), String> {
    match is_tool_name(pattern.trim()) {
        true => Ok(()),
        false => Err(format!("{} is not a tool's name. Write one like search_*", quoted(pattern))),
    }
}

impl McpUrl {
    pub fn destination(&self) -> &Rule {
        &self.0.1
    }

    /// A request that carries a message to the server.
    pub(super) fn example(&self) -> Option<Request> {
        Request::to_url("POST", &self.0.0, Body::Data)
    }
}

impl FromStr for McpUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let mut url = url::Url::parse(text.trim()).ok()?;
            // Like any rule, this one does not look at the query.
            url.set_query(None);
            url.set_fragment(None);
            let is_plain = ["https", "http"].contains(&url.scheme())
                && url.username().is_empty()
                && url.password().is_none()
                && !url.as_str().contains('*');
            let destination = Request::to_url("POST", &url, Body::Data)?.rule()?;
            let path = url.path().parse().ok()?;
            is_plain.then_some(Self((url, destination, path)))
        };
        parse().ok_or_else(|| {
            "an MCP server's `url` starts with https:// or http://, and has no login or wildcard. Write one like https://mcp.example.com/mcp"
                .to_owned()
        })
    }
}

impl fmt::Display for McpUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}

crate::serde_as_text!(McpUrl);

impl McpTool {
    pub fn url(&self) -> &McpUrl {
        &self.0.0
    }

    pub fn pattern(&self) -> &str {
        &self.0.1
    }
}

impl FromStr for McpTool {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (url, tool) = text
            .split_once('#')
            .ok_or("write a tool like https://mcp.example.com/mcp#create_issue")?;
        check_tool_pattern(tool)?;
        Ok(Self((url.parse()?, tool.trim().to_owned())))
    }
}

impl fmt::Display for McpTool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", self.url(), self.pattern())
    }
}

crate::serde_as_text!(McpTool);

impl McpRule {
    pub(super) fn patterns(&self) -> impl Iterator<Item = &String> {
        self.tools.iter().chain(&self.ask).chain(&self.deny)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if self.tools.is_empty() && self.ask.is_empty() {
            return Err(format!(
                "{} has no `tools`. To allow all, write tools = [\"*\"]",
                self.url
            ));
        }
        self.patterns().try_for_each(|pattern| check_tool_pattern(pattern))
    }

    /// Whether any server could take the request for one to this rule's address.
    fn covers(&self, request: &Request, path: Option<&[Segments; 2]>) -> bool {
        let McpUrl((_, destination, pattern)) = &self.url;
        destination.allows(&request.destination, request.port) && pattern.may_match(path)
    }

    /// The decision on a request that the rule covers, before its messages have been read.
    pub(super) fn decide_request(
        &self,
        request: &Request,
        path: Option<&[Segments; 2]>,
    ) -> Decision {
        let is_transport = match request.method.as_str() {
            "POST" => true,
            "GET" | "DELETE" | "HEAD" | "OPTIONS" => request.body == Body::Absent,
            _ => false,
        };
        if is_transport && path.is_some_and(|path| self.url.0.2.matches(path)) {
            return Decision::Allow(Some(self.to_string()));
        }
        let reason =
            format!("{} takes only MCP, by Streamable HTTP or SSE, at that very path", self.url);
        Decision::Deny(Denial::limited(reason, None))
    }
}

impl fmt::Display for McpRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mcp {}", self.url)
    }
}

impl Policy {
    /// Whether the request goes to an MCP server that a rule names, so that each of its calls must be decided.
    pub fn is_mcp(&self, request: &Request) -> bool {
        self.layers().any(|layer| {
            !layer.mcp.is_empty()
                && layer.own_mcp_rule(request, readings(&request.path).as_ref()).is_some()
        })
    }

    pub(super) fn own_mcp_rule(
        &self,
        request: &Request,
        path: Option<&[Segments; 2]>,
    ) -> Option<&McpRule> {
        self.mcp.iter().find(|rule| rule.covers(request, path))
    }

    /// Decides on one call in a request that [`Self::decide_request`] has not refused.
    pub fn decide_tool(&self, request: &Request, tool: &str) -> Decision {
        let path = readings(&request.path);
        self.decide_by_layers(&|layer| layer.decide_own_tool(request, path.as_ref(), tool))
    }

    fn decide_own_tool(
        &self,
        request: &Request,
        path: Option<&[Segments; 2]>,
        tool: &str,
    ) -> Decision {
        let rules = || self.mcp.iter().filter(|rule| rule.covers(request, path));
        let Some(first) = rules().next() else { return Decision::Allow(None) };
        let is_named = |pattern: &str| glob(pattern.trim().as_bytes(), tool.as_bytes());
        let may_be_named = |pattern: &&String| glob(&folded(pattern), &folded(tool));
        if let Some(pattern) = rules().flat_map(|rule| &rule.deny).find(may_be_named) {
            let reason =
                format!("the rule deny = {} of {} forbids the tool", pattern.trim(), first.url);
            return Decision::Deny(Denial::limited(reason, None));
        }
        let is_granted = (self.grants.tools.iter()).any(|granted| {
            rules().any(|rule| rule.url == *granted.url()) && is_named(granted.pattern())
        });
        let allowing = rules().flat_map(|rule| &rule.tools).filter(|pattern| is_named(pattern));
        let allowed = allowing.map(|pattern| literal_length(pattern)).max();
        let asking = rules().flat_map(|rule| &rule.ask).filter(may_be_named);
        let asked = asking.map(|pattern| literal_length(pattern)).max();
        if is_granted || allowed > asked {
            Decision::Allow(Some(first.to_string()))
        } else if asked.is_some() {
            Decision::Ask(first.to_string())
        } else {
            let reason = format!("no [[mcp]] rule allows the tool {}", quoted(tool));
            self.refuse(Denial::limited(reason, first.widening(tool)))
        }
    }
}

impl McpRule {
    /// A guest must not get a wildcard into a rule by asking for one.
    pub(super) fn widening(&self, tool: &str) -> Option<Widening> {
        (is_tool_name(tool) && !tool.contains('*'))
            .then(|| Widening::Tool(Box::new(McpTool((self.url.clone(), tool.to_owned())))))
    }
}

/// Some servers find a tool whatever the case and the separators of its name.
fn folded(name: &str) -> Vec<u8> {
    name.bytes()
        .filter(|byte| !b"_- .".contains(byte))
        .map(|byte| byte.to_ascii_lowercase())
        .collect()
}
