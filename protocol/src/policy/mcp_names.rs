//! How a policy names MCP servers and their tools.

use std::{fmt, str::FromStr};

use utoipa::ToSchema;

use super::{
    path::PathPattern,
    request::{Body, Request},
    rule::Rule,
};
use crate::text::quoted;

const MAX_TOOL_BYTES: usize = 128;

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

pub(super) fn check_tool_pattern(pattern: &str) -> Result<(), String> {
    match is_tool_name(pattern.trim()) {
        true => Ok(()),
        false => Err(format!("{} is not a tool's name. Write one like search_*", quoted(pattern))),
    }
}

impl McpUrl {
    pub fn destination(&self) -> &Rule {
        &self.0.1
    }

    pub(super) fn path(&self) -> &PathPattern {
        &self.0.2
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
    /// One tool. A guest must not get a wildcard into a rule by asking for one.
    pub(super) fn exactly(url: &McpUrl, tool: &str) -> Option<Self> {
        (is_tool_name(tool) && !tool.contains('*')).then(|| Self((url.clone(), tool.to_owned())))
    }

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
