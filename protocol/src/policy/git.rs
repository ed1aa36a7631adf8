//! Rules on git over HTTP.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    path::{Segments, glob, literal_length, readings},
    request::{Body, Request},
    rule::Rule,
};
use crate::text::quoted;

const MAX_BYTES: usize = 512;
/// Where GitLab's answer to a batch request sends the client.
const GITLAB_LFS: &str = ".git/gitlab-lfs/";

/// Allows fetching a repository, and changing some of its branches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GitRule {
    pub repo: Repo,
    /// Branches, or with `refs/` any refs. `*` stands for anything.
    #[serde(default)]
    pub push: Vec<String>,
    /// The refs that may be deleted, written the same way.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub delete: Vec<String>,
    /// The refs that are pushed or deleted only with a person's approval, written the same way.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ask: Vec<String>,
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

/// `REPO:BRANCH`, or `REPO` for all of its branches.
#[derive(Clone, Debug, PartialEq, Eq, ToSchema)]
#[schema(value_type = String, example = "github.com/acme/web:agent/*")]
pub struct RepoRefs((Repo, String));

impl RepoRefs {
    pub fn new(repo: Repo, pattern: &str) -> Result<Self, String> {
        let host = repo.destination().to_string();
        if !host.contains(['.', ':']) && !repo.path().contains('/') {
            return Err(format!("{repo} names no host. Write one like github.com/{repo}"));
        }
        check_pattern(pattern).map(|()| Self((repo, pattern.trim().to_owned())))
    }

    pub fn repo(&self) -> &Repo {
        &self.0.0
    }

    pub fn pattern(&self) -> &str {
        &self.0.1
    }

    pub fn rule(&self, change: RefChange) -> GitRule {
        let (repo, pattern) = self.0.clone();
        match change {
            RefChange::Push => GitRule { push: vec![pattern], ..GitRule::fetching(repo) },
            RefChange::Delete => GitRule { delete: vec![pattern], ..GitRule::fetching(repo) },
        }
    }
}

impl FromStr for RepoRefs {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The other colons, of a scheme and of a port, come before the repository's path.
        let with_branch = text
            .rsplit_once(':')
            .and_then(|(repo, pattern)| Some(Self::new(repo.parse().ok()?, pattern)));
        with_branch.unwrap_or_else(|| Self::new(text.parse()?, "*"))
    }
}

impl fmt::Display for RepoRefs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            (repo, pattern) if pattern == "*" => repo.fmt(f),
            (repo, pattern) => write!(f, "{repo}:{pattern}"),
        }
    }
}

crate::serde_as_text!(RepoRefs);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefChange {
    /// Creates or moves the ref.
    Push,
    Delete,
}

fn check_pattern(pattern: &str) -> Result<(), String> {
    let trimmed = pattern.trim();
    if (1..=255).contains(&trimmed.len()) && !trimmed.contains(|c: char| c.is_control() || c == ' ')
    {
        return Ok(());
    }
    Err(format!("{} is not a branch. Write one like agent/*", quoted(pattern)))
}

impl GitRule {
    pub fn fetching(repo: Repo) -> Self {
        Self { repo, push: Vec::new(), delete: Vec::new(), ask: Vec::new() }
    }

    pub fn without_changes(&self) -> Self {
        Self::fetching(self.repo.clone())
    }

    pub(super) fn check(&self) -> Result<(), String> {
        self.push
            .iter()
            .chain(&self.delete)
            .chain(&self.ask)
            .try_for_each(|pattern| check_pattern(pattern))
    }

    pub(super) fn matches_repo(&self, request: &Request, git: &GitRequest) -> bool {
        let Repo((destination, pattern)) = &self.repo;
        let fits = |(pattern, part): (&str, &str)| glob(pattern.as_bytes(), part.as_bytes());
        git.is_regular
            && destination.allows(&request.destination, request.port)
            && pattern.split('/').count() == git.path.split('/').count()
            && pattern.split('/').zip(git.path.split('/')).all(fits)
    }

