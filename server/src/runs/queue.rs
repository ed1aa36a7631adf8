//! The queue. The team with the fewest runs at work goes first, and within a team the oldest.
//!
//! The first in line holds up those behind it, so that a large run is not starved by small ones.

use chrono::{TimeDelta, Utc};
use paddock_protocol::{
    RunId,
    api::{RunOutcome, RunState},
    host_link::Goal,
    run::Supervision,
};

use super::{Locked, StoredRun, documents};
use crate::{App, auth, error::Result, secrets, sessions::create::create_with};

const DEFAULT_TIMEOUT_SECONDS: u32 = 8 * 3600;
const DEFAULT_STALL_SECONDS: u32 = 30 * 60;

pub async fn admit(app: &App) -> Result<()> {
    let late = sqlx::query_scalar!(
        "select id from runs where state = 'queued' and (progress #>> '{attempt,limits,until}')::timestamptz < now()"
    );
    for id in late.fetch_all(&app.db).await? {
        let mut locked = Locked::take(&app.db, id.into()).await?;
        locked
            .stop((RunOutcome::TimedOut, "its deadline passed while it waited for room".to_owned()))
            .await?;
        locked.commit().await?;
    }
    while let Some(id) = first_in_line(app).await? {
        let run = super::load(&app.db, id).await?;
        let Err(error) = start(app, &run).await else { continue };
        let mut locked = run.lock(&app.db).await?;
        match error.code() {
            "no_capacity" | "over_quota" | "no_host" | "busy" => {
                if locked.run.progress.attempt.waiting_for.replace(error.to_string())
                    != Some(error.to_string())
                {
                    locked.commit().await?;
                } else {
                    drop(locked);
                }
                if error.code() == "no_capacity" {
                    return Ok(());
                }
                sqlx::query!(
                    "update runs set retry_at = now() + interval '5 s' where id = $1",
                    id.0
                )
                .execute(&app.db)
                .await?;
            }
            _ if error.is_refusal() => {
                locked
                    .end((RunOutcome::Failed, format!("its session cannot be made: {error}")))
                    .await?;
                locked.commit().await?;
            }
            _ => return Err(error),
        }
    }
    Ok(())
}

/// Nobody is while a run that has finished needs the room to be saved or checked.
async fn first_in_line(app: &App) -> Result<Option<RunId>> {
    let first = sqlx::query_scalar!(
        "select id from runs r
         where state = 'queued' and retry_at <= now() and not exists (
             select from runs other join session_facts f using (session_id) join hosts h on h.id = f.host_id
             where h.online_until > now() and other.state in ('saving', 'checking')
               and (other.progress #>> '{attempt,waiting_for}' is not null
                    or (other.state = 'checking' and other.progress #>> '{attempt,checker}' is null))
         )
         order by (select count(*) from runs where team_id = r.team_id and state not in ('installing', 'queued', 'ended')), queued_at
         limit 1"
    );
    Ok(first.fetch_optional(&app.db).await?.map(RunId))
}

async fn start(app: &App, run: &StoredRun) -> Result<()> {
    let (now, limits) = (Utc::now(), run.progress.attempt.limits);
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
        prices: documents::prices(&app.db, run.team).await?,
        is_sealed: false,
    };
    // The lock keeps a cancellation from leaving a session behind.
    let mut locked = run.lock(&app.db).await?;
    if let Some(session) = run.session {
        locked.supervise(session, Some(Goal::Running), |old| *old = supervision).await?;
        locked.run.state = RunState::Running;
    } else {
        let (owner, key) = (auth::load_user(&app.db, run.owner).await?, format!("run {}", run.id));
        let mut request = run.plan.request.session.clone();
        request.env = secrets::env::open(&app.vault, run.team, &request.env)?;
        let created = create_with(app, &owner, request, Some(&key), |settings| {
            settings.run = Some(supervision);
            settings.access.repository = run.cloned_repo();
        });
        (locked.run.session, locked.run.state) = (Some(created.await?), RunState::Cloning);
    }
    let progress = &mut locked.run.progress;
    progress.started_at.get_or_insert(now);
    (progress.attempt.started_at, progress.attempt.deadline) = (Some(now), deadline);
    locked.commit().await
}
