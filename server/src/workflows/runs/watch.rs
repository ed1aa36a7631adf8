//! Watching a run that is at work: for cutoffs, for its first call to a model, and for what needs attention.

use std::{convert::Infallible, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    RunId, SessionId,
    api::{RunOutcome, RunState, SessionState},
    host_link::Goal,
    run::Cutoff,
};
use paddock_text::money;
use tokio::time::{sleep, timeout};

use super::{
    judge::FirstCall,
    progress::{self, Verdict},
    run::{self, StoredRun},
};
use crate::{
    error::Result,
    platform::{app::App, changes::Change, clock},
    sessions::{
        self, RECHECK, StoredSession,
        timeline::{self, events_until},
    },
    trail::{contacts, webhooks},
};

/// The time limit for an agent's first call to its model.
const FIRST_CALL_LIMIT: TimeDelta = TimeDelta::minutes(5);
/// Agents also make calls that they can do without, so a refusal counts only if nothing works after the
/// refusal.
const REFUSAL_PATIENCE: TimeDelta = TimeDelta::seconds(10);
const ALERT_INTERVAL: Duration = Duration::from_secs(10);
/// A host's events trail its guests' output by a moment. Later events are marked as still arriving.
const EVENTS_PATIENCE: Duration = Duration::from_secs(10);
const EVENTS_POLL: Duration = Duration::from_millis(100);
const MAX_ALERTS: usize = 5;

/// Why the host has ended the run, if it has.
pub fn cutoff(run: &StoredRun, stored: &StoredSession) -> Option<Verdict> {
    let stall = stored.run.as_ref()?.stall_seconds.unwrap_or_default();
    Some(match stored.cutoff? {
        Cutoff::TimedOut => timed_out(),
        Cutoff::Stalled => {
            (RunOutcome::Stalled, format!("it printed nothing and called no model for {stall} s"))
        }
        Cutoff::OverBudget => {
            let budget = money(run.attempt.limits.budget_usd.unwrap_or_default());
            (
                RunOutcome::OverBudget,
                format!("its next call could have passed its budget of {budget}"),
            )
        }
    })
}

fn timed_out() -> Verdict {
    (RunOutcome::TimedOut, "it reached its deadline".to_owned())
}

/// Does `work` in a session, unless it turns out that the work can no longer finish.
pub async fn unless_cut_off<T>(
    app: &App,
    run: &StoredRun,
    session: SessionId,
    work: impl Future<Output = Result<T>>,
) -> Result<Result<T, Verdict>> {
    let ours = [Change::Fact { session }, Change::Run(run.id)];
    let mut changes = app.changes.subscribe(move |change| ours.contains(&change));
    let watch = async {
        loop {
            // A database that is away ends nothing.
            if let Ok(Some(verdict)) = obstacle(app, run, session).await {
                return verdict;
            }

            let _ = timeout(RECHECK, changes.next()).await;
        }
    };
    tokio::select! {
        verdict = watch => Ok(Err(verdict)),
        done = work => done.map(Ok),
    }
}

async fn obstacle(app: &App, run: &StoredRun, session: SessionId) -> Result<Option<Verdict>> {
    let stored = sessions::load(&app.db, session).await?;
    let stop = run::load(&app.db, run.id).await?.attempt.stop;
    let is_late = stored
        .run
        .as_ref()
        .and_then(|run| run.deadline)
        .is_some_and(|deadline| deadline < clock::now());
    let interrupted = |why: String| Some((RunOutcome::Interrupted, why));
    let why = stored.session.detail.clone().unwrap_or_default();
    Ok(match stored.session.state {
        // An agent is asked to stop, by its host. No other step needs to be asked.
        _ if stop.is_some() && run.state != RunState::Running => stop,
        SessionState::Paused if is_late => Some(timed_out()),
        SessionState::Paused if stored.is_held => {
            interrupted(format!("its host paused it, because {why}"))
        }
        SessionState::Stopped => interrupted("its session was stopped".to_owned()),
        SessionState::Failed => interrupted(format!("its session failed: {why}")),
        SessionState::Deleting | SessionState::Deleted => {
            interrupted("its session was deleted".to_owned())
        }
        _ => None,
    })
}

/// A host that is silent may well be at work, so a run waits for the host. The wait ends only if someone has
/// cancelled the run or deleted its session, and the host stays away.
pub async fn until_abandoned(app: &App, id: RunId) -> Verdict {
    let look = async || {
        let run = run::load(&app.db, id).await.ok()?;
        let stored = sessions::load(&app.db, run.session?)
            .await
            .ok()
            .filter(|it| !it.session.host_online)?;
        run.attempt.stop.or((stored.goal == Goal::Deleted)
            .then(|| (RunOutcome::Interrupted, "its session was deleted".to_owned())))
    };
    let mut was_abandoned = false;
    loop {
        clock::sleep(ALERT_INTERVAL).await;
        let verdict = look().await;
        if let (true, Some(verdict)) =
            (std::mem::replace(&mut was_abandoned, verdict.is_some()), verdict)
        {
            return verdict;
        }
    }
}

/// Waits a moment for the events of all that the agent did, and returns whether they have arrived.
pub async fn await_events(app: &App, run: &StoredRun) -> Result<bool> {
    await_events_until(app, run.session()?, run.attempt.sealed_at.unwrap_or_default()).await
}

async fn await_events_until(app: &App, session: SessionId, time: DateTime<Utc>) -> Result<bool> {
    let arrival = async {
        while timeline::events_until(&app.db, session).await? < time {
            sleep(EVENTS_POLL).await;
        }
        Ok(true)
    };
    clock::timeout(EVENTS_PATIENCE, arrival).await.unwrap_or(Ok(false))
}

