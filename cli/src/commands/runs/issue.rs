//! Asking a person about an issue whose author cannot write to the repository.

use anyhow::{Result, ensure};
use paddock_client::{api::Client, error::problem_code, output};
use paddock_protocol::api::{Issue, ProblemCode, StartRun};
use reqwest::Method;

use crate::commands::input::{can_ask, confirm};

/// Sends the request. If the server wants its issue accepted first, shows the issue, and on a terminal asks.
pub async fn ask_if_refused<T>(
    client: &Client,
    request: &mut StartRun,
    send: impl AsyncFn(&StartRun) -> Result<T>,
) -> Result<T> {
    let refusal = match send(request).await {
        Err(error) if problem_code(&error) == Some(ProblemCode::IssueNotAccepted) => error,
        sent => return sent,
    };
    let read = client.request(Method::GET, &["issue"]).query(&[("url", &request.issue)]);
    let Issue { title, body, author, digest, .. } = client.fetch(read).await?;
    // The text is shown as the agent would get it, with any HTML comment that the forge's page hides.
    output::note(&format!("{author} wrote:"));
    format!("{title}\n\n{body}").lines().for_each(|line| output::note(&format!("  | {line}")));
    if !can_ask() {
        return Err(refusal);
    }
    let question = format!(
        "{author} is not known to have write access to the repository. Give this text to the run?"
    );
    ensure!(confirm(&question)?, "nothing was started");
    request.accept_issue = Some(digest);
    send(request).await
}
