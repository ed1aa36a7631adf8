//! Bringing a continued run's workspace up to date with its branch at the forge, before the agent goes on.
//!
//! The server fetches the commits and hands them to the guest, so the guest needs no way to the forge. What the
//! guest then says of its merge is a claim, which decides only what the agent is told.

use std::{sync::Arc, time::Duration};

use paddock_protocol::guest::Process;

use super::{
    branch::{Pushes, Tip},
    client::Client,
    git::{Pack, Remote, Service},
    permission::check_ceiling,
};
use crate::{
    catalog::secrets::forges::git_user,
    error::{Result, RunError},
    platform::{app::App, clock},
    workflows::{
        runs::{
            log,
            machine::Event,
            report,
            run::{REPO, StoredRun},
            setback::unless_retriable,
            steps::guest::Guest,
            watch,
        },
        shell::script,
    },
};

const TIME_LIMIT: Duration = Duration::from_secs(900);
const JOB: &str = "branch";

/// A failure here does not end the run: `pr` refuses to push over commits that the result lacks.
pub async fn catch_up(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let pushes = Pushes::of(&app.db, run).await?;
    let mut notice = None;
    if let Some(repo) = run.plan.request.repo.as_ref().filter(|_| pushes.has_branch()) {
        let work = async {
            let done = clock::timeout(TIME_LIMIT, take_in(app, run, repo, &pushes)).await;
            unless_retriable(done.unwrap_or_else(|| Err(RunError::step_failed("it took too long"))))
        };
        // The next step ends a run that has been cut off, and saves its work.
        match watch::unless_cut_off(app, run, run.session()?, Box::pin(work)).await? {
            Ok(Ok(words)) => notice = words,
            Ok(Err(why)) => log_failure(app, run, &why).await?,
            Err(_) => {}
        }
    }
    run.store(app, Event::CaughtUp { notice }).await
}

/// Returns what the agent must be told.
async fn take_in(
    app: &Arc<App>,
    run: &StoredRun,
    repo: &str,
    pushes: &Pushes,
) -> Result<Option<String>> {
    let branch = run.published_branch();
    check_ceiling(app, run, repo, &branch).await?;
    let client = Client::for_run(app, run, run.owner, repo, None).await?;
    let user = git_user(&client.token.secret, repo);
    let remote = Remote::list(&client, repo, user, Service::Fetch).await?;
    let tip = remote.branches.get(&branch);
    let shared_tip = tip.filter(|_| pushes.classify(tip) == Tip::Shared);
    run.update(&app.db, |run| run.progress.publication.shared_tip = shared_tip.cloned()).await?;

    let guest = Guest::new(app, run, run.session()?);
    let base = run.progress.base_commit.as_deref().unwrap_or_default();
    let mut result = "";
    if let Some(commit) = run.progress.head_commit()
        && let Ok(bundle) = unless_retriable(report::result_bundle(app, run).await)?
    {
        hand_over(&guest, &Pack::of_bundle(bundle).await?).await?;
        result = commit;
    }
    if let Some(tip) = shared_tip {
        let known = Vec::from_iter([result, base].into_iter().filter(|it| !it.is_empty()));
        hand_over(&guest, &remote.fetch(app, tip, &known).await?).await?;
    }
    let saved_at = run.progress.save.as_ref().map_or(0, |save| save.saved_at.timestamp());
    let tip = shared_tip.map_or("", String::as_str);
    let process = merge(REPO, [&run.branch(), &branch], [base, result, tip], saved_at);
    let is_merged = guest.job(JOB, "the pushed branch", process, "").await?.exit_code == 0;
    let has_news =
        shared_tip.is_some_and(|tip| !is_merged || (tip != base && !pushes.contains(tip)));
    Ok(has_news.then(|| notice(&branch, is_merged)))
}

