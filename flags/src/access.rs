//! What `allow` and `deny` change.

use clap::Args;
use paddock_protocol::{
    api::ChangeAccess,
    policy::{HttpRule, McpTool, Method, ProviderTool, Repo, RepoRefs, Rule, path::PathPattern},
};

#[derive(Args)]
pub struct Allowance {
    /// The destinations, such as example.com, '*.example.org' or db.example.com:5432
    #[arg(value_name = "RULE", required_unless_present_any = ["fetch", "push", "delete", "provider_tool", "tool"])]
    rules: Vec<Rule>,
    /// Do not intercept TLS there, for pinned or client certificates
    #[arg(long, requires = "rules", conflicts_with_all = ["method", "path", "foreign_credentials"])]
    passthrough: bool,
    /// Allow only requests with this method, beside what is already allowed
    #[arg(long, value_name = "METHOD", requires = "rules")]
    method: Vec<Method>,
    /// Allow only requests to this path, such as '/v2/acme/**'
    #[arg(long, value_name = "PATH", requires = "rules")]
    path: Vec<PathPattern>,
    /// Allow only that the session use credentials of its own there, beside a preset or a secret
    #[arg(long, requires = "rules", conflicts_with_all = ["method", "path"])]
    foreign_credentials: bool,
    /// Let the session fetch a repository
    #[arg(long, value_name = "REPO")]
    fetch: Vec<Repo>,
    /// Let the session push to a repository, such as 'github.com/acme/web:agent/*'
    #[arg(long, value_name = "REPO[:BRANCH]")]
    push: Vec<RepoRefs>,
    /// Let the session delete a repository's branches
    #[arg(long, value_name = "REPO[:BRANCH]")]
    delete: Vec<RepoRefs>,
    /// Let a model's provider run a tool for the session, such as web_search
    #[arg(long, value_name = "TOOL")]
    provider_tool: Vec<ProviderTool>,
    /// Let the session call a tool of an MCP server that its policy names, such as
    /// 'https://mcp.example.com/mcp#create_issue'
    #[arg(long, value_name = "URL#TOOL")]
    tool: Vec<McpTool>,
    /// Take back what the same arguments added before
    #[arg(long)]
    undo: bool,
}

impl Allowance {
    pub fn request(self) -> ChangeAccess {
        let mut wanted = ChangeAccess {
            fetch: self.fetch,
            push: self.push,
            delete: self.delete,
            provider_tools: self.provider_tool,
            tools: self.tool,
            undo: self.undo,
            ..ChangeAccess::default()
        };
        let names_requests = !self.method.is_empty() || !self.path.is_empty();
        for rule in self.rules {
            if self.foreign_credentials {
                wanted.foreign_credentials.push(rule);
            } else if names_requests {
                let methods = self.method.clone();
                wanted.requests.push(HttpRule {
                    destination: rule,
                    methods,
                    paths: self.path.clone(),
                    ask: false,
                });
            } else if self.passthrough {
                wanted.passthrough.push(rule);
            } else {
                wanted.allow.push(rule);
            }
        }
        wanted
    }
}

#[derive(Args)]
pub struct Denial {
    /// The destinations, such as example.com, '*.example.org' or 192.0.2.0/24
    #[arg(required = true, value_name = "RULE")]
    rules: Vec<Rule>,
    /// Remove these rules, which `paddock deny` or `--deny` added before
    #[arg(long)]
    undo: bool,
}

impl Denial {
    pub fn request(self) -> ChangeAccess {
        ChangeAccess { deny: self.rules, undo: self.undo, ..ChangeAccess::default() }
    }
}
