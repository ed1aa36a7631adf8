//! Whose name a run's commits carry, as far as this machine has a say.

use std::path::Path;

use anyhow::Result;
use paddock_client::api::Client;
use paddock_protocol::api::{CommitIdentity, StartRun};

use super::{git, project::Source};

/// The own configuration of a repository that is sent comes first, then `paddock me set`, and then whatever
/// else git has on this machine.
pub async fn fill_in(
    client: &Client,
    source: Option<&Source>,
    request: &mut StartRun,
) -> Result<()> {
    let account: CommitIdentity = client.get(&["me", "git"]).await?;
    let sent = match source {
        Some(Source::Folder(folder)) => Some(folder.as_path()),
        Some(Source::Address(_)) | None => None,
    };
    let part = |part: &str, is_set: bool| match is_set {
        true => git::git(sent?, ["config", "--local", "--includes", &format!("user.{part}")]).ok(),
        false => git::identity(sent.unwrap_or(Path::new(".")), part),
    };
    request.author_name = part("name", account.is_name_set);
    request.author_email = part("email", account.is_email_set);
    Ok(())
}
