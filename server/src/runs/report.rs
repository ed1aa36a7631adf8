//! A run as users see it. Costs, contacts and secrets come from the host's events.

use paddock_protocol::{
    api::{EventFilter, Report, RiskyFile, Run, RunState, Summary, User},
    policy::Verdict,
    run::dollars,
};
use sqlx::PgConnection;
use tempfile::TempPath;

use super::{StoredRun, guest::REPO};
use crate::{
    App,
    error::{Error, Result},
    events::{query::Search, summary},
    objects,
    policies::contacts,
};

const MAX_LISTED: i64 = 200;

pub async fn describe(db: &mut PgConnection, run: &StoredRun) -> Result<Run> {
    let row = sqlx::query!(
        r#"select t.name as team, u.name as owner, r.created_at, r.ended_at, calls.cost as "cost!", calls.unpriced as "unpriced!"
           from runs r join teams t on t.id = r.team_id join users u on u.id = r.owner_id,
                lateral (select least(coalesce(sum((detail ->> 'cost')::numeric), 0), 1e18)::bigint as cost,
                                count(*) filter (where detail ->> 'cost' is null) as unpriced
                         from events where session_id in (select unnest(sessions_of_run(r.session_id)))
                           and kind = 'model' and source = 'host') calls
           where r.id = $1"#,
        run.id.0,
    ).fetch_one(db).await?;
    let (request, progress) = (run.plan.request.clone(), run.progress.clone());
    let attempt = progress.attempt;
    let (outcome, reason) = attempt.verdict.filter(|_| run.state == RunState::Ended).unzip();
    Ok(Run {
        id: run.id,
        name: run.name.clone(),
        team: row.team,
        owner: row.owner,
        state: run.state,
        outcome,
        reason: reason.or(attempt.waiting_for),
        under_way: attempt.is_under_way,
        attempt: attempt.number,
        session: run.session,
        repo: request.repo,
        branch: run.branch(),
        agent: request.agent.map(|agent| agent.to_string()),
        prompt: attempt.prompt,
        command: request.command,
        base_commit: progress.base_commit,
        head_commit: progress.head_commit,
        saved_at: progress.saved_at,
        save_error: attempt.save_error,
        check: attempt.check,
        diffstat: progress.diffstat,
        cost_usd: progress.cost_usd.max(dollars(row.cost as u64)),
        budget_usd: attempt.limits.budget_usd,
        unpriced_calls: row.unpriced,
        last_words: attempt.last_words,
        pull_request: progress.pull_request,
        deadline: attempt.deadline,
        created_at: row.created_at,
        started_at: progress.started_at,
        ended_at: row.ended_at,
    })
}

pub async fn of(app: &App, user: &User, run: &StoredRun) -> Result<Report> {
    let (mut summary, mut denied) = (Summary::default(), Vec::new());
    if let Some(session) = run.session {
        let filter = EventFilter {
            session: Some(session.to_string()),
            own: Some(true),
            ..EventFilter::default()
        };
        summary =
            summary::of(&app.db, &Search::new(&app.db, user, filter).await?, MAX_LISTED).await?;
        denied = contacts::list(&app.db, session, None).await?;
    }
    denied.retain(|contact| contact.verdict != Verdict::Allowed);
    summary.destinations.retain(|visited| visited.verdict != Verdict::Denied);
    // The checkout wrote every file of the repository, so for those only the diff says anything.
    let is_outside_diff = |path: &str| {
        path.strip_prefix(REPO)
            .is_none_or(|rest| rest.starts_with("/.git/") || !rest.starts_with('/'))
    };
    let outside = summary.files.into_iter().filter(|file| is_outside_diff(&file.path));
    let outside = outside
        .filter_map(|file| Some(RiskyFile { runs_later: file.runs_later?, path: file.path }));
    Ok(Report {
        run: describe(&mut *app.db.acquire().await?, run).await?,
        destinations: summary.destinations,
        denied,
        secrets: summary.secrets,
        risky_files: run.progress.risky_files.iter().cloned().chain(outside).collect(),
        gaps: summary.gaps,
    })
}

/// `kind` is `bundle` or `diff`.
pub async fn file(app: &App, run: &StoredRun, kind: &str) -> Result<TempPath> {
    let (file, name) = (
        objects::unless_missing(app.objects.get(&objects::of_run(run.id, kind)).await)?,
        &run.name,
    );
    let why = match (
        file.filter(|file| file.metadata().is_ok_and(|file| file.len() > 0)),
        run.state,
    ) {
        (Some(file), state) if state == RunState::Ended || kind == "bundle" => return Ok(file),
        (_, RunState::Ended) if run.progress.head_commit.is_none() => {
            format!("{name} has changed nothing")
        }
        (_, RunState::Ended) => format!(
            "the diff of {name} is over 64 MiB, or could not be made. `paddock pull {name}` gets its work"
        ),
        _ if kind == "bundle" => format!("{name} has saved no work yet"),
        _ => format!(
            "{name} has a diff once it has ended. `paddock pull {name}` gets what has been saved so far"
        ),
    };
    Err(Error::conflict("no_work", why))
}
