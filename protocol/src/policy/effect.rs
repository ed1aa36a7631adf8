//! Whether what a person has added lets anything through, so that nobody is told so in vain.

use super::{
    Policy,
    decision::{Decision, Denial},
    git::{GitRequest, RefChange, Repo, RepoRefs},
    request::{Body, Request},
    rule::Rule,
    widening::Widening,
};

impl Policy {
    /// Asks a policy that already has the widening about one thing which the widening is for.
    pub fn check_effect(&self, widening: &Widening) -> Result<(), Denial> {
        let in_ceiling = |reason: String| Denial::Ceiling(Box::new(Denial::limited(reason, None)));
        let decision = match widening {
            Widening::Allow(rule) => {
                let (destination, port) = rule.example();
                self.decide(&destination, Some(port))
            }
            Widening::Passthrough(rule) => {
                self.check_effect(&Widening::Allow(rule.clone()))?;
                let (destination, port) = rule.example();
                let obstacle = self.passthrough_obstacle(&destination, port);
                return obstacle.map_or(Ok(()), |obstacle| Err(Denial::limited(obstacle, None)));
            }
            Widening::ForeignCredentials(rule) => {
                self.decide_foreign_credential(&example(rule, "GET", "/", Body::Absent))
            }
            Widening::Requests(rule) => {
                let method = rule.methods.first().map_or("GET".to_owned(), ToString::to_string);
                let path = rule.paths.first().map_or("/".to_owned(), ToString::to_string);
                self.decide_request(&example(&rule.destination, &method, &path, Body::Absent))
            }
            Widening::Fetch(repo) => self.decide_request(&git_call(repo, "upload", Body::Query)),
            Widening::Push(refs) => self.decide_refs(refs, RefChange::Push),
            Widening::Delete(refs) => self.decide_refs(refs, RefChange::Delete),
            Widening::Tool(tool) => {
                let unknown =
                    || Denial::limited(format!("no [[mcp]] rule names {}", tool.url()), None);
                let call =
                    tool.url().example().filter(|call| self.is_mcp(call)).ok_or_else(unknown)?;
                self.decide_request(&call).stricter(self.decide_tool(&call, tool.pattern()))
            }
            Widening::ProviderTool(tool) if self.allows_provider_tool(tool) => return Ok(()),
            Widening::ProviderTool(tool) => {
                return Err(in_ceiling(format!("`provider_tools` does not name {tool}")));
            }
        };
        match decision {
            Decision::Deny(denial) => Err(denial),
            // A ceiling that asks leaves a way through.
            Decision::Allow(_) | Decision::Observe(_) | Decision::Ask(_) => Ok(()),
        }
    }

    /// Decides on a push that no guest has sent.
    pub fn decide_refs(&self, refs: &RepoRefs, change: RefChange) -> Decision {
        let push = git_call(refs.repo(), "receive", Body::Data);
        let of_request = self.decide_request(&push);
        // A ceiling may allow some of the branches that a pattern stands for.
        let (Some(git), false) = (GitRequest::of(&push), refs.pattern().contains('*')) else {
            return of_request;
        };
        let prefix = if refs.pattern().starts_with("refs/") { "" } else { "refs/heads/" };
        let name = format!("{prefix}{}", refs.pattern());
        of_request.stricter(self.decide_ref(&push, &git, &name, change))
    }
}

fn git_call(repo: &Repo, service: &str, body: Body) -> Request {
    example(repo.destination(), "POST", &format!("/{}/git-{service}-pack", repo.path()), body)
}

fn example(rule: &Rule, method: &str, pattern: &str, body: Body) -> Request {
    let (destination, port) = rule.example();
    let path = pattern.replace("**", "*").replace('*', "any");
    Request { destination, port, method: method.to_owned(), path, query: None, body }
}
