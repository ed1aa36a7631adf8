//! A run in quarantine. No server takes a step of such a run, until its sessions have been woken again.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{RunId, SessionId, api::RunState};
use sqlx::PgPool;

use super::{locked::Locked, run};
use crate::{
    error::Result,
    platform::{app::App, changes::Change},
};

/// Returns once the run is held. A database that is away holds nothing.
pub(super) async fn until_held(app: &App, id: RunId) {
    let mut changes = app.changes.subscribe(|change| change == Change::Quarantines);
    while !run::load(&app.db, id).await.is_ok_and(|run| run.hold.is_some()) {
        changes.next().await;
    }
}

/// Locks the run that is at work in the session, if there is such a run.
pub async fn lock_run_in(db: &PgPool, session: SessionId) -> Result<Option<Locked>> {
    let run = sqlx::query_scalar!(
        "select id from runs where session_id = $1 and state <> 'ended'",
        session.0
    );
    match run.fetch_optional(db).await? {
        Some(run) => Locked::take(db, run.into()).await.map(Some),
        None => Ok(None),
    }
}

/// Time in quarantine does not count against a run's `--timeout`. `--until` is a time of day, and stays.
pub async fn give_time_back(locked: &mut Locked, paused_for: TimeDelta) -> Result<()> {
    let attempt = &mut locked.run.attempt;
    if attempt.stop.is_some() && locked.run.state == RunState::Running {
        return Ok(());
    }
    let until = attempt.limits.until.unwrap_or(DateTime::<Utc>::MAX_UTC);
    let extend =
        |deadline: Option<DateTime<Utc>>| deadline.map(|it| (it + paused_for).min(until.max(it)));
    attempt.deadline = extend(attempt.deadline);
    locked
        .supervise(locked.run.session()?, None, |limits| limits.deadline = extend(limits.deadline))
        .await
}
