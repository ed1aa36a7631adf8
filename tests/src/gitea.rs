//! A real Gitea on the mock internet, for the tests that ask for one.

use serde_json::{Value, json};

use crate::{World, quote};

/// A running Gitea. The laptop's git is logged in as its admin, `acme`, and the team's secret `gitea` holds
/// the same token.
pub struct Gitea<'a> {
    world: &'a World,
    /// With no slash at its end.
    pub url: &'static str,
    pub token: String,
}

impl World {
    pub fn start_gitea(&self) -> Gitea<'_> {
        self.start_gitea_with("")
    }

    /// `settings` are added to Gitea's `app.ini`.
    pub fn start_gitea_with(&self, settings: &str) -> Gitea<'_> {
        self.start_gitea_at("https://gitea.origin.test", settings)
    }

    /// Starts Gitea on another port and under a subpath, as some who host it themselves do.
    pub fn start_gitea_under_subpath(&self) -> Gitea<'_> {
        self.start_gitea_at("https://gitea.origin.test:8443/forge", "")
    }

    fn start_gitea_at(&self, url: &'static str, settings: &str) -> Gitea<'_> {
        self.run(&format!("set -- {url} {}\n{}", quote(settings), include_str!("gitea.sh"))).ok();
        Gitea { world: self, url, token: self.read("gitea/token").trim().to_owned() }
    }
}

impl Gitea<'_> {
    /// Calls the API as the admin, and fails the test if the call fails. `path` follows `/api/v1`. A null
    /// `body` is not sent, and an answer that is not JSON is returned as a string.
    #[track_caller]
    pub fn api(&self, method: &str, path: &str, body: Value) -> Value {
        let Self { world, url, token } = self;
        let data = match body {
            Value::Null => String::new(),
            body => format!("--json {}", quote(&body.to_string())),
        };
        let address = quote(&format!("{url}/api/v1{path}"));
        let call = format!(
            "curl -sS --fail-with-body -X {method} -H 'Authorization: token {token}' {data} {address}"
        );
        let answer = world.run(&call).ok();
        serde_json::from_str(&answer).unwrap_or(Value::String(answer))
    }

    /// Gitea's API cannot resolve a conversation, so this signs in to its pages. The password is `long enough`.
    #[track_caller]
    pub fn resolve_conversation(&self, user: &str, repo: &str, comment: &Value) {
        let url = self.url;
        self.world
            .run(&format!(
                r#"page() {{ curl -sSf -b cookies -c cookies -o /dev/null "$@"; }}
                   post() {{ page -d "_csrf=$(awk '$6 == "_csrf" {{ print $7 }}' cookies)" "$@"; }}
                   page {url}/user/login; post -d user_name={user} -d password=long+enough {url}/user/login
                   page {url}/acme/{repo}
                   post -d action=Resolve -d origin=diff -d comment_id={comment} {url}/acme/{repo}/issues/resolve_conversation"#
            ))
            .ok();
    }

    /// Makes the private repository `acme/NAME` with no commits, and a checkout of it in the folder `NAME`.
    /// Returns the repository's address.
    #[track_caller]
    pub fn create_empty_repo(&self, name: &str, default_branch: &str) -> String {
        let repo = json!({"name": name, "private": true, "default_branch": default_branch});
        self.api("POST", "/user/repos", repo);
        let address = format!("{}/acme/{name}", self.url);
        let checkout = format!(
            "git init -qb {default_branch} {name}; cd {name}; git remote add origin {address}
             git config user.name Tester; git config user.email tester@a.test"
        );
        self.world.run(&checkout).ok();
        address
    }

    /// Like [`Self::create_empty_repo`], and pushes to `main` one commit of the files that `script` makes.
    #[track_caller]
    pub fn create_repo(&self, name: &str, script: &str) -> String {
        let address = self.create_empty_repo(name, "main");
        let push = "git add .; git commit -qm Start; git push -qu origin main";
        self.world.run(&format!("cd {name}; {script}\n{push}")).ok();
        address
    }
}
