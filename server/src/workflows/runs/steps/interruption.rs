//! Interrupting an agent, so that its next launch can be given an [instruction](crate::workflows::runs::instructions).

use std::{convert::Infallible, sync::Arc, time::Duration};

use chrono::TimeDelta;
use futures_util::stream;
use paddock_protocol::{
    api::ExecEnding,
    guest::{JobRequest, SIGKILL},
    run::{BETWEEN_CALLS_PATH, LIMITS_HOST},
};

use super::{answers, guest::Guest};
use crate::{
    error::Result,
    platform::{app::App, clock},
    sessions::{self, timeline},
    trail::spend,
    workflows::{
        runs::{
            instructions::Instruction,
            log,
            machine::Event,
            progress::Verdict,
            run::{self, StoredRun},
            watch::provider,
        },
        shell::busybox_script,
    },
};

const POLL: Duration = Duration::from_secs(2);
/// How long an instruction waits for the model to answer the launch's own prompt.
const ANSWER_PATIENCE: TimeDelta = TimeDelta::seconds(30);
const CALL_PATIENCE: Duration = Duration::from_secs(120);
/// SIGINT, SIGTERM and SIGKILL, each with the time that the agent gets to exit. Claude Code loses its result to SIGTERM.
const SIGNALS: [(u8, Duration); 3] =
    [(2, Duration::from_secs(15)), (15, Duration::from_secs(5)), (SIGKILL, Duration::from_secs(5))];

/// Runs beside the agent's job, and ends that job once there is something to tell the agent.
pub async fn when_due(app: &Arc<App>, run: &StoredRun, guest: &Guest<'_>) -> Infallible {
    if run.profile().is_none() {
        return std::future::pending().await;
    }
    loop {
        if let Err(error) = interrupt(app, run, guest).await {
            tracing::debug!(run = %run.id, "its agent was not interrupted: {error}");
            clock::sleep(POLL).await;
        }
    }
}

/// Whether an instruction waits for the agent's next launch.
pub fn is_told(run: &StoredRun) -> bool {
    !run.attempt.instructions.pending().is_empty()
}

async fn interrupt(app: &Arc<App>, run: &StoredRun, guest: &Guest<'_>) -> Result<()> {
    let now = run::wait(app, run.id, POLL, is_told).await?;
    let has_ignored_answer = !is_told(&now) && answers::is_ignored(app, &now).await?;
    if !is_told(&now) && !has_ignored_answer && lack(app, &now).await?.is_none() {
        return Ok(());
    }
    let latest = clock::now() + ANSWER_PATIENCE;
    while !has_answered(app, &run.refreshed(&app.db).await?).await? && clock::now() < latest {
        clock::sleep(POLL / 4).await;
    }
    // A call that is cut short is charged its worst case. If the guest cannot wait, that is the price.
    let between_calls = format!("http://{LIMITS_HOST}{BETWEEN_CALLS_PATH}");
    let wait = busybox_script(r#""$0" wget -q -Y off -O /dev/null "$1""#, &[&between_calls]);
    let _ = clock::timeout(CALL_PATIENCE, guest.text(wait, stream::empty())).await;

    if has_ignored_answer {
        answers::tell(app, run).await?;
    }
    let now = run.refreshed(&app.db).await?;
    if let Some(lack) = lack(app, &now).await? {
        let wrap_up = run.update(&app.db, |run| {
            run.attempt.series.is_wrapping_up = true;
            run.attempt.instructions.all.push(Instruction::WrapUp(lack));
        });
        wrap_up.await?;
    } else if !is_told(&now) {
        return Ok(());
    }
    let job = guest.job_name(&run.attempt.outages.job())?;
    for (signal, patience) in SIGNALS {
        guest.ask(JobRequest::Signal(job.clone(), signal)).await?;
        clock::sleep(patience).await;
    }
    Ok(())
}

/// What is nearly used up, if the agent has yet to be told so. An agent that cannot resume would start all over.
async fn lack(app: &App, run: &StoredRun) -> Result<Option<String>> {
    let attempt = &run.attempt;
    if attempt.series.is_wrapping_up || !attempt.is_under_way || !run.can_resume() {
        return Ok(None);
    }
    Ok(
        match (
            attempt.series.lack_of_time(attempt.deadline, clock::now()),
            attempt.limits.budget_usd,
        ) {
            (None, Some(budget)) => attempt
                .series
                .lack_of_money(budget, spend::of_session(&app.db, run.session()?).await?),
            (lack, _) => lack,
        },
    )
}

/// Whether the agent's conversation holds this launch's prompt.
async fn has_answered(app: &App, run: &StoredRun) -> Result<bool> {
    // An agent with no secret may have its model where the host sees no calls.
    let is_unseen = run.plan.secret.is_none() && run.attempt.is_under_way;
    Ok(is_unseen || provider::main_model(&app.db, run).await?.has_answered)
}

/// Stores how the agent's job has ended. An agent that has yet to be told something is launched again, also if it
/// ended by itself. That is decided under the run's lock, so no instruction is accepted and then dropped.
pub async fn store_exit(
    app: &App,
    run: &StoredRun,
    exit: Result<ExecEnding, Verdict>,
) -> Result<()> {
    loop {
        let now = run.refreshed(&app.db).await?;
        let may_go_on =
            exit.is_ok() && sessions::load(&app.db, run.session()?).await?.cutoff.is_none();
        let goes_on = |run: &StoredRun| may_go_on && run.attempt.stop.is_none() && is_told(run);
        let mut had_answer = false;
        if goes_on(&now) {
            timeline::await_events(app, run.session()?, clock::now(), timeline::EVENTS_PATIENCE)
                .await?;
            had_answer = has_answered(app, &now).await?;
        }
        let mut locked = run.lock(&app.db).await?;
        match (goes_on(&now), goes_on(&locked.run)) {
            (false, true) => continue,
            (_, false) => locked.apply(Event::AgentExited(exit)).await?,
            (true, true) => {
                for instruction in locked.run.attempt.instructions.pending() {
                    let note = match instruction {
                        Instruction::FromPerson(text) | Instruction::Answer { text, .. } => {
                            format!("the agent is told: {text}")
                        }
                        Instruction::WrapUp(lack) => {
                            format!("the agent is told to wrap up, since {lack}")
                        }
                    };
                    log::note(&mut locked.tx, run.id, &note).await?;
                }
                locked.apply(Event::AgentInterrupted { at: clock::now(), had_answer }).await?;
            }
        }
        return locked.commit().await;
    }
}
