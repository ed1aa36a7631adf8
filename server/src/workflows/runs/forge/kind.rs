//! All that differs between the forges' APIs.

use reqwest::Method;
use serde_json::{Value, json};
use url::Url;

/// The most folders that a self-hosted GitLab is looked for under.
const MAX_SUBPATH_DEPTH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    GitHub,
    GitLab,
    /// Forgejo has the same API.
    Gitea,
}

/// One reading of a repository's address.
#[derive(Clone, Debug)]
pub struct Location {
    pub kind: Kind,
    /// The forge's own address, with any subpath.
    pub site: String,
    /// The repository's owner or groups, and its name.
    pub path: String,
}

pub struct Pull {
    pub number: Option<u64>,
    pub address: String,
    pub title: String,
    pub body: String,
    pub state: PullState,
    pub is_draft: bool,
    /// The commit at the tip of its branch.
    pub head: String,
    /// GitHub's name for it in GraphQL.
    pub node_id: String,
}

/// What a pull request is to say.
pub struct Description {
    pub title: String,
    pub body: String,
    pub is_draft: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Author {
    pub name: String,
    pub id: i64,
}

/// A string field, which is empty if the forge has left it out. Postgres could not store a NUL.
pub fn text(field: &Value) -> String {
    field.as_str().unwrap_or_default().replace('\0', "")
}

/// The items of a list field.
pub fn items(field: &Value) -> impl Iterator<Item = &Value> {
    field.as_array().into_iter().flatten()
}

#[derive(Clone, Copy, PartialEq)]
pub enum PullState {
    Open,
    Closed,
    Merged,
}

impl Location {
    /// Every reading that the address allows. Those of the forge that the `secret` is named for come first.
    pub fn candidates(repo: &Url, secret: &str) -> Vec<Self> {
        let path = repo.path().trim_matches('/');
        let segments = Vec::from_iter(path.strip_suffix(".git").unwrap_or(path).split('/'));
        let Some(deepest) = segments.len().checked_sub(2) else { return Vec::new() };
        let origin = repo.origin().ascii_serialization();
        let at = |kind, depth: usize| Self {
            kind,
            site: [&[origin.as_str()], &segments[..depth]].concat().join("/"),
            path: segments[depth..].join("/"),
        };
        let mut candidates = match repo.authority() {
            "github.com" => return vec![at(Kind::GitHub, 0)],
            "gitlab.com" => return vec![at(Kind::GitLab, 0)],
            _ => vec![at(Kind::Gitea, deepest)],
        };
        candidates
            .extend((0..=deepest.min(MAX_SUBPATH_DEPTH)).map(|depth| at(Kind::GitLab, depth)));
        candidates.extend((deepest == 0).then(|| at(Kind::GitHub, 0)));
        candidates.sort_by_key(|it| it.kind.secret() != secret);
        candidates
    }

    /// The repository's address for people and for git.
    pub fn address(&self) -> String {
        format!("{}/{}", self.site, self.path)
    }

    /// The repository's address in the API.
    pub fn api(&self) -> String {
        let Self { kind, site, path } = self;
        match kind {
            Kind::GitHub if site == "https://github.com" || site.ends_with(".ghe.com") => {
                format!("{}/repos/{path}", site.replacen("://", "://api.", 1))
            }
            Kind::GitHub => format!("{site}/api/v3/repos/{path}"),
            Kind::GitLab => format!("{site}/api/v4/projects/{}", path.replace('/', "%2F")),
            Kind::Gitea => format!("{site}/api/v1/repos/{path}"),
        }
    }

    /// The address of GitHub's GraphQL API.
    pub fn graphql(&self) -> String {
        let api = self.api();
        let root = api.strip_suffix(&format!("/repos/{}", self.path)).unwrap_or(&api);
        format!("{}/graphql", root.strip_suffix("/v3").unwrap_or(root))
    }

    /// The query for the open pull requests of a branch. Gitea cannot filter by branch.
    pub fn open_pulls_query(&self, branch: &str) -> Vec<(&'static str, String)> {
        let owner = self.path.split('/').next().unwrap_or_default();
        match self.kind {
            Kind::GitHub => vec![("state", "open".into()), ("head", format!("{owner}:{branch}"))],
            Kind::GitLab => vec![("state", "opened".into()), ("source_branch", branch.into())],
            Kind::Gitea => vec![("state", "open".into()), ("limit", "50".into())],
        }
    }
}

impl Kind {
    /// The name of the forge's built-in secret.
    pub fn secret(self) -> &'static str {
        match self {
            Self::GitHub => "github",
            Self::GitLab => "gitlab",
            Self::Gitea => "gitea",
        }
    }

    /// The repository's present path, which differs from the path that was asked for after a rename.
    pub fn path_of(self, repo: &Value) -> Option<&str> {
        match self {
            Self::GitHub | Self::Gitea => repo["full_name"].as_str(),
            Self::GitLab => repo["path_with_namespace"].as_str(),
        }
    }

