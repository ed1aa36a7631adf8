//! Following an agent's calls while the agent works: whether it is under way, and what its provider fails.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::api::{RunOutcome, SessionState};
use sqlx::PgPool;

use super::{
    calls::{self, Call, MAX_CALLS},
    main_model::MainModel,
};
use crate::{
    error::Result,
    platform::{app::App, clock},
    sessions::{self, timeline::watch_events_until},
    workflows::runs::{log, run::StoredRun},
};

/// The time limit for an agent's first call to its model.
const FIRST_CALL_LIMIT: TimeDelta = TimeDelta::minutes(5);
/// Agents also make calls that they can do without, so a refusal counts only if nothing works after the
/// refusal.
const REFUSAL_PATIENCE: TimeDelta = TimeDelta::seconds(10);
/// How long after a side call the call to the main model may come, if the run names no model.
const SIDE_CALL_LEAD: TimeDelta = TimeDelta::seconds(5);
/// How long a call to the model that the run names is waited for. The name may be an unknown alias.
const NAMED_CALL_PATIENCE: TimeDelta = TimeDelta::seconds(30);
/// A provider that fails for this long is given as what the run waits for.
const OUTAGE_PATIENCE: TimeDelta = TimeDelta::seconds(30);

/// How the main model has done since the agent was last launched.
pub async fn main_model(db: &PgPool, run: &StoredRun) -> Result<MainModel> {
    let calls = calls::load(db, run).await?;
    let mut main = MainModel::of(&calls, run.named_model());
    // The failures of a long outage can crowd out the answers that came before.
    main.has_answered |= calls.len() >= MAX_CALLS / 2 && run.attempt.is_under_way;
    Ok(main)
}

/// Marks the run as under way, or stops the run if its first call has failed. `began` is since when the agent
/// has had the chance to make that call.
pub async fn judge_start(app: &App, run: &StoredRun, began: &mut DateTime<Utc>) -> Result<()> {
    // The evidence cannot come while the host is away, nor the call while the session is paused.
    let session = sessions::load(&app.db, run.session()?).await?.session;
    if !session.host_online || session.state != SessionState::Running {
        *began = clock::now();
        return Ok(());
    }
    // This time is read first, so that a call which arrives meanwhile is not missed.
    let known_until = watch_events_until(app, session.id).await?;
    let main = main_model(&app.db, run).await?;
    let lead = run.named_model().map_or(SIDE_CALL_LEAD, |_| NAMED_CALL_PATIENCE);
    let failure = match (main.worked_at, main.failing) {
        _ if run.profile().is_none() => None,
        (Some(worked_at), _) if main.is_named || known_until - worked_at > lead => None,
        (Some(_), _) => return Ok(()),
        (None, Some((failure, _))) if failure.is_transient => {
            *began = clock::now();
            return Ok(());
        }
        (None, Some((failure, since))) if known_until - since > REFUSAL_PATIENCE => {
            Some(failure.why)
        }
        // An agent with no secret may have its model where the host sees no calls.
        (None, None) if run.plan.secret.is_none() && known_until - *began > lead => None,
        _ if known_until - *began > FIRST_CALL_LIMIT => {
            Some("no call to its model worked in the first five minutes".to_owned())
        }
        _ => return Ok(()),
    };
    let mut locked = run.lock(&app.db).await?;
    match failure {
        Some(why) => locked.stop((RunOutcome::Failed, why)).await?,
        None if locked.run.attempt.job != Some(run.attempt.outages.job()) => return Ok(()),
        None => locked.run.note_under_way(),
    }
    locked.commit().await
}

/// An agent that has ended within moments may have worked without having been seen to be under way.
pub async fn judge_brief_start(app: &App, run: &StoredRun) -> Result<()> {
    if run.attempt.is_under_way || run.profile().is_none() {
        return Ok(());
    }
    super::await_events(app, run).await?;
    let main = main_model(&app.db, run).await?;
    let is_main = main.is_named || run.named_model().is_none() || main.has_worked_with_any;
    if main.worked_at.is_some() && is_main {
        run.update(&app.db, StoredRun::note_under_way).await?;
    }
    Ok(())
}

/// Puts the provider's latest failures in the log, since some agents try again in silence. Also keeps up to
/// date whether the run waits for its provider.
pub async fn note_failures(db: &PgPool, run: &StoredRun) -> Result<()> {
    let calls = calls::load(db, run).await?;
    let main = MainModel::of(&calls, run.named_model());
    let is_lasting =
        main.failing.as_ref().is_some_and(|(_, since)| clock::now() - *since > OUTAGE_PATIENCE);
    let waiting_for = main
        .outage()
        .filter(|_| is_lasting)
        .map(|why| format!("{why}, and the agent is trying again"));
    let noted_until = run.attempt.outages.noted_until;
    let note = describe_failures(calls.iter().filter(|call| Some(call.time) > noted_until));
    if note.is_none() && waiting_for == run.attempt.waiting_for {
        return Ok(());
    }
    let mut locked = run.lock(db).await?;
    locked.run.attempt.waiting_for = waiting_for;
    if let Some(note) = note
        && log::note_between_lines(&mut locked.tx, run.id, &note).await?
    {
        locked.run.attempt.outages.noted_until = calls.last().map(|call| call.time);
    }
    locked.commit().await
}

fn describe_failures<'a>(calls: impl Iterator<Item = &'a Call>) -> Option<String> {
    let mut count = 0;
    let mut latest = None;
    for call in calls {
        let Some(failure) = call.failure().filter(|it| it.is_transient) else { continue };
        // A call that fails with a status has two events.
        count += usize::from(call.is_request || failure.is_in_stream);
        latest = Some(&failure.why);
    }
    match count {
        0 => None,
        1 => Some(format!("a call to a model failed: {}", latest?)),
        _ => Some(format!("{count} calls to a model failed. The last: {}", latest?)),
    }
}
