//! The flags that say where a run's task comes from, and where its work goes.

use clap::Args;
use paddock_protocol::api::StartRun;

#[derive(Args)]
pub struct Delivery {
    /// Take the task from this issue. Any --prompt comes after the issue's text
    #[arg(long, value_name = "URL")]
    issue: Option<String>,
    /// Take the issue although its author cannot write to the repository. The refusal gives the digest
    #[arg(long, value_name = "DIGEST")]
    accept_issue: Option<String>,
    /// Start from this existing branch, and have a pull request move it forward. Never the default branch
    #[arg(long, value_name = "BRANCH")]
    branch: Option<String>,
    /// Open a pull request if the run succeeds, and a draft if it needs review
    #[arg(long, overrides_with = "no_pr")]
    pr: bool,
    /// Open no pull request, whatever paddock.toml says
    #[arg(long)]
    no_pr: bool,
    /// Keep the files that match, such as 'coverage/**' or '*.png', for `paddock artifacts`
    #[arg(long, value_name = "GLOB")]
    artifact: Vec<String>,
}

impl Delivery {
    /// The flags win over what the request has, and add to its lists.
    pub fn apply(self, request: &mut StartRun) {
        request.issue = self.issue.or(request.issue.take());
        request.accept_issue = self.accept_issue;
        request.branch = self.branch.or(request.branch.take());
        request.pr = self.pr || (request.pr && !self.no_pr);
        request.artifacts.extend(self.artifact);
    }
}
