//! Independent verification. A fresh session starts from the snapshot that was taken before the
//! agent did, with no secrets, and gets nothing of the agent's but its commits.

use std::{sync::Arc, time::Duration};

use chrono::{TimeDelta, Utc};
use futures_util::stream;
use paddock_protocol::{
    SessionId,
    api::{Check, CreateSession, Diffstat, RiskyFile, RunOutcome, SessionState, User},
    guest::Process,
    host_link::Goal,
    run::Supervision,
};
use sqlx::AssertSqlSafe;
use tokio::time::timeout;

use super::{
    ACTOR, StoredRun,
    driver::shell,
    guest::{Guest, REPO, script},
    log,
    save::{WORK_REF, lasting},
    until_running, watch,
};
use crate::{
    App, auth,
    error::{Error, Result},
    events::query::RUNS_LATER,
    objects,
    policies::access,
    sessions::{self, create::create_with, draft::Settings, lifecycle},
};

const DEFAULT_TIMEOUT_SECONDS: u32 = 3600;
const APPLY_LIMIT: Duration = Duration::from_secs(900);
const MAX_DIFF_BYTES: usize = 64 << 20;
const MAX_RISKY_FILES: i64 = 200;

pub async fn verify(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let attempt = &run.progress.attempt;
    let command = run.plan.request.check.as_ref().filter(|_| attempt.stop.is_none());
    let mut result = Ok(None);
    if run.progress.head_commit.is_none() && !attempt.has_job {
        app.objects.remove(&objects::of_run(run.id, "diff")).await?;
        run.update(&app.db, |run| {
            (run.progress.diffstat, run.progress.risky_files) =
                (Some(Diffstat::default()), Vec::new())
        })
        .await?;
    }
    if run.progress.head_commit.is_some() || command.is_some() {
        result = match examine(app, run, command).await {
            // One that was cancelled does not wait for room, just for its diff.
            Err(error) if attempt.stop.is_some() && error.is_refusal() => Err(error),
            examined => lasting(examined)?,
        };
    }

    let now = super::load(&app.db, run.id).await?.progress.attempt;
    if let Some(checker) = now.checker {
        lifecycle::halt(&app.db, ACTOR, checker, Goal::Deleted).await?;
    }
    let output = match &result {
        Ok(_) => log::last_lines(&log::tail(&app.db, run.id).await?),
        Err(error) => error.to_string(),
    };
    let (outcome, reason) = attempt.verdict.clone().unwrap_or((RunOutcome::Failed, String::new()));
    let failed = |but: &str| (RunOutcome::Failed, format!("{reason}, but {but}"));
    let verdict = match (&result, now.stop) {
        _ if outcome != RunOutcome::Succeeded => (outcome, reason.clone()),
        (_, Some(stop)) => stop,
        _ if attempt.save_error.is_some() => failed("its work could not be saved"),
        (Err(error), _) => failed(&format!("its work could not be checked: {error}")),
        (Ok(Some(1..)), _) => failed("the check failed"),
        (Ok(Some(0)), _) => (outcome, format!("{reason}, and the check passed")),
        (Ok(None), _) => (outcome, format!("{reason}, and there was no check")),
    };
    let exit_code = result.ok().flatten();
    let mut locked = run.lock(&app.db).await?;
    locked.run.progress.attempt.check = command.map(|command| Check {
        command: command.clone(),
        passed: exit_code == Some(0),
        exit_code,
        output,
    });
    locked.end(verdict).await?;
    locked.commit().await
}

/// Returns the check's exit status, if there is a check.
async fn examine(app: &Arc<App>, run: &StoredRun, command: Option<&String>) -> Result<Option<u8>> {
    let checker = match run.progress.attempt.checker {
        Some(checker) => checker,
        None => create_checker(app, run).await?,
    };
    // With the server away for long, its host has paused it, though the check ended in time.
    let found = sessions::load(&app.db, checker).await?;
    if found.is_held && found.cutoff.is_none() {
        let mut locked = run.lock(&app.db).await?;
        locked
            .supervise(checker, Some(Goal::Running), |run| {
                run.deadline = Some(Utc::now() + APPLY_LIMIT)
            })
            .await?;
        locked.commit().await?;
    }
    // The run's rules may have changed while its checker was being made.
    let mut tx = app.db.begin().await?;
    access::hold(&mut tx).await?;
    access::share_with_check(&mut tx, run.session()?).await?;
    tx.commit().await?;
    until_running(app, checker).await?;
    let guest = Guest::new(app, run, checker);
    if run.progress.head_commit.is_some() && !run.progress.attempt.has_job {
        timeout(APPLY_LIMIT, apply(app, run, &guest))
            .await
            .map_err(|_| Error::invalid("applying it took too long"))??;
    }
    let Some(command) = command else { return Ok(None) };
    let process = Process { timeout_seconds: Some(timeout_seconds(run)), ..shell(command) };
    match watch::unless_cut_off(app, run, checker, guest.job("check", process, "")).await? {
        Ok(ending)
            if !ending.timed_out && sessions::load(&app.db, checker).await?.cutoff.is_none() =>
        {
            Ok(Some(ending.exit_code))
        }
        Ok(_) | Err((RunOutcome::TimedOut, _)) => {
            Err(Error::invalid(format!("the check took more than {} s", timeout_seconds(run))))
        }
        Err((_, why)) => Err(Error::invalid(why)),
    }
}