/// A line to add to a failure, which a denial often explains.
pub async fn denials(app: &App, session: SessionId) -> Result<String> {
    await_events_until(app, session, clock::now()).await?;
    let denied = denied_destinations(app, session).await?;
    Ok(if denied.is_empty() {
        String::new()
    } else {
        format!("\nIt was denied {}. `--allow` lets a run reach more", denied.join(", "))
    })
}

async fn denied_destinations(app: &App, session: SessionId) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for contact in contacts::list(&app.db, session, None).await? {
        // A request from which a tool was removed went through.
        if !contact.verdict.went_through()
            && contact.kind != "tool"
            && names.len() < MAX_ALERTS
            && !names.contains(&contact.destination)
        {
            names.push(contact.destination);
        }
    }
    Ok(names)
}

/// Waits for the first model call, and from then on tells webhooks what needs attention.
pub async fn monitor(app: &App, run: &StoredRun) -> Infallible {
    let mut is_under_way = run.attempt.is_under_way;
    let mut began = clock::now();
    loop {
        clock::sleep(if is_under_way { ALERT_INTERVAL } else { Duration::from_millis(300) }).await;
        let attended = match is_under_way {
            true => alert(app, run).await,
            false => {
                judge_start(app, run, &mut began).await.map(|is_decided| is_under_way = is_decided)
            }
        };
        if let Err(error) = attended {
            tracing::debug!(run = %run.id, "{error}");
        }
    }
}

/// How the agent's first call to its model went, by the host's evidence. A command needs no model.
pub async fn first_call(app: &App, run: &StoredRun) -> Result<FirstCall> {
    let Some(secret) = &run.plan.secret else { return Ok(FirstCall::Worked) };
    // This time is read first, so that a call which arrives meanwhile is not missed.
    let known_until = events_until(&app.db, run.session()?).await?;
    let call = sqlx::query!(
        r#"select time, detail ->> 'destination' as "destination!", (detail ->> 'status')::int as "status!", detail ->> 'reason' as reason
           from events
           where session_id = $1 and time >= $2 and source = 'host' and kind = 'http' and detail ->> 'method' = 'POST'
             and (detail -> 'secrets' ? $3 or detail ->> 'reason' is not null)
             and (detail ->> 'status')::int between 200 and 428
           order by (detail ->> 'status')::int < 300 and detail -> 'secrets' ? $3 desc, time limit 1"#,
        run.session()?.0,
        // The host's clock may be a little behind.
        run.attempt.started_at.unwrap_or_default() - TimeDelta::seconds(1),
        secret.as_str(),
    );
    let Some(call) = call.fetch_optional(&app.db).await? else { return Ok(FirstCall::Awaited) };
    let why = match (call.status, call.reason) {
        (..300, _) => return Ok(FirstCall::Worked),
        (_, Some(reason)) => format!("its call to {} was refused: {reason}", call.destination),
        (status @ (401 | 403), None) => format!(
            "{} answered {status}. Check the key, and set it with `paddock secret set {secret}`",
            call.destination
        ),
        (status, None) => format!("{} answered its first call with {status}", call.destination),
    };
    Ok(FirstCall::Refused { why, is_final: known_until - call.time > REFUSAL_PATIENCE })
}

/// Marks the run as under way, or stops the run if its first call has failed. Returns whether either
/// happened.
async fn judge_start(app: &App, run: &StoredRun, began: &mut DateTime<Utc>) -> Result<bool> {
    // The evidence cannot come while the host is away, nor the call while the session is paused.
    let session = sessions::load(&app.db, run.session()?).await?.session;
    if !session.host_online || session.state != SessionState::Running {
        *began = clock::now();
        return Ok(false);
    }
    let known_until = events_until(&app.db, session.id).await?;
    let failure = match first_call(app, run).await? {
        FirstCall::Worked => None,
        FirstCall::Refused { why, is_final: true } => Some(why),
        _ if known_until - *began > FIRST_CALL_LIMIT => {
            Some("no call to its model worked in the first five minutes".to_owned())
        }
        _ => return Ok(false),
    };
    let mut locked = run.lock(&app.db).await?;
    match failure {
        Some(why) => locked.stop((RunOutcome::Failed, why)).await?,
        None if locked.run.attempt.job.as_deref() != Some(progress::AGENT_JOB) => return Ok(false),
        None => locked.run.note_under_way(),
    }
    locked.commit().await.map(|()| true)
}

async fn alert(app: &App, run: &StoredRun) -> Result<()> {
    let session = sessions::load(&app.db, run.session()?).await?.session;
    let told = run::load(&app.db, run.id).await?.attempt.alerts;
    if told.len() >= 2 * MAX_ALERTS || !webhooks::exist(&app.db, run.team).await? {
        return Ok(());
    }
    let denied = denied_destinations(app, session.id)
        .await?
        .into_iter()
        .map(|name| format!("it was denied {name}"));
    let troubles = [
        (session.audit_healthy, "its audit has a gap"),
        (session.host_online, "its host is offline"),
    ];
    let troubles =
        troubles.into_iter().filter(|(is_fine, _)| !is_fine).map(|(_, note)| note.to_owned());
    for note in denied.chain(troubles).filter(|note| !told.contains(note)) {
        let mut locked = run.lock(&app.db).await?;
        locked.notify(webhooks::NEEDS_ATTENTION, Some(&note)).await?;
        locked.run.attempt.alerts.push(note);
        locked.commit().await?;
    }
    Ok(())
}
