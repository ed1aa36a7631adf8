//! Finding out which forge has a repository, and the calls to that forge's API.

use paddock_protocol::policy::RepoAddress;
use reqwest::{Method, RequestBuilder, StatusCode, header};
use serde_json::{Value, json};
use url::Url;

use super::{
    client::{Answer, Client},
    kind::{Description, Kind, Location, Pull, items},
    permission::refused,
};
use crate::error::{Error, Result};

const MAX_PAGES: u32 = 200;
/// For a list that is read whole. Gitea gives at most 50 items on a page.
const MAX_LIST_PAGES: u32 = 40;

pub struct Api<'a> {
    pub client: &'a Client,
    /// Where the repository is now.
    pub location: Location,
    pub default_branch: Option<String>,
}

impl<'a> Api<'a> {
    /// Asks each API that could have the repository. Fails if the repository takes no pull requests.
    pub async fn discover(client: &'a Client, repo: &str) -> Result<Self> {
        let url = Url::parse(repo).map_err(Error::internal)?;
        let secret = &client.token.secret;
        let mut refusal = None;
        for location in Location::candidates(&url, secret) {
            let api = Self { client, location, default_branch: None };
            let answer = client.exchange(api.request(Method::GET, "")).await?;
            let found = answer.json();
            let is_repo = found["id"].is_number() || found["default_branch"].is_string();
            if answer.status.is_success() && is_repo {
                return api.with_repo(&found);
            } else if answer.status == StatusCode::TOO_MANY_REQUESTS {
                return Err(client.refusal("read the repository", &answer));
            } else if !is_absence(&answer) {
                refusal.get_or_insert_with(|| client.refusal("read the repository", &answer));
            }
        }
        Err(refusal.unwrap_or_else(|| {
            refused(format!(
                "{repo} was not found with the secret {secret}. Either the token cannot see that repository, or {} is not GitHub, GitLab, Gitea or Forgejo",
                url.authority()
            ))
        }))
    }

    fn with_repo(mut self, repo: &Value) -> Result<Self> {
        let kind = self.location.kind;
        if let Some(path) = kind.path_of(repo) {
            let moved = Location { path: path.to_owned(), ..self.location.clone() };
            let address = moved.address();
            if RepoAddress::parse(&address).is_some_and(|it| it.to_string() == address) {
                self.location = moved;
            }
        }
        let address = self.location.address();
        if repo["archived"] == true {
            return Err(refused(format!("{address} is archived, so it takes no pull requests")));
        } else if !kind.takes_pulls(repo) {
            return Err(refused(format!("the settings of {address} turn pull requests off")));
        }
        self.default_branch =
            repo["default_branch"].as_str().filter(|it| !it.is_empty()).map(str::to_owned);
        Ok(self)
    }

    pub fn kind(&self) -> Kind {
        self.location.kind
    }

    /// Reads a path under the repository's address. `what` completes "cannot read".
    pub async fn get(&self, what: &str, path: &str) -> Result<Value> {
        Ok(self.client.send(&format!("read {what}"), self.request(Method::GET, path)).await?.json())
    }

