//! `--issue`: a run's task from an issue. Anyone may have written the issue, so its text is read once, and a person
//! accepts that very text unless its author can write to the repository.

use paddock_protocol::{
    Name, TeamId,
    api::{Issue, StartRun, User},
    policy::{Repo, RepoAddress},
    text::quoted,
};
use sha2::{Digest, Sha256};
use url::Url;

use super::{
    api::Api,
    client::Client,
    kind::text,
    permission::{self, refused},
    writers::{Right, Writers},
};
use crate::{
    catalog::secrets::forges,
    error::{Error, Result, RunError},
    platform::app::App,
};

/// Enough that an issue's author cannot prepare two texts with one digest.
const DIGEST_BYTES: usize = 16;

#[derive(Debug, PartialEq)]
pub struct IssueAddress {
    /// Without any query or fragment.
    pub address: String,
    pub repo: String,
    number: u64,
}

impl IssueAddress {
    pub fn parse(text: &str) -> Result<Self> {
        let parse = || {
            let text = text.trim();
            let whole =
                if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
            let url = Url::parse(&whole).ok().filter(|url| url.scheme() == "https")?;
            let address = url.origin().ascii_serialization() + url.path().trim_end_matches('/');
            let (rest, number) = address.rsplit_once('/')?;
            let ends = ["/-/issues", "/-/work_items", "/issues"];
            let repo = ends.iter().find_map(|end| rest.strip_suffix(end))?;
            repo.parse::<Repo>().ok()?;
            Some(Self { repo: repo.to_owned(), number: number.parse().ok()?, address })
        };
        parse().ok_or_else(|| {
            let shown = if text.contains('@') { "that".to_owned() } else { quoted(text) };
            Error::invalid(format!(
                "{shown} is not an issue's address. Write one like https://github.com/acme/web/issues/12"
            ))
        })
    }
}

/// `granted` settles a choice between several tokens.
pub async fn read_issue(
    app: &App,
    user: &User,
    team: TeamId,
    address: &str,
    granted: &[Name],
) -> Result<Issue> {
    let IssueAddress { address, repo, number } = IssueAddress::parse(address)?;
    permission::check_ceiling_for_fetch(app, team, &repo).await?;
    let built_in = forges::BUILT_IN.iter().map(|(name, ..)| *name);
    let preferred = Vec::from_iter(granted.iter().map(Name::as_str).chain(built_in));
    let token = permission::token(app, team, user.id, &repo, None, &preferred).await;
    let client =
        Client::new(app, team, &repo, token.map_err(|it| it.about("cannot read the issue"))?)
            .await?;
    let api = Api::discover(&client, &repo).await?;
    permission::record_read(app, user, team, "issue.read", &address, &client.token).await?;
    let issue = api.get("the issue", &format!("/issues/{number}")).await?;
    if issue["pull_request"].is_object() {
        return Err(refused(format!(
            "{address} is a pull request. Name its branch with `--branch`"
        )));
    }
    let author = api.kind().author_of(&issue);
    let author_can_write = Writers::new(&api).right_of(&author).await? == Right::Writes;
    let title = text(&issue["title"]);
    let body = api.kind().body_of(&issue);
    let digest = hex::encode(&Sha256::digest(format!("{title}\0{body}"))[..DIGEST_BYTES]);
    Ok(Issue { repo, title, body, author: client.quote(&author.name), author_can_write, digest })
}

/// Puts the issue's title and text before any prompt. The issue's comments are not read.
pub async fn take_task_from_issue(
    app: &App,
    user: &User,
    team: TeamId,
    request: &mut StartRun,
) -> Result<()> {
    let Some(address) = &request.issue else { return Ok(()) };
    let identity = |address: &str| RepoAddress::parse(address).map(|it| it.repo().clone());
    let of_issue = IssueAddress::parse(address)?.repo;
    if request.repo.as_deref().and_then(identity) != identity(&of_issue) {
        return Err(Error::invalid(format!(
            "the issue belongs to {of_issue}, which is not the run's repository. Add `--repo {of_issue}`"
        )));
    }
    let Issue { title, body, author, author_can_write, digest, .. } =
        read_issue(app, user, team, address, &request.session.secrets).await?;
    if !author_can_write && request.accept_issue.as_deref().map(str::trim) != Some(&digest) {
        return Err(RunError::IssueNotAccepted { author, digest }.into());
    }
    let parts = [title, body].into_iter().chain(request.prompt.take());
    request.prompt =
        Some(Vec::from_iter(parts.filter(|part| !part.trim().is_empty())).join("\n\n"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::IssueAddress;

    #[test]
    fn an_issues_address_leads_to_its_repository() {
        for (address, repo) in [
            (" GitHub.com/acme/web/issues/12/#issuecomment-1\n", "https://github.com/acme/web"),
            (
                "https://me:pass@forge.test:8443/git/a/b/issues/12?x=1",
                "https://forge.test:8443/git/a/b",
            ),
            ("https://gitlab.com/a/issues/b/-/issues/12", "https://gitlab.com/a/issues/b"),
        ] {
            let parsed = IssueAddress::parse(address).unwrap();
            assert_eq!((parsed.repo.as_str(), parsed.number), (repo, 12));
        }
        for address in [
            "12",
            "https://github.com/a/b/pull/12",
            "http://a.test/a/b/issues/1",
            "a.test/a/b/issues/x",
        ] {
            assert!(IssueAddress::parse(address).is_err(), "{address}");
        }
    }
}
