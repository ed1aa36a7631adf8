//! A run as users see it. Costs, contacts and secrets come from the host's events.

use paddock_protocol::{
    RunId,
    api::{
        Check, Confinement, EventFilter, OtherWork, Report, RiskyFile, Run, RunAttempt, RunOutcome,
        RunState, Summary, User,
    },
    policy::{Mode, Verdict},
    run::{dollars, saved::other_branch},
};
use sqlx::{PgConnection, PgPool};
use tempfile::TempPath;

use super::{
    artifacts, judge,
    progress::{Attempt, Note, Save},
    renewals,
    run::{self, REPO, StoredRun},
    triage::{self, Surroundings},
    watch::denials,
};
use crate::{
    error::{self, Error, Result, RunError},
    platform::{app::App, objects},
    sessions::{self, approvals, timeline},
    trail::{contacts, summary},
};

const MAX_LISTED: i64 = 200;

pub async fn current(db: &PgPool, id: RunId) -> Result<Run> {
    let mut db = db.acquire().await?;
    let run = run::load(&mut *db, id).await?;
    describe(&mut db, &run).await
}

pub async fn describe(db: &mut PgConnection, run: &StoredRun) -> Result<Run> {
    let row = sqlx::query!(
        r#"select t.name as team, u.name as owner, r.created_at, r.ended_at, calls.cost as "cost!", calls.unpriced as "unpriced!",
                  calls.at_fallback_price as "at_fallback_price!",
                  (select wake from sessions where id = r.session_id and goal <> 'deleted') as wake,
                  (select concat(detail ->> 'actor', ', of ', detail ->> 'detail') from events
                   where session_id = r.session_id and kind = 'api' and detail ->> 'action' = 'quarantine.add'
                   order by time desc limit 1) as last_quarantine,
                                    (select id from approvals where session_id = r.session_id and state = 'pending'
                   order by id limit 1) as awaited_approval,
                  (select count(*) from approvals where session_id = r.session_id and state <> 'pending'
                   and not (state = 'approved' and is_delivered)) as "unmade_requests!",
(select name from schedules where id = r.schedule_id) as schedule,
                  exists (select from runs where name = r.name and (id > r.id or team_id <> r.team_id)) as "is_name_shared!"
           from runs r join teams t on t.id = r.team_id join users u on u.id = r.owner_id,
                lateral (select least(coalesce(sum((detail ->> 'cost')::numeric), 0), 1e18)::bigint as cost,
                                count(*) filter (where detail ->> 'cost' is null) as unpriced,
                                count(*) filter (where detail ? 'at_fallback_price') as at_fallback_price
                         from events where session_id in (select unnest(sessions_of_run(r.session_id)))
                           and kind = 'model' and source = 'host') calls
           where r.id = $1"#,
        run.id.0,
    )
    .fetch_optional(&mut *db)
    .await?
    .ok_or(RunError::Purged)?;
    let request = run.plan.request.clone();
    let progress = run.progress.clone();
    let attempt = run.attempt.clone();
    let check = check_of_work(&attempt);
    let (outcome, reason) = attempt.verdict.unzip();
    let cost_usd = progress.cost_usd.max(dollars(row.cost as u64));
    let events_pending = match run.session.zip(attempt.sealed_at).filter(|_| outcome.is_some()) {
        Some((session, sealed_at)) => timeline::events_until(&mut *db, session).await? < sealed_at,
        None => false,
    };
    let woken_since_save = run.state == RunState::Ended
        && row.wake.is_some_and(|wake| {
            progress.saved_wake.map_or(attempt.reopening.is_some(), |saved| saved != wake)
        });
    let mut warnings = judge::warnings(run, row.unpriced, events_pending);
    warnings.extend(judge::fallback_price_warning(row.at_fallback_price));
    warnings.extend(row.last_quarantine.as_deref().map(judge::quarantine_warning));
    warnings
        .extend(judge::unmade_requests_warning(row.unmade_requests).filter(|_| outcome.is_some()));
    warnings.extend(renewals::failure(&mut *db, run).await?.map(judge::renewal_warning));
    let awaited_approval = row.awaited_approval.filter(|_| outcome.is_none());
    let asking = awaited_approval
        .map(|_| format!("it needs a person's approval. See `paddock approvals {}`", run.name));
    let mut described = Run {
        id: run.id,
        name: run.name.clone(),
        team: row.team,
        owner: row.owner,
        state: run.state,
        outcome,
        reason: reason.or(run.hold.clone()).or(asking).or(attempt.waiting_for),
        warnings,
        under_way: attempt.is_under_way || attempt.series.retries > 0,
        artifacts: artifacts::list(&progress),
        issue: request.issue,
        schedule: row.schedule,
        next_step: None,
        attempt: attempt.number,
        attempts: attempts(db, run, cost_usd).await?,
        session: run.session,
        repo: request.repo,
        branch: run.published_branch(),
        agent: request.agent.map(|agent| agent.to_string()),
        prompt: attempt.prompt,
        command: request.command,
        install: request.install.map(|command| progress.install.describe(command)),
        head_commit: progress.head_commit().cloned(),
        saved_at: progress.save.as_ref().map(|save| save.saved_at),
        save_error: judge::unsaved_work(run),
        woken_since_save,
        other_work: other_work(run),
        earlier_saved_at: progress.earlier_save.as_ref().map(|save| save.saved_at),
        check: check.or_else(|| skipped_check(run)),
        check_with_base_tests: attempt.check_with_base_tests,
        diffstat: progress.current_inspection().map(|it| it.diffstat.clone()),
        merge_base: progress.current_inspection().and_then(|it| it.merge_base.clone()),
        base_commit: progress.base_commit,
        baseline: progress.baseline,
        cost_usd,
        events_pending,
        budget_usd: attempt.limits.budget_usd,
        unpriced_calls: row.unpriced,
        last_words: attempt.last_words,
        pull_request: progress.pull_request,
        deadline: attempt.deadline,
        created_at: row.created_at,
        started_at: progress.started_at,
        ended_at: row.ended_at.filter(|_| run.state == RunState::Ended),
    };
    let surroundings = Surroundings {
        has_session: row.wake.is_some(),
        is_name_shared: row.is_name_shared,
        is_asking: awaited_approval.is_some(),
    };
    described.next_step = Some(triage::next_step(run, &described, surroundings));
    Ok(described)
}

