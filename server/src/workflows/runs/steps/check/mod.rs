//! Independent verification of a run's work. Each check runs in a fresh session from the snapshot that was
//! taken before the agent started, and gets nothing of the agent's but its commits.

mod merge_base;
mod repository;
mod submodules;

use std::{collections::HashSet, sync::Arc, time::Duration};

use paddock_protocol::{
    SessionId,
    api::{Check, RiskyFile, RunOutcome},
    guest::Process,
};
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, PgPool};
use tokio::{task::spawn_blocking, time::timeout};

use self::repository::Repository;
use super::{
    access, artifacts, environment, git,
    guest::Guest,
    helper, install,
    save::{self, manifest},
};
use crate::{
    error::{Error, Result, RunError},
    platform::app::App,
    sessions,
    trail::search::{CI_FILE, RUNS_LATER},
    workflows::{
        runs::{
            dependencies::{Recipe, Selection},
            log,
            machine::{Event, Subject},
            progress::{CiChanges, Inspection},
            protected::{self, Change, Examination, Rules},
            run::{REPO, StoredRun},
            setback::{unless_retriable, unless_worth_waiting},
            task, watch,
        },
        shell::strict,
    },
};

const DEFAULT_TIMEOUT_SECONDS: u32 = 3600;
/// The time limit for git's part of a step.
const GIT_LIMIT: Duration = Duration::from_secs(900);
const MAX_RISKY_FILES: i64 = 200;
const MAX_KEPT_OUTPUT_BYTES: usize = 64 * 1024;
const MAX_CI_FILES: usize = 20;

/// Works out the diff, and what the work does to the tests.
pub async fn inspect(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let inspection = match run.progress.head_commit() {
        Some(commit) => unless_worth_waiting(run, inspect_commit(app, run, commit).await)?,
        None => Ok(Inspection::default()),
    };
    run.store(app, Event::Inspected(inspection.map(Box::new))).await
}

async fn inspect_commit(app: &Arc<App>, run: &StoredRun, commit: &str) -> Result<Inspection> {
    let checker = helper::start_checker(app, run, GIT_LIMIT).await?;
    within_git_limit(async {
        let mut repository = Repository::with_work(app, run, checker).await?;
        let merge_base = merge_base::find(app, run, checker, &repository, commit).await?;
        repository.merge_base = merge_base.clone().unwrap_or(repository.base.to_owned());
        let (changes, rules) = repository.changes(commit).await?;
        // Too large a diff is no reason not to check the work, which can still be pulled.
        let mut object = None;
        let mut diff_sha256 = None;
        if let Ok(diff) = unless_retriable(repository.diff(commit).await)? {
            object = Some(run.put_object(app, "diff", &diff).await?);
            diff_sha256 = Some(hex::encode(Sha256::digest(tokio::fs::read(&diff).await?)));
        }
        let mut result_object = None;
        if run.progress.save.as_ref().is_some_and(|save| !save.others.is_empty()) {
            result_object = Some(run.put_object(app, "result", &repository.bundle().await?).await?);
        }
        let paths = Vec::from_iter(changes.iter().map(|it| format!("/{}", it.name())));
        Ok(Inspection {
            commit: Some(commit.to_owned()),
            tree: Some(repository.tree(commit).await?),
            diff_sha256,
            ci_changes: ci_changes(&app.db, &paths, &changes).await?,
            merge_base,
            ancestors: repository.ancestors(commit).await?,
            diffstat: repository.diffstat(commit).await?,
            risky_files: risky_files(&app.db, paths).await?,
            object,
            result_object,
            tests: examine(rules, changes).await?.findings,
        })
    })
    .await
}

/// Examines the changes on a blocking thread, since the guest decides how much there is to read.
async fn examine(rules: Rules, changes: Vec<Change>) -> Result<Examination> {
    spawn_blocking(move || protected::examine(&rules, &changes)).await.map_err(Error::internal)
}

