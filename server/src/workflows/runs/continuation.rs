//! `paddock continue`: another series of attempts, in the session of a run that has ended.

use paddock_protocol::{
    RunId,
    api::{ContinueRun, RunLimits, RunOutcome, RunState, User},
    host_link::Goal,
};
use sqlx::{PgConnection, PgPool};

use super::{
    forge,
    locked::Locked,
    log,
    machine::{Continuation, Event},
    run::{self, StoredRun},
    start::check_metered,
};
use crate::{
    catalog::{quotas, secrets},
    error::{Error, Result, RunError},
    platform::app::App,
    sessions,
};

const DEFAULT_PROMPT: &str = "Carry on where you left off.";

pub async fn continue_run(app: &App, user: &User, id: RunId, request: ContinueRun) -> Result<()> {
    request.check().map_err(Error::invalid)?;
    let db = &app.db;
    let ContinueRun { prompt, from_review, limits } = request;
    let known = run::load(db, id).await?;
    if limits.attempts > Some(1) && known.plan.request.check.is_none() {
        return Err(Error::invalid(format!(
            "{} has no check, so `--attempts` would do nothing",
            known.name
        )));
    }
    check_metered(db, known.team, known.owner, known.plan.secret.as_ref(), &limits).await?;
    require_may_direct(db, user, &known).await?;
    require_continuable(&mut *db.acquire().await?, &known, &limits).await?;
    if known.plan.secret.is_some() {
        quotas::require_money_left(&mut *db.acquire().await?, known.team).await?;
    }
    let review = match from_review {
        true => Some(Box::pin(forge::read_review(app, user, &known)).await?),
        false => None,
    };

    let mut locked = Locked::take(db, id).await?;
    require_continuable(&mut locked.tx, &locked.run, &limits).await?;
    let run = &mut locked.run;
    let before = run.attempt.clone();
    let mut continuation = Continuation {
        limits: limits.or(RunLimits { until: None, ..before.limits }),
        wants_pull_request: from_review || run.plan.request.pr,
        ..Continuation::default()
    };
    match (review, prompt) {
        (Some(review), prompt) => {
            continuation.prompt =
                Some(Vec::from_iter([review.prompt].into_iter().chain(prompt)).join("\n\n"));
            continuation.ci_report = review.ci_report;
            run.progress.publication.note_handed_over(review.comments);
            log::note(&mut locked.tx, id, &review.summary).await?;
        }
        (None, Some(prompt)) => continuation.prompt = Some(prompt),
        (None, None) if run.progress.has_history && run.profile().is_some() => {
            continuation.prompt = Some(DEFAULT_PROMPT.to_owned());
            continuation.failed_check = before.check_output;
        }
        (None, None) => {
            continuation.prompt = before.prompt;
            continuation.failed_check = before.check_output;
        }
    }
    locked.apply(Event::Continued(continuation)).await?;
    locked.record(&user.name, "run.continue", format!("attempt {}", before.number + 1)).await?;
    locked.commit().await
}

/// Whoever tells another's agent what to do gets the use of that session's secrets.
pub(super) async fn require_may_direct(db: &PgPool, user: &User, run: &StoredRun) -> Result<()> {
    if user.id == run.owner {
        return Ok(());
    }
    let granted = match run.session {
        Some(session) => sessions::load(db, session).await?.access.secrets,
        None => {
            let names = &run.plan.request.session.secrets;
            secrets::ids(&mut *db.acquire().await?, run.team, run.owner, names)
                .await?
                .into_iter()
                .collect()
        }
    };
    secrets::require_grantable(db, run.team, user.id, &granted).await
}

async fn require_continuable(
    db: &mut PgConnection,
    run: &StoredRun,
    limits: &RunLimits,
) -> Result<()> {
    let refuse = |why: String| Err(RunError::NotContinuable(why).into());
    let name = &run.name;
    if run.state != RunState::Ended {
        return refuse(format!("{name} has not ended. `paddock cancel {name}` ends it"));
    } else if run.progress.base_commit.is_none() {
        return refuse(format!(
            "{name} ended before it was set up. Start it again with `paddock run`"
        ));
    }
    let session = sessions::load(db, run.session()?).await?;
    let budget = run.attempt.limits.budget_usd;
    // Under a monthly cap, it may have been the run's share that ran out.
    let is_spent = matches!(run.attempt.verdict, Some((RunOutcome::OverBudget, _)))
        && budget.is_some()
        && !session.is_capped;
    if session.goal == Goal::Deleted {
        refuse(format!(
            "the session of {name} has been deleted. `paddock pull {name}`, and start a new run from that"
        ))
    } else if is_spent && limits.budget_usd <= budget {
        refuse(format!(
            "what is left of the budget of {name} cannot cover its next call. Give a higher total with `--budget`"
        ))
    } else {
        Ok(())
    }
}