    pub(super) fn patterns(&self, change: RefChange) -> impl Iterator<Item = &str> {
        let patterns = match change {
            RefChange::Push => &self.push,
            RefChange::Delete => &self.delete,
        };
        patterns.iter().map(|pattern| pattern.trim())
    }

    pub(super) fn allows_ref(&self, name: &str, change: RefChange) -> bool {
        narrowest_match(self.patterns(change), name).is_some()
    }
}

/// How much of the ref the narrowest matching pattern spells out. `None` if no pattern matches.
pub(super) fn narrowest_match<'a>(
    patterns: impl Iterator<Item = &'a str>,
    name: &str,
) -> Option<usize> {
    let length = |pattern: &str| {
        let prefix = if pattern.starts_with("refs/") { "" } else { "refs/heads/" };
        let fits = glob(pattern.as_bytes(), name.strip_prefix(prefix)?.as_bytes());
        fits.then(|| prefix.len() + literal_length(pattern))
    };
    let is_plain = name.len() <= MAX_BYTES && !name.contains("..");
    patterns.filter(|_| is_plain).filter_map(length).max()
}

impl fmt::Display for GitRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "git {}", self.repo)
    }
}

/// A request that a git server, or its server for large files, would act on.
#[derive(Clone, Debug, PartialEq)]
pub struct GitRequest {
    /// In lower case, without `.git`.
    pub path: String,
    pub action: GitAction,
    /// The request is exactly as git itself sends it.
    is_regular: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GitAction {
    Fetch,
    /// Asks what a push would replace, and changes nothing.
    ListForPush,
    /// The body starts with the refs to change.
    Push,
    /// Stores or locks large files.
    Upload,
}

impl GitRequest {
    pub fn of(request: &Request) -> Option<Self> {
        Self::recognise(request, &readings(&request.path)?)
    }

    pub(super) fn recognise(request: &Request, [strict, loose]: &[Segments; 2]) -> Option<Self> {
        let text = String::from_utf8_lossy(&loose.join(&b'/')).to_ascii_lowercase();
        let method = request.method.as_str();
        let query = request.query.as_deref();
        let is_post = method == "POST" && query.is_none();
        let (path, action, is_regular) = if let Some(path) = text.strip_suffix("/git-receive-pack")
        {
            (path, GitAction::Push, is_post)
        } else if let Some(path) = text.strip_suffix("/git-upload-pack") {
            (path, GitAction::Fetch, is_post)
        } else if let Some(path) = text.strip_suffix("/info/refs") {
            match query {
                Some("service=git-receive-pack") => {
                    (path, GitAction::ListForPush, request.is_get())
                }
                _ => {
                    let is_smart = query == Some("service=git-upload-pack");
                    (path, GitAction::Fetch, request.is_get() && is_smart)
                }
            }
        } else {
            let (path, call) = text.split_once("/info/lfs/").or(text.split_once(GITLAB_LFS))?;
            // Before each push, Git LFS asks who holds locks.
            let lists_locks = is_post && call == "locks/verify";
            let action = match request.body {
                _ if request.is_get() => GitAction::Fetch,
                Body::Query => GitAction::Fetch,
                Body::Absent | Body::Data if lists_locks => GitAction::ListForPush,
                Body::Absent | Body::Data => GitAction::Upload,
            };
            (path, action, true)
        };
        let path = path.strip_suffix(".git").unwrap_or(path).to_owned();
        Some(Self { path, action, is_regular: is_regular && strict == loose })
    }

    /// `None` if no rule could name the repository, or if a rule would take its name for a pattern.
    pub fn repo(&self, request: &Request) -> Option<Repo> {
        let is_nameable = self.is_regular && !self.path.contains('*');
        format!("{}/{}", request.rule()?, self.path).parse().ok().filter(|_| is_nameable)
    }
}