fn timeout_seconds(run: &StoredRun) -> u32 {
    run.progress.attempt.limits.check_timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS)
}

async fn create_checker(app: &App, run: &StoredRun) -> Result<SessionId> {
    // It takes the memory that the agent's session gives up.
    let has_let_go = |it: &sessions::Stored| {
        it.session.state != SessionState::Pausing || !it.session.host_online
    };
    let parent = sessions::wait(app, run.session()?, lifecycle::SETTLE_LIMIT, has_let_go).await?;
    sessions::restored::require_current(&mut *app.db.acquire().await?, &parent).await?;
    let (number, ends_at) = (
        run.progress.attempt.number,
        Utc::now() + APPLY_LIMIT + TimeDelta::seconds(timeout_seconds(run).into()),
    );
    let request = CreateSession {
        name: format!("check-{}-{number}", &run.id.to_string()[28..]).parse().ok(),
        from: run.progress.snapshot.map(|snapshot| snapshot.to_string()),
        ..CreateSession::default()
    };
    let owner = User { admin: true, ..auth::load_user(&app.db, run.owner).await? };
    let key = format!("check {} {number}", run.id);
    let checker = create_with(app, &owner, request, Some(&key), |settings| {
        let (jobs, prices) = (run.job_prefix(), Default::default());
        let supervision = Supervision {
            jobs,
            deadline: Some(ends_at),
            stall_seconds: None,
            budget: None,
            prices,
            is_sealed: false,
        };
        *settings = Settings {
            request: settings.request.take(),
            run: Some(supervision),
            fork_of: None,
            is_passing: true,
            idle_seconds: None,
            expires_at: None,
            checkpoint_seconds: None,
            ..Settings::inherited_from(&parent)
        };
        settings.access.secrets.clear();
        settings.access.never_pushes = true;
    })
    .await?;
    run.update(&app.db, |run| {
        (run.progress.attempt.checker, run.progress.attempt.waiting_for) = (Some(checker), None)
    })
    .await?;
    Ok(checker)
}

/// The diff is taken before the checkout, so that the agent's attributes and hooks have no say in it.
async fn apply(app: &App, run: &StoredRun, guest: &Guest<'_>) -> Result<()> {
    let base = run.progress.base_commit.as_deref().unwrap_or_default();
    let head = run.progress.head_commit.as_deref().unwrap_or_default();
    let git = |line: &str| {
        let text = format!(
            r#"set -e; cd "$1"; git() {{ command git -c core.hooksPath=/dev/null "$@"; }}; {line}"#
        );
        script(&text, &[REPO, base, head, &run.branch(), WORK_REF])
    };
    let bundle = app.objects.read(&objects::of_run(run.id, "bundle")).await?;
    guest
        .text(
            git(r#"cat >.git/work.bundle; git fetch --quiet --no-tags .git/work.bundle "+$5:$5"
                    rm .git/work.bundle; test "$(git rev-parse "$5")" = "$3" "#),
            bundle,
        )
        .await?;

    let counts =
        guest.text(git(r#"git diff-tree -r --numstat -z "$2" "$3""#), stream::empty()).await?;
    let (mut stat, mut paths) = (Diffstat::default(), Vec::new());
    for entry in counts.split_terminator('\0') {
        let [added, removed, path] = entry.splitn(3, '\t').collect::<Vec<_>>()[..] else {
            continue;
        };
        let count = |digits: &str| u64::from(digits.parse::<u32>().unwrap_or(0));
        stat = Diffstat {
            files: stat.files + 1,
            insertions: stat.insertions + count(added),
            deletions: stat.deletions + count(removed),
        };
        paths.push(format!("/{path}"));
    }
    let risky = format!(
        "select * from (select substr(path, 2), {RUNS_LATER} as sort from unnest($1) as path) files where sort is not null limit $2"
    );
    let risky: Vec<(String, String)> = sqlx::query_as(AssertSqlSafe(risky))
        .bind(paths)
        .bind(MAX_RISKY_FILES)
        .fetch_all(&app.db)
        .await?;
    let risky =
        risky.into_iter().map(|(path, runs_later)| RiskyFile { path, runs_later }).collect();
    run.update(&app.db, |run| {
        (run.progress.diffstat, run.progress.risky_files) = (Some(stat), risky)
    })
    .await?;

    let (diff, target) =
        (git(r#"git diff-tree -r --patch --binary -M "$2" "$3""#), objects::of_run(run.id, "diff"));
    match lasting(
        app.objects.draft(guest.output(diff, stream::empty(), MAX_DIFF_BYTES).await?).await,
    )? {
        Ok(draft) => app.objects.put(&target, &draft).await?,
        // Too large a diff is no reason not to check the work, which can still be pulled.
        Err(_) => app.objects.remove(&target).await?,
    }
    guest.text(git(r#"git checkout --quiet --force -B "$4" "$3""#), stream::empty()).await.map(drop)
}
