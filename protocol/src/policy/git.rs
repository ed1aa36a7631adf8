//! Rules on git over HTTP.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Policy, Request, Rule, Verdict,
    path::{Segments, glob},
};
use crate::text::quoted;

const MAX_BYTES: usize = 512;

/// Allows fetching a repository, and pushing some of its branches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GitRule {
    pub repo: Repo,
    /// Branches, or with `refs/` any refs. `*` stands for anything.
    #[serde(default)]
    pub push: Vec<String>,
}

/// `HOST/PATH`, in any case and with or without `.git`. `*` stands for anything within a segment.
#[derive(Clone, Debug, PartialEq, Eq, ToSchema)]
#[schema(value_type = String, example = "github.com/acme/web")]
pub struct Repo((Rule, String));

impl Repo {
    pub fn destination(&self) -> &Rule {
        &self.0.0
    }

    pub fn path(&self) -> &str {
        &self.0.1
    }
}

impl FromStr for Repo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            || format!("{} is not a repository. Write one like github.com/acme/web", quoted(text));
        let lower = text.trim().to_ascii_lowercase();
        let rest = lower
            .trim_start_matches("https://")
            .trim_start_matches("http://")
            .trim_end_matches('/');
        let (host, path) =
            rest.strip_suffix(".git").unwrap_or(rest).split_once('/').ok_or_else(invalid)?;
        let is_plain = |part: &str| {
            !matches!(part, "" | "." | "..")
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-~*".contains(&byte))
        };
        if path.len() > MAX_BYTES || !path.split('/').all(is_plain) {
            return Err(invalid());
        }
        Ok(Self((host.parse().map_err(|_| invalid())?, path.to_owned())))
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.0.0, self.0.1)
    }
}

crate::serde_as_text!(Repo);

impl fmt::Display for GitRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "git {}", self.repo)
    }
}

/// A request that a git server would act on.
#[derive(Clone, Debug, PartialEq)]
pub struct GitRequest {
    /// In lower case, without `.git`.
    pub path: String,
    /// It asks to push, or it is the push.
    pub writes: bool,
    /// Its body starts with the refs to update.
    pub is_push: bool,
    /// It is exactly as git itself sends it.
    is_regular: bool,
}

impl GitRequest {
    pub fn of(request: &Request) -> Option<Self> {
        Self::recognise(request, &super::path::readings(&request.path)?)
    }

    pub(super) fn recognise(request: &Request, [strict, loose]: &[Segments; 2]) -> Option<Self> {
        let text = String::from_utf8_lossy(&loose.join(&b'/')).to_ascii_lowercase();
        let suffixes = ["/info/refs", "/git-upload-pack", "/git-receive-pack"];
        let (path, suffix) =
            suffixes.into_iter().find_map(|suffix| Some((text.strip_suffix(suffix)?, suffix)))?;
        let (writes, is_regular) = match (request.method.as_str(), suffix, request.query.as_deref())
        {
            ("GET", "/info/refs", Some("service=git-upload-pack"))
            | ("POST", "/git-upload-pack", None) => (false, true),
            ("GET", "/info/refs", Some("service=git-receive-pack"))
            | ("POST", "/git-receive-pack", None) => (true, true),
            _ => (false, false),
        };
        let path = path.strip_suffix(".git").unwrap_or(path).to_owned();
        Some(Self {
            path,
            writes,
            is_push: suffix == "/git-receive-pack",
            is_regular: is_regular && strict == loose,
        })
    }
}

impl GitRule {
    pub(super) fn allows(&self, request: &Request, git: &GitRequest) -> bool {
        let (Repo((destination, pattern)), path) = (&self.repo, &git.path);
        let fits = |(pattern, part): (&str, &str)| glob(pattern.as_bytes(), part.as_bytes());
        git.is_regular
            && !(git.writes && self.push.is_empty())
            && destination.allows(&request.destination, request.port)
            && pattern.split('/').count() == path.split('/').count()
            && pattern.split('/').zip(path.split('/')).all(fits)
    }
}

impl Policy {
    /// The patterns of the refs that may be pushed.
    pub fn pushable<'a>(
        &'a self,
        request: &'a Request,
        git: &'a GitRequest,
    ) -> impl Iterator<Item = &'a str> {
        self.git
            .iter()
            .filter(|rule| rule.allows(request, git))
            .flat_map(|rule| &rule.push)
            .map(|pattern| pattern.trim())
    }

    pub fn decide_ref(&self, request: &Request, git: &GitRequest, name: &str) -> Verdict {
        let fits = |pattern: &str| {
            let name = if pattern.starts_with("refs/") {
                Some(name)
            } else {
                name.strip_prefix("refs/heads/")
            };
            name.is_some_and(|name| glob(pattern.as_bytes(), name.as_bytes()))
        };
        let above = self.ceiling.as_ref().map(|ceiling| ceiling.decide_ref(request, git, name));
        if above == Some(Verdict::Denied) || !self.has_git_rules(&request.destination) {
            return above.unwrap_or(Verdict::Allowed);
        }
        let is_sound = name.len() <= MAX_BYTES && !name.contains("..");
        if is_sound && self.pushable(request, git).any(fits) {
            Verdict::Allowed
        } else {
            self.refusal()
        }
    }
}
