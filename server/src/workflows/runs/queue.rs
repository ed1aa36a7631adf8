//! The queue. The team with the fewest runs at work goes first, and within a team the oldest.
//!
//! The first in line holds up those behind it, so that a large run is not starved by small ones.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    RunId,
    api::{RunOutcome, RunState},
    host_link::Goal,
    run::Supervision,
};

use super::{StoredRun, locked::Locked, machine::Event};
use crate::{
    catalog::{run_settings, secrets::env},
    error::Result,
    identity::users,
    platform::{app::App, clock, job_failures},
    sessions::create::create_with,
};

pub const JOB: &str = "queue of runs";
const DEFAULT_TIMEOUT_SECONDS: u32 = 8 * 3600;
const DEFAULT_STALL_SECONDS: u32 = 30 * 60;

/// What the queue does after it has tried the first in line.
enum Next {
    GoOn,
    /// This run cannot start now, and need not hold up the others.
    PassOver,
    Wait,
}

pub async fn admit(app: &App) -> Result<()> {
    end_late(app).await?;
    while let Some(id) = first_in_line(app).await? {
        let next = try_first(app, id).await;
        if !next.as_ref().is_err_and(|error| error.code() == "superseded") {
            job_failures::record(&app.db, JOB, &format!("run {id}"), &next).await;
        }
        match next {
            Ok(Next::GoOn) => {}
            Ok(Next::Wait) => break,
            Ok(Next::PassOver) | Err(_) => {
                sqlx::query!(
                    "update runs set retry_at = now() + interval '5 s' where id = $1",
                    id.0
                )
                .execute(&app.db)
                .await?;
            }
        }
    }
    Ok(())
}

/// The times are compared here, since one that Postgres cannot read would fail the query for every run.
async fn end_late(app: &App) -> Result<()> {
    let queued = sqlx::query!(
        "select distinct on (r.id) r.id, a.progress #>> '{limits,until}' as until
         from runs r join run_attempts a on a.run_id = r.id where r.state = 'queued' order by r.id, a.number desc"
    );
    let has_passed = |until: &str| until.parse::<DateTime<Utc>>().is_ok_and(|it| it < clock::now());
    let mut late = queued.fetch_all(&app.db).await?;
    late.retain(|row| row.until.as_deref().is_some_and(has_passed));
    let due =
        job_failures::due(&app.db, "late runs", late, |row| format!("run {}", row.id)).await?;
    for (row, attempt) in due {
        let ended = async {
            let mut locked = Locked::take(&app.db, row.id.into()).await?;
            if locked.run.state == RunState::Queued {
                let reason = "its deadline passed while it waited for room".to_owned();
                locked.stop((RunOutcome::TimedOut, reason)).await?;
            }
            locked.commit().await
        };
        attempt.finish(&app.db, &ended.await).await;
    }
    Ok(())
}

async fn try_first(app: &App, id: RunId) -> Result<Next> {
    let run = super::load(&app.db, id).await?;
    if run.state != RunState::Queued {
        return Ok(Next::GoOn);
    }
    let Err(error) = start(app, &run).await else { return Ok(Next::GoOn) };
    match error.code() {
        code @ ("no_capacity" | "over_quota" | "no_host" | "busy") => {
            let reason = Some(error.to_string());
            if run.attempt.waiting_for != reason {
                run.update(&app.db, |run| run.attempt.waiting_for = reason).await?;
            }
            Ok(if code == "no_capacity" { Next::Wait } else { Next::PassOver })
        }
        _ if error.is_refusal() => {
            let verdict = (RunOutcome::Failed, format!("its session cannot be made: {error}"));
            run.store(app, Event::Aborted { verdict, save_error: None }).await.map(|()| Next::GoOn)
        }
        _ => Err(error),
    }
}

/// Nobody is while a run that has finished needs the room to be saved or checked.
async fn first_in_line(app: &App) -> Result<Option<RunId>> {
    let first = sqlx::query_scalar!(
        "select id from runs r
         where state = 'queued' and retry_at <= now() and not exists (
             select from runs other join session_facts f using (session_id) join hosts h on h.id = f.host_id,
                  lateral (select progress from run_attempts where run_id = other.id order by number desc limit 1) attempt
             where h.online_until > now() and other.state in ('saving', 'checking')
               and not exists (select from job_failures where subject = 'run ' || other.id)
               and (attempt.progress ->> 'waiting_for' is not null
                    or (other.state = 'checking' and attempt.progress ->> 'helper' is null))
         )
         order by (select count(*) from runs where team_id = r.team_id and state not in ('installing', 'queued', 'ended')), queued_at
         limit 1"
    );
    Ok(first.fetch_optional(&app.db).await?.map(RunId))
}

async fn start(app: &App, run: &StoredRun) -> Result<()> {
    let (now, limits) = (clock::now(), run.attempt.limits);
    let timeout =
        limits.timeout_seconds.or(limits.until.is_none().then_some(DEFAULT_TIMEOUT_SECONDS));
    let deadline = timeout
        .map(|seconds| now + TimeDelta::seconds(seconds.into()))
        .into_iter()
        .chain(limits.until)
        .min();
    let supervision = Supervision {
        jobs: run.job_prefix(),
        deadline,
        stall_seconds: Some(limits.stall_seconds.unwrap_or(DEFAULT_STALL_SECONDS)),
        budget: limits.budget_usd.map(|dollars| (dollars * 1e6).round() as u64),
        prices: run_settings::prices(&app.db, run.team).await?,
        is_sealed: false,
    };
    // The lock keeps a cancellation from leaving a session behind.
    let mut locked = run.lock(&app.db).await?;
    let session = if let Some(session) = run.session {
        locked.supervise(session, Some(Goal::Running), |old| *old = supervision).await?;
        session
    } else {
        let owner = users::load(&app.db, run.owner).await?;
        let key = format!("run {}", run.id);
        let mut request = run.plan.request.session.clone();
        request.env = env::open(&app.vault, run.team, &request.env)?;
        let created = create_with(app, &owner, request, Some(&key), |settings| {
            settings.run = Some(supervision);
            settings.access.repository = run.cloned_repo();
        });
        created.await?
    };
    locked.apply(Event::Admitted { session, at: now, deadline }).await?;
    locked.commit().await
}
