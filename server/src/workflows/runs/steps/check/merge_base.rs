//! Where a run's work leaves the base branch, if the agent has merged or rebased on a newer base.
//!
//! The agent could call any commit `origin/main`, and so pass its own changes off as the base's. So the
//! checker asks the forge for the branch, and the host's events say whether the agent has pushed to it.

use futures_util::TryFutureExt;
use paddock_protocol::SessionId;

use super::repository::Repository;
use crate::{
    error::Result,
    platform::app::App,
    workflows::runs::{
        log,
        run::StoredRun,
        setback::unless_retriable,
        steps::{access, save::commit_id},
        watch,
    },
};

/// Takes a remote, a ref, the base and the work. Prints nothing unless the work has a newer commit of the ref.
/// No ref of the checker's changes, so that every check sees the same repository.
const SCRIPT: &str = r#"
    GIT_TERMINAL_PROMPT=0 git fetch --quiet --no-tags --no-recurse-submodules --refmap= "$1" "$2"
    shared=$(git merge-base FETCH_HEAD "$4") || exit 0
    if [ "$shared" != "$3" ] && git merge-base --is-ancestor "$3" "$shared"; then echo "$shared"; fi"#;

/// `None` if the work's changes are to be counted from the run's base commit.
pub async fn find(
    app: &App,
    run: &StoredRun,
    checker: SessionId,
    repository: &Repository<'_>,
    commit: &str,
) -> Result<Option<String>> {
    let request = &run.plan.request;
    let Some(address) = &request.repo else { return Ok(None) };
    let has_all_events = watch::await_events(app, run).await?;
    // A reviewer may have merged the base into the run's branch.
    let is_shared = run.progress.publication.shared_tip.is_some();
    if !has_all_events || !(is_shared || has_fetched(app, run).await?) {
        return Ok(None);
    }
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim().to_owned();
    let default = "git symbolic-ref --quiet refs/remotes/origin/HEAD || true";
    let default = text(repository.ask(default, &[]).await?);
    let Some(branch) = request.base.as_deref().or(default.strip_prefix("refs/remotes/origin/"))
    else {
        return Ok(None);
    };
    let name = format!("refs/heads/{branch}");
    let found = if has_pushed(app, run, &name).await? {
        Err(format!("the run has pushed to {branch}"))
    } else {
        let remote = if request.upload.is_some() { address } else { "origin" };
        let arguments = [remote, &name, repository.base, commit];
        let fetch = repository.ask(SCRIPT, &arguments).map_ok(text);
        unless_retriable(access::with_forge_tokens(app, run, checker, fetch).await?)?
    };
    let (merge_base, line) = match found {
        Ok(id) if id.is_empty() => return Ok(None),
        Ok(id) => {
            (Some(commit_id(&id)?), format!("The diff is from {id}, a newer commit of {branch}"))
        }
        Err(why) => (None, format!("The diff is from the commit that the run began with: {why}")),
    };
    let mut tx = run.begin(&app.db).await?;
    log::append(&mut tx, run.id, &log::heading("merge base")).await?;
    log::append(&mut tx, run.id, &format!("{line}\n")).await?;
    tx.commit().await?;
    Ok(merge_base)
}

/// An agent that has fetched nothing has no newer base, and its checker need not contact the forge.
async fn has_fetched(app: &App, run: &StoredRun) -> Result<bool> {
    let found = sqlx::query_scalar!(
        r#"select exists (select from events where session_id = $1 and kind = 'http' and source = 'host'
                            and detail ->> 'path' like '%/git-upload-pack'
                            and time >= (select created_at from snapshots where id = $2)) as "found!""#,
        run.session()?.0,
        run.progress.snapshot.map(|snapshot| snapshot.0),
    );
    Ok(found.fetch_one(&app.db).await?)
}

/// Counts a push to a ref of this name in any repository, since a repository can have several addresses.
async fn has_pushed(app: &App, run: &StoredRun, name: &str) -> Result<bool> {
    let found = sqlx::query_scalar!(
        r#"select exists (select from events where session_id in (select unnest(sessions_of_run($1))) and kind = 'git'
                            and lower(detail ->> 'ref') = lower($2) and detail ->> 'verdict' <> 'denied') as "found!""#,
        run.session()?.0,
        name,
    );
    Ok(found.fetch_one(&app.db).await?)
}
