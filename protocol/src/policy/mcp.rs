//! Rules on the tools of MCP servers, and the decisions on calls to those tools.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Policy,
    decision::{Decision, Denial},
    mcp_names::{McpTool, McpUrl, check_tool_pattern},
    path::{Segments, glob, literal_length, readings},
    request::{Body, Request},
    widening::Widening,
};
use crate::text::quoted;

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

    pub(super) fn widening(&self, tool: &str) -> Option<Widening> {
        McpTool::exactly(&self.url, tool).map(Box::new).map(Widening::Tool)
    }

    /// Whether any server could take the request for one to this rule's address.
    fn covers(&self, request: &Request, path: Option<&[Segments; 2]>) -> bool {
        self.url.destination().allows(&request.destination, request.port)
            && self.url.path().may_match(path)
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
        if is_transport && path.is_some_and(|path| self.url.path().matches(path)) {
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

/// Some servers find a tool whatever the case and the separators of its name.
fn folded(name: &str) -> Vec<u8> {
    name.bytes()
        .filter(|byte| !b"_- .".contains(byte))
        .map(|byte| byte.to_ascii_lowercase())
        .collect()
}