/// `paths` has the name of each of `changes`. Unlike the list of risky files, this looks at every change, so other
/// files cannot crowd a CI file out.
async fn ci_changes(
    db: &PgPool,
    paths: &[String],
    changes: &[Change],
) -> Result<Option<CiChanges>> {
    let positions = sqlx::query_scalar!(
        r#"select position as "position!" from unnest($1::text[]) with ordinality as file (path, position) where path ~* $2"#,
        paths,
        CI_FILE,
    );
    let positions = positions.fetch_all(db).await?;
    let changed =
        Vec::from_iter(positions.into_iter().map(|position| &changes[position as usize - 1]));
    let digest = changed.iter().fold(Sha256::new(), |hash, change| {
        let content = change.new.as_ref().map(|entry| (&entry.mode, &entry.id));
        hash.chain_update(&change.path).chain_update(format!("\0{content:?}\0"))
    });
    let paths =
        Vec::from_iter(changed.iter().take(MAX_CI_FILES).map(|change| change.name().to_string()));
    Ok((!changed.is_empty()).then(|| CiChanges { paths, digest: hex::encode(digest.finalize()) }))
}

async fn risky_files(db: &PgPool, paths: Vec<String>) -> Result<Vec<RiskyFile>> {
    let query = format!(
        "select * from (select substr(path, 2), {RUNS_LATER} as sort from unnest($1) as path) files where sort is not null limit $2"
    );
    let risky: Vec<(String, String)> = sqlx::query_as(AssertSqlSafe(query))
        .bind(paths)
        .bind(MAX_RISKY_FILES)
        .fetch_all(db)
        .await?;
    Ok(risky.into_iter().map(|(path, runs_later)| RiskyFile { path, runs_later }).collect())
}

pub async fn run(app: &Arc<App>, run: &StoredRun, subject: Subject) -> Result<()> {
    let command = run.plan.request.check.clone().unwrap_or_default();
    let mut setup_failure = None;
    let ended = async {
        // The set-up may run again, and has as long as the check.
        let time = 2 * (GIT_LIMIT + Duration::from_secs(timeout_seconds(run).into()));
        let checker = helper::start_checker(app, run, time).await?;
        if let Some(commit) = run.progress.head_commit().filter(|_| subject != Subject::Base) {
            setup_failure = put_in_place(app, run, checker, commit, subject).await?;
        }
        let heading = match subject {
            Subject::Work => "check",
            Subject::WorkWithBaseTests => "check, with the base's tests",
            Subject::Base => "check, on the base commit",
        };
        let (exit_code, last_lines) =
            run_script(app, run, checker, ("check", heading), &command).await?;
        if subject == Subject::Work && exit_code != 0 {
            let output = log::tail(&app.db, run.id).await?;
            let output = task::end_of(&output, MAX_KEPT_OUTPUT_BYTES);
            run.update(&app.db, |run| run.attempt.check_output = Some(output.to_owned())).await?;
        }
        if subject == Subject::Work && !run.plan.request.artifacts.is_empty() {
            artifacts::keep_checks(app, run, checker).await?;
        }
        Ok((exit_code, last_lines))
    };
    let (exit_code, output) = match unless_worth_waiting(run, ended.await)? {
        Ok((exit_code, output)) => (Some(exit_code), output),
        Err(why) => (None, why),
    };
    let check = Check { command, passed: exit_code == Some(0), exit_code, output };
    run.store(app, Event::Checked { subject, check, setup_failure }).await
}