async fn hand_over(guest: &Guest<'_>, pack: &Pack) -> Result<()> {
    let index = script(r#"git -C "$1" index-pack --stdin --fix-thin"#, &[REPO]);
    guest.text(index, pack.content().await?).await.map(drop)
}

/// Takes the arguments that `catch_up.sh` describes.
fn merge(folder: &str, branches: [&str; 2], commits: [&str; 3], saved_at: i64) -> Process {
    let saved_at = saved_at.to_string();
    let arguments = [&[folder][..], &branches, &commits, &[&saved_at]].concat();
    script(include_str!("catch_up.sh"), &arguments)
}

fn notice(branch: &str, is_merged: bool) -> String {
    let state = match is_merged {
        true => "Your checkout has those commits now.",
        false => {
            "Git could not merge those commits by itself. First commit your changes, merge that ref with `git merge`, and resolve any conflict."
        }
    };
    format!(
        "Someone else has committed to your pull request's branch, which is origin/{branch}. {state} Keep their changes, and do not amend or rebase what has been pushed."
    )
}

async fn log_failure(app: &App, run: &StoredRun, why: &str) -> Result<()> {
    let heading = log::heading("the pushed branch");
    let line = format!("Any new commits on {} were not taken in: {why}\n", run.published_branch());
    let mut tx = run.begin(&app.db).await?;
    log::append(&mut tx, run.id, &heading).await?;
    log::append(&mut tx, run.id, &line).await?;
    Ok(tx.commit().await?)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use paddock_protocol::guest;
    use tempfile::TempDir;

    use super::*;

    /// The run's result has `a` edited and `b` added. The reviewer's commit edits `a` again.
    const HISTORY: &str =
        "git init -qb agent/x; git config user.name T; git config user.email t@a.test
        echo old >a; git add .; git commit -qm Base; git tag base; git checkout -q --detach
        echo new | tee a >b; git add .; git commit -qm Result; git tag result
        echo reviewed >a; git commit -qam Review; git tag review; git checkout -q agent/x";

    fn run(folder: &TempDir, process: Process) -> (bool, String) {
        let guest::Command::Argv(words) = process.command else { panic!("{process:?}") };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(folder).env("HOME", folder.path());
        let done = command.output().unwrap();
        (done.status.success(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
    }

    /// Returns whether the merge worked, and the history, the status and the file `a` afterwards.
    fn catch_up(workspace: &str, tip: &str, saved_at: i64) -> (bool, String) {
        let folder = tempfile::tempdir().unwrap();
        let (is_made, output) =
            run(&folder, script(&format!("set -e; {HISTORY}; {workspace}"), &[]));
        assert!(is_made, "{output}");
        let (is_merged, _) =
            run(&folder, merge(".", ["agent/x"; 2], ["base", "result", tip], saved_at));
        let show =
            "echo $(git log --format=%s agent/x | cut -c -6 | sort) / $(git status -s) / $(cat a)";
        (is_merged, run(&folder, script(show, &[])).1.trim().to_owned())
    }

    #[test]
    fn work_that_the_save_committed_is_built_on() {
        let uncommitted = "echo new | tee a >b; touch set-up";
        for (workspace, tip, expected) in [
            (uncommitted, "", "Base Result / ?? set-up / new"),
            (uncommitted, "review", "Base Result Review / ?? set-up / reviewed"),
            // The save has left the set-up's file out of the agent's commit.
            (
                "echo new | tee a >b; touch set-up; git add .; git commit -qm Twin",
                "review",
                "Base Result Review / ?? set-up / reviewed",
            ),
            ("git checkout -qb side result", "review", "Base Result Review / / reviewed"),
            // The result came from another checkout, so these files must not count as undoing it.
            ("true", "", "Base / / old"),
            ("true", "review", "Base Result Review / / reviewed"),
        ] {
            assert_eq!(
                catch_up(workspace, tip, i64::MAX),
                (true, expected.to_owned()),
                "{workspace}"
            );
        }
    }

    #[test]
    fn work_from_after_the_save_is_kept_whether_or_not_the_merge_works() {
        let edit = "git merge -q result; echo mine >a";
        for (workspace, is_merged, expected) in [
            (edit.to_owned(), false, "Base Result / M a / mine"),
            (format!("{edit}; git commit -qam Mine"), false, "Base Mine Result / / mine"),
            (
                "echo new >b; git add .; git commit -qm Mine".to_owned(),
                true,
                "Base Merge Mine Result Review / / reviewed",
            ),
        ] {
            assert_eq!(catch_up(&workspace, "review", 0), (is_merged, expected.to_owned()));
        }
    }
}