    /// Like [`Self::get`], for all pages of a list. `field` names the list, if the answer is an object.
    pub async fn list(&self, what: &str, path: &str, field: &str) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        for page in 1..=MAX_LIST_PAGES {
            let query = [("page", page), ("per_page", 100), ("limit", 100)];
            let request = self.request(Method::GET, path).query(&query);
            let answer = self.client.send(&format!("read {what}"), request).await?;
            let json = answer.json();
            let before = all.len();
            all.extend(items(json.get(field).unwrap_or(&json)).cloned());
            // Some of Gitea's lists give their length, and no link.
            let total = answer.header("x-total-count").and_then(|count| count.parse().ok());
            if all.len() == before || !(answer.has_next_page() || total > Some(all.len())) {
                return Ok(all);
            }
        }
        Err(refused(format!("{} has too many pages of {what}", self.location.address())))
    }

    /// GitHub has some things only in GraphQL, which reports an error with the status 200.
    pub async fn graphql(&self, action: &str, query: &str, variables: Value) -> Result<Value> {
        let request = self.request_to(Method::POST, self.location.graphql());
        let request = request.json(&json!({"query": query, "variables": variables}));
        let answer = self.client.send(action, request).await?;
        let mut json = answer.json();
        match json["errors"].is_null() {
            true => Ok(json["data"].take()),
            false => Err(self.client.refusal(action, &answer)),
        }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.request_to(method, format!("{}{path}", self.location.api()))
    }

    fn request_to(&self, method: Method, url: String) -> RequestBuilder {
        let request = self.client.http.request(method, url);
        request
            .bearer_auth(self.client.token.value.expose())
            .header(header::ACCEPT, "application/json")
    }

    fn pulls(&self, method: Method, number: Option<u64>) -> RequestBuilder {
        let number = number.map_or(String::new(), |number| format!("/{number}"));
        self.request(method, &format!("/{}{number}", self.location.kind.pulls()))
    }

    /// Also fails if the forge names no default branch.
    pub fn require_not_default(&self, branch: &str) -> Result<()> {
        match &self.default_branch {
            Some(default) if !default.eq_ignore_ascii_case(branch) => Ok(()),
            _ => Err(refused(format!(
                "{branch} is the default branch of {}, which Paddock never pushes to. Leave `--branch` out",
                self.location.address()
            ))),
        }
    }

    /// A GitLab token can have the right to push and to read without the right to open a merge request. GitHub
    /// does not tell a token's rights, and Gitea has one right for both.
    pub async fn require_scope(&self) -> Result<()> {
        if self.location.kind != Kind::GitLab {
            return Ok(());
        }
        let url = format!("{}/api/v4/personal_access_tokens/self", self.location.site);
        let token = self.client.exchange(self.request_to(Method::GET, url)).await?.json();
        match token["scopes"].as_array() {
            Some(scopes) if !scopes.is_empty() && !scopes.contains(&"api".into()) => {
                Err(refused(format!(
                    "the secret {0} lacks the scope `api`, which a merge request needs. Replace the token with `paddock secret set {0}`",
                    self.client.token.secret
                )))
            }
            _ => Ok(()),
        }
    }

    /// The branch's open pull request, whichever branch a reviewer has since made its base.
    pub async fn find_open(&self, branch: &str) -> Result<Option<Pull>> {
        let kind = self.location.kind;
        let query = self.location.open_pulls_query(branch);
        for page in 1..=MAX_PAGES {
            let request = self.pulls(Method::GET, None).query(&query).query(&[("page", page)]);
            let answer = self.client.exchange(request).await?;
            // Gitea has no such list while a repository is empty.
            if answer.status == StatusCode::NOT_FOUND && kind == Kind::Gitea {
                return Ok(None);
            } else if !answer.status.is_success() {
                return Err(self.client.refusal("read pull requests", &answer));
            }
            let pulls = answer.json();
            let mut pulls = pulls.as_array().into_iter().flatten();
            if let Some(pull) = pulls.find(|pull| kind.is_from_branch(pull, branch)) {
                return self.read_pull(pull).map(Some);
            } else if !answer.has_next_page() {
                return Ok(None);
            }
        }
        Err(refused(format!("{} has too many open pull requests", self.location.address())))
    }

    /// The pull request at an address that the forge gave earlier, if the forge still has it.
    pub async fn find_by_address(&self, address: &str) -> Result<Option<Pull>> {
        let Some(Ok(number)) = address.rsplit('/').next().map(str::parse) else { return Ok(None) };
        let answer = self.client.exchange(self.pulls(Method::GET, Some(number))).await?;
        Ok(self.location.kind.read_pull(&answer.json()))
    }

    pub async fn create(
        &self,
        branch: &str,
        base: &str,
        description: &Description,
    ) -> Result<Pull> {
        let fields = self.location.kind.creation(branch, base, description);
        let request = self.pulls(Method::POST, None).json(&fields);
        self.read_pull(&self.client.send("open a pull request", request).await?.json())
    }

    pub async fn update(&self, pull: &Pull, description: &Description) -> Result<Pull> {
        let (method, fields) = self.location.kind.update(description);
        let request = self.pulls(method, pull.number).json(&fields);
        self.read_pull(&self.client.send("update the pull request", request).await?.json())
    }

    /// On other forges the title says whether a pull request is a draft.
    pub async fn set_draft_on_github(&self, pull: &Pull, is_draft: bool) -> Result<()> {
        let mutation =
            if is_draft { "convertPullRequestToDraft" } else { "markPullRequestReadyForReview" };
        let query = format!(
            "mutation($id: ID!) {{ {mutation}(input: {{pullRequestId: $id}}) {{ clientMutationId }} }}"
        );
        self.graphql("change the pull request's draft state", &query, json!({"id": pull.node_id}))
            .await
            .map(drop)
    }

    fn read_pull(&self, pull: &Value) -> Result<Pull> {
        let pull = self.location.kind.read_pull(pull).ok_or_else(|| {
            refused(format!("{} gave no address for the pull request", self.location.site))
        })?;
        Ok(Pull { address: self.client.quote(&pull.address), ..pull })
    }
}

/// Whether the answer only says that this API, or the repository in it, is not there. A forge answers a call
/// for another forge's API in many ways, such as with its page for signing in.
fn is_absence(answer: &Answer) -> bool {
    match answer.status.as_u16() {
        401 | 403 => !answer.json().is_object(),
        301 | 308 | 500.. => false,
        _ => true,
    }
}
