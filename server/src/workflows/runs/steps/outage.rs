//! Waiting out a provider's outage, between two launches of the agent.

use std::{sync::Arc, time::Duration};

use paddock_protocol::{
    api::{ExecEnding, RunOutcome, SessionState},
    host_link::Goal,
};
use paddock_text::transcript;

use super::save;
use crate::{
    error::Result,
    platform::{app::App, clock},
    sessions::{self, timeline},
    workflows::runs::{
        log,
        machine::Event,
        outages::Quit,
        run::{self, StoredRun},
        watch::{self, provider},
    },
};

/// The rest of the night may depend on why an agent failed, so late events are worth a longer wait.
const FAILURE_EVENTS_PATIENCE: Duration = Duration::from_secs(120);

/// Whether the agent has exited because its provider is out, by the host's evidence.
pub async fn detect(app: &App, run: &StoredRun, exit: &ExecEnding) -> Result<Option<Quit>> {
    if run.profile().is_none() {
        return Ok(None);
    }
    let session = run.session()?;
    let stop = run.refreshed(&app.db).await?.attempt.stop;
    if stop.is_some() || sessions::load(&app.db, session).await?.cutoff.is_some() {
        return Ok(None);
    }
    let has_failed =
        exit.exit_code != 0 || transcript::ends_in_failure(&log::tail(&app.db, run.id).await?);
    let patience = if has_failed { FAILURE_EVENTS_PATIENCE } else { timeline::EVENTS_PATIENCE };
    timeline::await_events(app, session, clock::now(), patience).await?;
    let now = run.refreshed(&app.db).await?;
    provider::note_failures(&app.db, &now).await?;

    let main = provider::main_model(&app.db, &now).await?;
    let Some(why) = main.outage() else { return Ok(None) };
    let has_worked = main.worked_at.is_some() || main.has_worked_with_any;
    let quit = Quit {
        why: why.to_owned(),
        at: clock::now(),
        had_answer: main.has_answered,
        is_doubtful: !has_failed && has_worked,
    };
    // Without `resume`, an agent that has ended well would do all its work again.
    let can_go_on = !quit.is_doubtful || run.can_resume();
    Ok((can_go_on && now.attempt.outages.allows(&quit)).then_some(quit))
}

pub async fn begin_wait(app: &App, run: &StoredRun, quit: Quit) -> Result<()> {
    let mut locked = run.lock(&app.db).await?;
    locked.apply(Event::AgentQuit(quit)).await?;
    let why = locked.run.attempt.waiting_for.clone().unwrap_or_default();
    log::note(&mut locked.tx, run.id, &format!("the agent quit, since {why}")).await?;
    locked.commit().await
}

/// No job runs meanwhile, so the host counts none of this time towards the stall limit.
pub async fn wait(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let Some(wait) = &run.attempt.outages.wait else { return Ok(()) };
    let waited = async {
        // An outage may last for hours, and the agent's launches are then too short for a periodic save.
        let saved_at = run.progress.save.as_ref().map(|save| save.saved_at);
        if saved_at < run.attempt.outages.last_work_at {
            save::save_meanwhile(app, run).await;
        }
        clock::sleep((wait.until - clock::now()).to_std().unwrap_or_default()).await;
        Ok(())
    };
    let ended = tokio::select! {
        ended = watch::unless_cut_off(app, run, run.session()?, waited) => ended?,
        stopped = until_stopped(app, run) => return stopped,
    };
    match ended {
        Ok(()) => end_wait(app, run).await,
        Err((RunOutcome::TimedOut, why)) => {
            let why = format!("{why}, while it waited for its provider: {}", wait.why);
            run.store(app, Event::AgentExited(Err((RunOutcome::TimedOut, why)))).await
        }
        Err(verdict) => run.store(app, Event::AgentExited(Err(verdict))).await,
    }
}

async fn until_stopped(app: &App, run: &StoredRun) -> Result<()> {
    loop {
        let now = run::wait(app, run.id, sessions::RECHECK, |it| it.attempt.stop.is_some()).await?;
        if let Some(stop) = now.attempt.stop {
            return run.store(app, Event::AgentExited(Err(stop))).await;
        }
    }
}

async fn end_wait(app: &App, run: &StoredRun) -> Result<()> {
    let session = run.session()?;
    let stored = sessions::load(&app.db, session).await?;
    let mut locked = run.lock(&app.db).await?;
    // Only `--idle` pauses a session that is meant to run and that no limit holds.
    let is_asleep = matches!(stored.session.state, SessionState::Pausing | SessionState::Paused);
    if is_asleep && stored.goal == Goal::Running && !stored.is_held {
        locked.supervise(session, Some(Goal::Running), |_| ()).await?;
    }
    let event = match locked.run.attempt.stop.clone() {
        Some(stop) => Event::AgentExited(Err(stop)),
        None => Event::WaitEnded,
    };
    locked.apply(event).await?;
    locked.commit().await
}