/// What the run's session is made of and allowed now.
pub(super) async fn confinement(db: &mut PgConnection, run: &StoredRun) -> Result<Confinement> {
    let session = sessions::load(&mut *db, run.session()?).await?.session;
    let layer = sqlx::query_scalar!("select layer_id from sessions where id = $1", session.id.0);
    let request = &run.plan.request;
    let for_stages =
        request.check_secrets.iter().chain(&request.setup_secrets).map(ToString::to_string);
    Ok(Confinement {
        template: session.template,
        built_on: run
            .plan
            .install
            .as_ref()
            .and_then(|it| it.from.as_ref())
            .map(ToString::to_string),
        template_layer: layer.fetch_one(db).await?,
        policy_name: session.policy_name,
        policy: session.policy,
        secrets: session.secrets.into_iter().chain(for_stages).collect(),
    })
}

/// All that people have asked of the run, in order.
pub(super) async fn prompts(db: &PgPool, run: &StoredRun) -> Result<Vec<String>> {
    let all = all_attempts(&mut *db.acquire().await?, run).await?;
    let prompts = all.iter().flat_map(|attempt| {
        let own = attempt.prompt.iter().filter(|_| attempt.series.retries == 0);
        own.chain(attempt.instructions.given_by_people())
    });
    Ok(prompts.cloned().collect())
}

/// Earlier attempts lack the long texts that only their own steps needed.
async fn all_attempts(db: &mut PgConnection, run: &StoredRun) -> Result<Vec<Attempt>> {
    let earlier = sqlx::query_scalar!(
        r#"select progress - array['check_output', 'failed_check', 'ci_report'] as "progress!"
           from run_attempts where run_id = $1 and number < $2 order by number"#,
        run.id.0,
        run.attempt.number
    );
    let earlier = earlier.fetch_all(db).await?.into_iter().map(serde_json::from_value);
    Ok(earlier.chain([Ok(*run.attempt.clone())]).collect::<Result<_, _>>()?)
}

async fn attempts(
    db: &mut PgConnection,
    run: &StoredRun,
    total_usd: f64,
) -> Result<Vec<RunAttempt>> {
    let all = all_attempts(db, run).await?;
    let costs_after = all.iter().skip(1).map(|next| next.cost_before_usd).chain([total_usd]);
    let attempts = all.iter().zip(costs_after).map(|(attempt, after)| RunAttempt {
        commit: attempt.commit.clone(),
        check: check_of_work(attempt),
        cost_usd: dollars(((after - attempt.cost_before_usd) * 1e6).round() as u64),
    });
    Ok(attempts.collect())
}

fn other_work(run: &StoredRun) -> Vec<OtherWork> {
    let Some(save) = &run.progress.save else { return Vec::new() };
    let others = save.others.iter().map(|(name, commit)| OtherWork {
        branch: other_branch(&run.published_branch(), name),
        commit: commit.clone(),
        is_candidate: save.notes.contains(&Note::Candidate(name.clone())),
    });
    others.collect()
}

/// A check of the base commit says nothing of an attempt that was cut short before it had changed anything.
fn check_of_work(attempt: &Attempt) -> Option<Check> {
    let has_finished = matches!(attempt.ending, Some((RunOutcome::Succeeded, _)));
    attempt.check.clone().filter(|_| has_finished || attempt.commit.is_some())
}

/// The check as it is reported for a run that has a check, and has ended without running it.
fn skipped_check(run: &StoredRun) -> Option<Check> {
    let attempt = &run.attempt;
    let output = match (&attempt.save_error, &attempt.inspection_error) {
        (Some(_), _) => "its work could not be saved",
        (_, Some(error)) => error,
        _ if attempt.check.is_some() => "the run changed nothing, so there was no work to check",
        _ => "the run ended before its check",
    };
    let command = run.plan.request.check.clone().filter(|_| run.state == RunState::Ended)?;
    Some(Check { command, passed: false, exit_code: None, output: output.to_owned() })
}

