//! Rules on single requests.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Destination, GitRequest, Policy, Rule, Verdict,
    path::{PathPattern, readings},
};
use crate::text::quoted;

/// Allows a destination, for matching requests only.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpRule {
    pub destination: Rule,
    /// Any, if there are none. `GET` takes in `HEAD`.
    #[serde(default)]
    pub methods: Vec<Method>,
    /// Any, if there are none.
    #[serde(default)]
    pub paths: Vec<PathPattern>,
}

#[derive(Clone, Debug, PartialEq, Eq, ToSchema)]
#[schema(example = "GET")]
pub struct Method(String);

const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS QUERY PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT PURGE";

impl FromStr for Method {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let method = text.trim().to_ascii_uppercase();
        match METHODS.split(' ').any(|known| known == method) {
            true => Ok(Self(method)),
            false => Err(format!("{} is not a method. Use one of {METHODS}", quoted(text))),
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::serde_as_text!(Method);

impl fmt::Display for HttpRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http {}", self.destination)?;
        self.methods.iter().try_for_each(|method| write!(f, " {method}"))?;
        self.paths.iter().take(3).try_for_each(|path| write!(f, " {path}"))?;
        f.write_str(if self.paths.len() > 3 { " …" } else { "" })
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub destination: Destination,
    pub port: u16,
    pub method: String,
    pub path: String,
    pub query: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ruling {
    pub verdict: Verdict,
    pub rule: Option<String>,
    /// Set if git rules decided. A push must then have each of its refs decided too.
    pub git: Option<GitRequest>,
}

impl Policy {
    pub fn decide_request(&self, request: &Request) -> Ruling {
        let own = self.decide_request_by_itself(request);
        match self.ceiling.as_ref().map(|ceiling| ceiling.decide_request(request)) {
            Some(above) if above.verdict == Verdict::Denied => above,
            Some(above) => Ruling { git: own.git.or(above.git), ..own },
            None => own,
        }
    }

    fn decide_request_by_itself(&self, request: &Request) -> Ruling {
        let Request { destination, port, method, path, .. } = request;
        let connection = self.decide(destination, Some(*port));
        if connection.verdict == Verdict::Denied || !self.restricts_by_itself(destination) {
            return Ruling {
                verdict: connection.verdict,
                rule: connection.rule.map(Rule::to_string),
                git: None,
            };
        }
        let ruling = |rule: Option<String>, git| Ruling {
            verdict: if rule.is_some() { Verdict::Allowed } else { self.refusal() },
            rule,
            git,
        };
        let Some(path) = readings(path) else { return ruling(None, None) };

        // No HTTP rule, however wide, is a way around the branches of a git rule.

        let git = GitRequest::recognise(request, &path).filter(|_| self.has_git_rules(destination));
        if let Some(git) = git {
            let rule = self.git.iter().find(|rule| rule.allows(request, &git));
            return ruling(rule.map(ToString::to_string), Some(git));
        }
        let fits =
            |allowed: &Method| allowed.0 == *method || (allowed.0 == "GET" && method == "HEAD");
        let rule = self.http.iter().find(|rule| {
            rule.destination.allows(destination, *port)
                && (rule.methods.is_empty() || rule.methods.iter().any(fits))
                && (rule.paths.is_empty()
                    || rule.paths.iter().any(|pattern| pattern.matches(&path)))
        });
        ruling(rule.map(ToString::to_string), None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: &str = r#"
        allow = ["*.test", "api.test:8443"]
        deny = ["no.test"]
        http = [
            { destination = "api.test", methods = ["get"], paths = ["/v2/**"] },
            { destination = "no.test" },
            { destination = "git.test" },
        ]
        git = [{ repo = "https://Git.test/Acme/web.git", push = ["agent/*"] }, { repo = "git.test/docs/*" }]
    "#;

    fn request(line: &str) -> Request {
        let (method, url) = line.split_once(' ').unwrap();
        let url: url::Url = format!("https://{url}").parse().unwrap();
        Request {
            destination: url.host_str().unwrap().parse().unwrap(),
            port: url.port_or_known_default().unwrap(),
            method: method.to_owned(),
            path: url.path().to_owned(),
            query: url.query().map(str::to_owned),
        }
    }

    #[test]
    fn only_matching_requests_reach_a_destination_that_has_a_rule() {
        let policy: Policy = toml::from_str(POLICY).unwrap();
        for (line, is_allowed) in [
            ("GET api.test/v2/x?a=/b", true),
            ("HEAD api.test/v2", true),
            ("POST other.test/anything", true),
            ("GET git.test/acme/web/issues", true),
            ("GET git.test/ACME/Web/info/refs?service=git-upload-pack", true),
            ("POST git.test/acme/web.git/git-receive-pack", true),
            ("POST git.test/docs/any/git-upload-pack", true),
            ("POST api.test/v2/x", false),
            ("GET api.test/v1/x", false),
            ("GET api.test:8443/v2/x", false),
            ("GET no.test/", false),
            ("POST git.test/acme/other/git-upload-pack", false),
            ("POST git.test/docs/any/git-receive-pack", false),
            ("POST git.test/acme/other%2Fgit-receive-pack", false),
            ("PUT git.test/acme/web/git-receive-pack", false),
        ] {
            assert_eq!(
                policy.decide_request(&request(line)).verdict == Verdict::Allowed,
                is_allowed,
                "{line}"
            );
        }
    }

    #[test]
    fn nothing_passes_a_ceiling_however_wide_the_policy_under_it() {
        let ceiling: Policy = toml::from_str(POLICY).unwrap();
        let wide = "mode = 'observe'\nallow = ['*.test']\nreverse_forwarding = true";
        for below in [
            wide,
            &format!(
                "{wide}\nhttp = [{{ destination = 'api.test' }}]\ngit = [{{ repo = 'git.test/*/*', push = ['*'] }}]"
            ),
        ] {
            let policy = toml::from_str::<Policy>(below).unwrap().under(ceiling.clone());
            let passes = |line| policy.decide_request(&request(line)).verdict != Verdict::Denied;
            assert!(
                passes("GET api.test/v2/x")
                    && passes("POST other.test/")
                    && !policy.reverse_forwarding
            );
            assert!(
                ![
                    "POST api.test/v2/x",
                    "GET no.test/",
                    "GET example.com/",
                    "POST git.test/docs/a/git-receive-pack"
                ]
                .into_iter()
                .any(passes)
            );
            let push = request("POST git.test/acme/web/git-receive-pack");
            let git = policy.decide_request(&push).git.unwrap();
            let verdicts = ["refs/heads/agent/x", "refs/heads/main"]
                .map(|name| policy.decide_ref(&push, &git, name));
            assert_eq!(verdicts, [Verdict::Allowed, Verdict::Denied]);
        }
    }

    #[test]
    fn a_push_goes_only_to_the_listed_branches() {
        let (policy, push): (Policy, _) =
            (toml::from_str(POLICY).unwrap(), request("POST git.test/acme/web/git-receive-pack"));
        let git = policy.decide_request(&push).git.unwrap();
        for (name, is_allowed) in [
            ("refs/heads/agent/x/y", true),
            ("refs/heads/main", false),
            ("refs/tags/agent/x", false),
            ("refs/heads/agent/../main", false),
            ("agent/x", false),
        ] {
            assert_eq!(
                policy.decide_ref(&push, &git, name) == Verdict::Allowed,
                is_allowed,
                "{name}"
            );
        }
    }
}
