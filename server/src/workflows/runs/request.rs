//! What can be seen to be wrong with a request for a run, without asking the database.

use paddock_protocol::{api::StartRun, policy::Repo, text::quoted};
use url::Url;

use super::{dependencies::Selection, forge::IssueAddress, protected::Rules, steps::artifacts};
use crate::{
    catalog::secrets::forges,
    error::{Error, Result},
};

pub fn check(request: &mut StartRun) -> Result<()> {
    // `--budget` is one flag for sessions and runs, and a run's session has the run's budget.
    let for_session = request.session.budget_usd.take();
    request.limits.budget_usd = request.limits.budget_usd.or(for_session);
    if let Some(issue) = request.issue.as_deref().map(IssueAddress::parse).transpose()? {
        request.issue = Some(issue.address);
        request.repo =
            request.repo.take().or(Some(issue.repo).filter(|_| request.upload.is_none()));
    }
    request.repo = request.repo.as_deref().map(repo_url).transpose()?;
    if request.repo.is_none() && request.upload.is_none() {
        return Err(Error::invalid("say which repository with `--repo`"));
    }
    request.check().map_err(Error::invalid)?;
    Selection::new(&request.install_files)?;
    artifacts::patterns(&request.artifacts)?;
    Rules::new(request).map(drop)
}

/// A repository's address as HTTPS. People also paste the address for SSH, or leave out the scheme. No error
/// repeats a password.
fn repo_url(text: &str) -> Result<String> {
    let text = text.trim().trim_end_matches('/');
    let whole = match text.strip_prefix("git@").and_then(|rest| rest.split_once(':')) {
        Some((host, path)) => format!("https://{host}/{path}"),
        None if text.contains("://") => text.to_owned(),
        None => format!("https://{text}"),
    };
    let url = Url::parse(&whole).ok();
    if url.as_ref().is_some_and(|url| url.password().is_some() || !url.username().is_empty()) {
        return Err(Error::invalid(format!(
            "leave the login out of the address, and keep a token with {}",
            forges::how_to_set(&whole)
        )));
    }
    let url = url.filter(|url| {
        url.scheme() == "https"
            && !url.as_str().contains('*')
            && url.as_str().parse::<Repo>().is_ok()
    });
    url.map(String::from).ok_or_else(|| {
        Error::invalid(format!(
            "{} is not a repository. Write one like https://github.com/acme/web",
            quoted(text)
        ))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_repository_is_an_https_address_and_never_an_option() {
        for text in [
            " github.com/acme/web.git/\n",
            "git@github.com:acme/web.git",
            "HTTPS://GitHub.com/acme/web.git",
        ] {
            assert_eq!(super::repo_url(text).unwrap(), "https://github.com/acme/web.git");
        }
        for text in [
            "--upload-pack=x",
            "ext::sh -c x",
            "file:///etc",
            "http://a.test/b",
            "a.test/*",
            "a.test/b?c",
            "https://me:hunter2@a.test/b",
        ] {
            assert!(!super::repo_url(text).unwrap_err().to_string().contains("hunter2"), "{text}");
        }
    }
}