    pub fn takes_pulls(self, repo: &Value) -> bool {
        match self {
            Self::GitHub | Self::Gitea => repo["has_pull_requests"] != false,
            Self::GitLab => repo["merge_requests_access_level"] != "disabled",
        }
    }

    pub fn pulls(self) -> &'static str {
        match self {
            Self::GitHub | Self::Gitea => "pulls",
            Self::GitLab => "merge_requests",
        }
    }

    /// A fork may have a branch of the same name. GitHub's query has left forks out already.
    pub fn is_from_branch(self, pull: &Value, branch: &str) -> bool {
        match self {
            Self::GitHub => true,
            Self::GitLab => {
                pull["source_branch"] == branch
                    && pull["source_project_id"] == pull["target_project_id"]
            }
            Self::Gitea => {
                pull["head"]["ref"] == branch && pull["head"]["repo_id"] == pull["base"]["repo_id"]
            }
        }
    }

    /// What marks a title as a draft's. GitHub has a field instead.
    pub fn draft_prefix(self) -> &'static str {
        match self {
            Self::GitHub => "",
            Self::GitLab => "Draft: ",
            Self::Gitea => "WIP: ",
        }
    }

    pub fn creation(self, branch: &str, base: &str, description: &Description) -> Value {
        let (_, mut fields) = self.update(description);
        let (head_field, base_field) = match self {
            Self::GitHub | Self::Gitea => ("head", "base"),
            Self::GitLab => ("source_branch", "target_branch"),
        };
        fields[head_field] = branch.into();
        fields[base_field] = base.into();
        if self == Self::GitHub {
            fields["draft"] = description.is_draft.into();
        }
        fields
    }

    pub fn update(self, Description { title, body, is_draft }: &Description) -> (Method, Value) {
        let title = format!("{}{title}", if *is_draft { self.draft_prefix() } else { "" });
        match self {
            Self::GitHub | Self::Gitea => (Method::PATCH, json!({"title": title, "body": body})),
            Self::GitLab => (Method::PUT, json!({"title": title, "description": body})),
        }
    }

    /// The text of an issue or a pull request.
    pub fn body_of(self, item: &Value) -> String {
        text(&item[if self == Self::GitLab { "description" } else { "body" }])
    }

    /// Who wrote an issue, a review or a comment.
    pub fn author_of(self, item: &Value) -> Author {
        let (author, name) = match self {
            Self::GitHub | Self::Gitea => (&item["user"], "login"),
            Self::GitLab => (&item["author"], "username"),
        };
        Author { name: text(&author[name]), id: author["id"].as_i64().unwrap_or_default() }
    }

    pub fn read_pull(self, pull: &Value) -> Option<Pull> {
        let (number, address) = match self {
            Self::GitHub | Self::Gitea => ("number", "html_url"),
            Self::GitLab => ("iid", "web_url"),
        };
        let state = match pull["state"].as_str() {
            Some("merged") => PullState::Merged,
            Some("closed") if pull["merged_at"].is_string() => PullState::Merged,
            Some("closed") => PullState::Closed,
            _ => PullState::Open,
        };
        Some(Pull {
            number: pull[number].as_u64(),
            address: pull[address].as_str()?.to_owned(),
            title: text(&pull["title"]),
            body: self.body_of(pull),
            state,
            is_draft: pull["draft"] == true,
            head: text(if self == Self::GitLab { &pull["sha"] } else { &pull["head"]["sha"] }),
            node_id: text(&pull["node_id"]),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Location;

    fn apis(repo: &str, secret: &str) -> Vec<String> {
        Location::candidates(&repo.parse().unwrap(), secret).iter().map(Location::api).collect()
    }

    #[test]
    fn an_address_leads_to_the_apis_that_could_serve_it() {
        assert_eq!(apis("https://github.com/a/b.git", "x"), ["https://api.github.com/repos/a/b"]);
        assert_eq!(
            apis("https://gitlab.com/a/b/c", "x"),
            ["https://gitlab.com/api/v4/projects/a%2Fb%2Fc"]
        );
        assert_eq!(apis("https://a.ghe.com/a/b", "github")[0], "https://api.a.ghe.com/repos/a/b");
        assert_eq!(
            apis("https://forge.test:8443/git/a/b", "gitlab"),
            [
                "https://forge.test:8443/api/v4/projects/git%2Fa%2Fb",
                "https://forge.test:8443/git/api/v4/projects/a%2Fb",
                "https://forge.test:8443/git/api/v1/repos/a/b",
            ]
        );
        assert!(apis("https://forge.test/alone", "x").is_empty());
        let graphql =
            |repo: &str| Location::candidates(&repo.parse().unwrap(), "github")[0].graphql();
        assert_eq!(graphql("https://github.com/a/b"), "https://api.github.com/graphql");
        assert_eq!(graphql("https://forge.test/a/b"), "https://forge.test/api/graphql");
    }
}