pub async fn of(app: &App, user: &User, run: &StoredRun) -> Result<Report> {
    let mut summary = Summary::default();
    let mut contacts = Vec::new();
    let mut is_open = false;
    let mut asked = Vec::new();
    if let Some(session) = run.session {
        let filter = EventFilter {
            session: Some(session.to_string()),
            own: Some(true),
            ..EventFilter::default()
        };
        summary = summary::of(&app.db, &timeline::search(&app.db, user, filter).await?, MAX_LISTED)
            .await?;
        contacts = denials::contacts(&app.db, run, session).await?;
        asked = approvals::store::records_of(&app.db, session).await?;
        is_open = sessions::load(&app.db, session).await?.policy.mode == Mode::Observe;
    }
    for builder in &run.progress.environment.builders {
        contacts.extend(contacts::list(&app.db, *builder, None).await?);
    }
    contacts.retain(|contact| contact.verdict != Verdict::Allowed);
    let (observed, denied) =
        contacts.into_iter().partition(|contact| contact.verdict.went_through());
    summary.destinations.retain(|visited| visited.verdict.went_through());
    // The checkout wrote every file of the repository, so for those files only the diff says anything.
    let is_outside_diff = |path: &str| {
        path.strip_prefix(REPO)
            .is_none_or(|rest| rest.starts_with("/.git/") || !rest.starts_with('/'))
    };
    let outside = summary.files.into_iter().filter(|file| is_outside_diff(&file.path));
    let outside = outside
        .filter_map(|file| Some(RiskyFile { runs_later: file.runs_later?, path: file.path }));
    let inside =
        run.progress.current_inspection().into_iter().flat_map(|it| it.risky_files.clone());
    let mixed = run.progress.save.as_ref().map(Save::mixed).unwrap_or_default();
    let setup_files = run.progress.setup.iter().flat_map(|setup| setup.files.clone());
    let setup_files = setup_files.filter(|path| !mixed.contains(&path.as_str())).collect();
    Ok(Report {
        run: describe(&mut *app.db.acquire().await?, run).await?,
        destinations: summary.destinations,
        denied,
        is_open,
        observed,
        setup_files,
        secrets: summary.secrets,
        approvals: asked,
        risky_files: inside.chain(outside).collect(),
        gaps: summary.gaps,
    })
}

/// The saved work, or with `earlier` the save that was kept beside it.
pub async fn bundle(app: &App, run: &StoredRun, earlier: bool) -> Result<TempPath> {
    let save = if earlier { &run.progress.earlier_save } else { &run.progress.save };
    let object = save.as_ref().and_then(|save| save.object.as_ref());
    match download(app, run, object).await? {
        Some(file) => Ok(file),
        None if earlier => Err(no_work(format!("{} has no earlier save", run.name))),
        None if run.state != RunState::Ended => {
            Err(no_work(format!("{} has saved no work yet", run.name)))
        }
        None => Err(no_result(run)),
    }
}

/// A bundle with nothing but the result. A forge keeps every object that it is sent, and a stash may hold
/// what the set-up left.
pub async fn result_bundle(app: &App, run: &StoredRun) -> Result<TempPath> {
    if run.progress.save.as_ref().is_none_or(|save| save.others.is_empty()) {
        return bundle(app, run, false).await;
    }
    let object = run.progress.current_inspection().and_then(|it| it.result_object.as_ref());
    download(app, run, object).await?.ok_or_else(|| {
        no_work(format!(
            "the result of {0} could not be set apart from its other work. `paddock pull {0}`, and push it yourself",
            run.name
        ))
    })
}

/// `None` if there is no such object, or the object is empty.
pub(super) async fn download(
    app: &App,
    run: &StoredRun,
    object: Option<&String>,
) -> Result<Option<TempPath>> {
    let Some(object) = object else { return Ok(None) };
    let file = error::unless_missing(app.objects.get(&objects::of_run(run.id, object)).await)?;
    if file.is_none() && !run::load(&app.db, run.id).await?.progress.objects().contains(object) {
        return Err(run::superseded());
    }
    Ok(file.filter(|file| file.metadata().is_ok_and(|file| file.len() > 0)))
}

/// The error for an ended run whose result is the base commit, or whose saved result cannot be found.
pub fn no_result(run: &StoredRun) -> Error {
    let name = &run.name;
    let progress = &run.progress;
    let has_other_work = progress.earlier_save.is_some()
        || progress.save.as_ref().is_some_and(|it| !it.others.is_empty());
    no_work(match judge::unsaved_work(run) {
        _ if progress.head_commit().is_some() => {
            format!("the work of {name} is missing from the object store")
        }
        Some(why) => format!(
            "the work of {name} could not be saved: {why}. `paddock cp {name}:/workspace .` copies what its session has"
        ),
        None if has_other_work => {
            format!(
                "{name} has no result, but other work of it was saved. `paddock pull {name}` brings that"
            )
        }
        None => format!("{name} has changed nothing"),
    })
}

pub(super) fn no_work(why: String) -> Error {
    RunError::NoWork(why).into()
}
