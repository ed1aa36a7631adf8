//! What can be seen to be wrong with a request for a run, without asking the database.

use chrono::Utc;
use paddock_protocol::{
    api::{RunLimits, StartRun},
    policy::Repo,
    run::profile::is_word,
    text::quoted,
};
use url::Url;

use super::driver::SNAPSHOT_LABEL;
use crate::error::{Error, Result};

pub const MAX_TEXT_BYTES: usize = 256 * 1024;

pub fn check(request: &mut StartRun) -> Result<()> {
    request.repo = request.repo.as_deref().map(repo_url).transpose()?;
    let StartRun {
        repo,
        upload,
        base,
        agent,
        model,
        prompt,
        command,
        setup,
        check,
        keep_prepared,
        limits,
        ..
    } = &*request;
    let texts = || [prompt, setup, check].into_iter().flatten().chain(command);
    let fault = if repo.is_none() && upload.is_none() {
        "say which repository with `--repo`"
    } else if agent.is_some() != command.is_empty() {
        "give either `--agent` and a prompt, or a command after `--`"
    } else if agent.is_some() && prompt.as_ref().is_none_or(|prompt| prompt.trim().is_empty()) {
        "an agent needs `--prompt` or `--prompt-file`"
    } else if texts().any(|text| text.contains('\0'))
        || texts().map(String::len).sum::<usize>() > MAX_TEXT_BYTES
    {
        "the prompt and commands hold at most 256 KiB together, and no NUL"
    } else if [base, model]
        .into_iter()
        .flatten()
        .any(|word| !is_word(word) || word.contains(':') && base.as_ref() == Some(word))
    {
        "a branch or model has only letters, digits and @/._-+, and does not start with -"
    } else if keep_prepared.as_ref().is_some_and(|label| label.as_str() == SNAPSHOT_LABEL) {
        "that label is reserved. Choose another"
    } else {
        return check_limits(limits);
    };
    Err(Error::invalid(fault))
}

pub fn check_limits(limits: &RunLimits) -> Result<()> {
    let fault = if limits.budget_usd.is_some_and(|budget| !(0.001..=1e6).contains(&budget)) {
        "a budget goes from $0.001 to $1,000,000"
    } else if limits.until.is_some_and(|until| until <= Utc::now()) {
        "`until` has passed"
    } else if [
        limits.timeout_seconds,
        limits.stall_seconds,
        limits.check_timeout_seconds,
        limits.save_seconds,
    ]
    .contains(&Some(0))
    {
        "a time cannot be 0"
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}

/// People also paste the address for SSH, or leave out the scheme. No error repeats a password.
fn repo_url(text: &str) -> Result<String> {
    let text = text.trim().trim_end_matches('/');
    let whole = match text.strip_prefix("git@").and_then(|rest| rest.split_once(':')) {
        Some((host, path)) => format!("https://{host}/{path}"),
        None if text.contains("://") => text.to_owned(),
        None => format!("https://{text}"),
    };
    let url = Url::parse(&whole).ok();
    if url.as_ref().is_some_and(|url| url.password().is_some() || !url.username().is_empty()) {
        return Err(Error::invalid(
            "leave the login out of the address, and keep a token with `paddock secret set github`",
        ));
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