/// Checks out what is to be checked, and runs the install and the set-up again if the dependencies have changed.
/// Returns the last lines of whichever failed.
async fn put_in_place(
    app: &Arc<App>,
    run: &StoredRun,
    checker: SessionId,
    commit: &str,
    subject: Subject,
) -> Result<Option<String>> {
    let record = save::setup_record(app, run).await?;
    let setup_files: HashSet<&[u8]> = manifest::recorded_files(&record).collect();
    let (repository, target, rules, since_setup) = within_git_limit(async {
        let repository = Repository::with_work(app, run, checker).await?;
        git::restore_lfs(app, run, checker).await?;
        let (changes, rules) = repository.changes(commit).await?;
        // The snapshot's set-up knows nothing of what a newer base has changed either.
        let since_setup = repository.compare(repository.base, commit).await?;
        let target = match subject {
            Subject::WorkWithBaseTests => {
                repository
                    .restore(commit, &examine(rules.clone(), changes).await?.restorations)
                    .await?
            }
            _ => commit.to_owned(),
        };
        Ok((repository, target, rules, since_setup))
    })
    .await?;
    let check_out = |target| within_git_limit(repository.check_out(target, &setup_files, None));
    let recipe = Recipe::of(&run.plan.request).or(run.plan.prepared_install.clone());
    let selection = recipe.as_ref().map(|recipe| Selection::new(&recipe.files)).transpose()?;
    let changes_dependencies = since_setup.iter().any(|it| {
        protected::lists_dependencies(&it.name())
            || submodules::new_commit(it).is_some()
            || selection.as_ref().is_some_and(|selection| selection.covers(&it.name()))
    });
    let setup = run.plan.request.setup.as_ref().or(run.plan.prepared_setup.as_ref());
    let setup = environment::setup_again(run, setup);
    if !changes_dependencies || (recipe.is_none() && setup.is_none()) {
        check_out(&target).await?;
        within_git_limit(submodules::fetch(app, run, checker, &repository, &target)).await?;
        return Ok(None);
    }
    check_out(commit).await?;
    within_git_limit(submodules::fetch(app, run, checker, &repository, commit)).await?;
    let again = Box::pin(set_up_again(app, run, checker, recipe.as_ref(), setup.as_ref()));
    let failure = access::with_setup_destinations(app, run, checker, again).await?;
    // The set-up has run the agent's code, which may have changed any file.
    // Where the work has replaced a file of the set-up's, that file is no longer the set-up's to keep.
    let in_work = HashSet::from_iter(since_setup.iter().map(|change| &change.path[..]));
    let kept = &setup_files - &in_work;
    within_git_limit(repository.check_out(&target, &kept, Some(rules))).await?;
    within_git_limit(submodules::follow(&repository, commit, &target)).await?;
    let withheld = match run.plan.request.setup_secrets.is_empty() {
        true => "",
        false => {
            "\nThis set-up ran over the agent's changes, so it had no `--setup-secret`. \
                  `--check-secret` gives it a secret that the agent's code may use"
        }
    };
    Ok(failure.map(|last_lines| last_lines + withheld))
}

/// The install runs in the checker itself, so nothing that the agent has chosen reaches the cache. Returns
/// the last lines of the script that failed.
async fn set_up_again(
    app: &Arc<App>,
    run: &StoredRun,
    checker: SessionId,
    recipe: Option<&Recipe>,
    setup: Option<&String>,
) -> Result<Option<String>> {
    if let Some(recipe) = recipe {
        let guest = Guest::new(app, run, checker);
        within_git_limit(install::hide_source(&guest, recipe)).await?;
        let job = ("install-again", "install, again");
        let (exit_code, output) = run_script(app, run, checker, job, &recipe.command).await?;
        within_git_limit(install::merge(&guest)).await?;
        if exit_code != 0 {
            return Ok(Some(output));
        }
    }
    let Some(setup) = setup else { return Ok(None) };
    let (exit_code, output) =
        run_script(app, run, checker, ("setup-again", "setup, again"), setup).await?;
    Ok((exit_code != 0).then_some(output))
}

/// Returns the script's exit status and its last lines, or fails if it did not run to its end.
async fn run_script(
    app: &Arc<App>,
    run: &StoredRun,
    checker: SessionId,
    (job, heading): (&str, &str),
    text: &str,
) -> Result<(u8, String)> {
    let seconds = timeout_seconds(run);
    let process =
        Process { cwd: Some(REPO.to_owned()), timeout_seconds: Some(seconds), ..strict(text) };
    let guest = Guest::new(app, run, checker);
    match watch::unless_cut_off(app, run, checker, guest.job(job, heading, process, "")).await? {
        Ok(ending)
            if !ending.timed_out && sessions::load(&app.db, checker).await?.cutoff.is_none() =>
        {
            Ok((ending.exit_code, log::last_lines(&log::tail(&app.db, run.id).await?)))
        }
        Ok(_) | Err((RunOutcome::TimedOut, _)) => {
            Err(RunError::step_failed(format!("the check took more than {seconds} s")))
        }
        Err((_, why)) => Err(RunError::step_failed(why)),
    }
}

async fn within_git_limit<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(GIT_LIMIT, work)
        .await
        .map_err(|_| RunError::step_failed("applying the work took too long"))?
}

fn timeout_seconds(run: &StoredRun) -> u32 {
    run.attempt.limits.check_timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS)
}
