//! Watching a run that is at work: for cutoffs, for its first call to a model, and for what needs attention.

mod calls;
pub mod denials;
pub mod looping;
mod main_model;
pub mod provider;

use std::{convert::Infallible, time::Duration};

use paddock_protocol::{
    RunId, SessionId,
    api::{RunOutcome, RunState, SessionState},
    host_link::Goal,
    run::Cutoff,
};
use paddock_text::money;
use tokio::time::timeout;

use super::{
    progress::Verdict,
    renewals,
    run::{self, StoredRun},
};
use crate::{
    error::Result,
    platform::{app::App, changes::Change, clock},
    sessions::{
        self, RECHECK, StoredSession,
        timeline::{self, EVENTS_PATIENCE},
    },
    trail::webhooks,
};

const START_POLL: Duration = Duration::from_millis(300);
const ALERT_INTERVAL: Duration = Duration::from_secs(10);
const REQUEST_DELAY: Duration = Duration::from_secs(1);

const MAX_ALERTS: usize = 2 * denials::MAX_NAMED;

/// Why the host has ended the run, if it has.
pub fn cutoff(run: &StoredRun, stored: &StoredSession) -> Option<Verdict> {
    let stall = stored.run.as_ref()?.stall_seconds.unwrap_or_default();
    Some(match stored.cutoff? {
        Cutoff::TimedOut => timed_out(),
        Cutoff::Stalled => {
            (RunOutcome::Stalled, format!("it printed nothing and called no model for {stall} s"))
        }
        Cutoff::OverBudget => {
            let budget =
                run.attempt.limits.budget_usd.map(|usd| format!("its budget of {}", money(usd)));
            let share = (stored.is_capped || budget.is_none())
                .then(|| "its share of the team's monthly cap".to_owned());
            let limits = Vec::from_iter(budget.into_iter().chain(share)).join(", or ");
            (RunOutcome::OverBudget, format!("its next call could have passed {limits}"))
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
    let is_late = stored.deadline().is_some_and(|deadline| deadline < clock::now());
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
    let sealed_at = run.attempt.sealed_at.unwrap_or_default();
    timeline::await_events(app, run.session()?, sealed_at, EVENTS_PATIENCE).await
}

/// A line to add to a failure, which a denial often explains.
pub async fn denials(app: &App, run: &StoredRun, session: SessionId) -> Result<String> {
    timeline::await_events(app, session, clock::now(), EVENTS_PATIENCE).await?;
    let denied = denials::notable(&app.db, run, session).await?;
    Ok(if denied.is_empty() {
        String::new()
    } else if run.progress.base_commit.is_none() {
        // A run that could not start is given the very flags.
        format!("\nIt was denied {}", denied.join(", "))
    } else {
        format!(
            "\nIt was denied {}. `paddock denials {}` gives the command that allows each, for `paddock continue`",
            denied.join(", "),
            run.name
        )
    })
}

/// Waits for the first model call, and from then on tells webhooks what needs attention.
pub async fn monitor(app: &App, run: &StoredRun) -> Infallible {
    let mut is_decided = run.attempt.is_under_way;
    let mut began = clock::now();
    loop {
        clock::sleep(if is_decided { ALERT_INTERVAL } else { START_POLL }).await;
        let attended = async {
            let run = run.refreshed(&app.db).await?;
            if run.profile().is_some() {
                provider::note_failures(&app.db, &run).await?;
            }
            is_decided = run.attempt.is_under_way || run.attempt.stop.is_some();
            match is_decided {
                true => alert(app, &run).await.and(looping::flag(app, &run).await),
                false => provider::judge_start(app, &run, &mut began).await,
            }
        };
        if let Err(error) = attended.await {
            tracing::debug!(run = %run.id, "{error}");
        }
    }
}

/// The notes for denials that webhooks have not been told of.
async fn new_denials(app: &App, run: &StoredRun) -> Result<Vec<String>> {
    let session = run.session()?;
    let look = async || -> Result<Vec<String>> {
        let names = denials::notable(&app.db, run, session).await?;
        let notes = names.into_iter().map(|name| format!("it was denied {name}"));
        Ok(notes.filter(|note| !run.attempt.alerts.contains(note)).collect())
    };
    let mut notes = look().await?;
    // The request that shows a denied connection to be a call home is recorded after that connection.
    if !notes.is_empty() && run.profile().is_some_and(|profile| !profile.calls_home.is_empty()) {
        timeline::await_events(app, session, clock::now() + REQUEST_DELAY, EVENTS_PATIENCE).await?;
        let still = look().await?;
        notes.retain(|note| still.contains(note));
    }
    Ok(notes)
}

async fn alert(app: &App, run: &StoredRun) -> Result<()> {
    let session = sessions::load(&app.db, run.session()?).await?.session;
    let told = &run.attempt.alerts;
    if told.len() >= MAX_ALERTS || !webhooks::exist(&app.db, run.team).await? {
        return Ok(());
    }
    let denied = new_denials(app, run).await?;
    let troubles = [
        (session.audit_healthy, "its audit has a gap"),
        (session.host_online, "its host is offline"),
        (
            renewals::failure(&app.db, run).await?.is_none(),
            "one of its secrets could not be renewed",
        ),
    ];
    let troubles =
        troubles.into_iter().filter(|(is_fine, _)| !is_fine).map(|(_, note)| note.to_owned());
    for note in denied.into_iter().chain(troubles).filter(|note| !told.contains(note)) {
        let mut locked = run.lock(&app.db).await?;
        locked.notify(webhooks::NEEDS_ATTENTION, Some(&note)).await?;
        locked.run.attempt.alerts.push(note);
        locked.commit().await?;
    }
    Ok(())
}
