//! Waking what a quarantine has paused, once the quarantine is lifted. The request that lifts it tries each session
//! once. A background job tries again for the sessions that found no room, or whose server died.

use chrono::TimeDelta;
use paddock_protocol::{
    SessionId,
    api::{ChangeQuarantine, Release, User},
    host_link::Goal,
};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::runs::hold;
use crate::{
    error::{Result, Retry},
    platform::{app::App, clock, runner::Round},
    sessions::{
        self,
        containment::quarantine,
        intent, lifecycle,
        store::{quarantine_pauses, rows},
    },
};

pub async fn lift(app: &App, user: &User, request: &ChangeQuarantine) -> Result<Release> {
    let quarantine::Lifted { notices, covered } = quarantine::lift(&app.db, user, request).await?;
    let mut release = Release { lifted: notices, ..Release::default() };
    for owed in owed_wakes(&app.db).await?.into_iter().filter(|owed| covered.contains(&owed.id)) {
        match wake(&app.db, owed.id.into()).await {
            Ok(()) => release.woken += 1,
            Err(error) => release.waiting.push(error.about(&owed.name).to_string()),
        }
    }
    let still_covered = sqlx::query_scalar!(
        r#"select count(distinct session_id) as "count!" from quarantined_sessions where session_id = any($1)"#,
        &covered,
    );
    release.still_quarantined = still_covered.fetch_one(&app.db).await? as u64;
    Ok(release)
}

pub async fn wake_released(round: Round) -> Result<()> {
    let db = &round.app.db;
    let owed = owed_wakes(db).await?.into_iter().map(|owed| owed.id).collect();
    let try_to_wake = |id: Uuid| async move {
        match wake(db, id.into()).await {
            Err(error) if matches!(error.retry(), Retry::WhenUnblocked | Retry::WhenHostIsBack) => {
                Ok(())
            }
            woken => woken,
        }
    };
    round.each(owed, sessions::subject, try_to_wake).await
}

struct OwedWake {
    id: Uuid,
    name: String,
}

/// Oldest first, so that a run's forks wake with the run's new deadline.
async fn owed_wakes(db: &PgPool) -> Result<Vec<OwedWake>> {
    let owed = sqlx::query_as!(
        OwedWake,
        "select id, name from quarantine_pauses join sessions on id = session_id where quarantine_of(id) is null order by id"
    );
    Ok(owed.fetch_all(db).await?)
}

async fn wake(db: &PgPool, session: SessionId) -> Result<()> {
    if let Some(mut locked) = hold::lock_run_in(db, session).await? {
        if let Some(paused_for) = wake_within(&mut locked.tx, session).await? {
            hold::give_time_back(&mut locked, paused_for).await?;
        }
        return locked.commit().await;
    }
    let mut tx = db.begin().await?;
    if let Some(paused_for) = wake_within(&mut tx, session).await? {
        extend_helper(&mut tx, session, paused_for).await?;
    }
    Ok(tx.commit().await?)
}

/// Returns how long the session was paused, unless another server has woken it.
async fn wake_within(tx: &mut PgConnection, session: SessionId) -> Result<Option<TimeDelta>> {
    let stored = intent::lock(tx, session).await?;
    let Some(paused_at) = quarantine_pauses::take(tx, session).await? else { return Ok(None) };
    if stored.is_held || stored.is_lost() || stored.asleep_since.is_some() {
        // The host had decided on a pause of its own before it heard of the quarantine, and that pause stands.
        intent::revise(tx, &stored, Goal::Running, false).await?;
    } else {
        lifecycle::wake(tx, &stored, stored.session.size).await?;
    }
    // A run that sleeps gets all of that time back when it wakes.
    Ok(stored.asleep_since.is_none().then(|| clock::now() - paused_at))
}

/// A run's helper has a deadline of its own. A fork has the deadline of its run.
async fn extend_helper(tx: &mut PgConnection, session: SessionId, by: TimeDelta) -> Result<()> {
    let stored = intent::lock(tx, session).await?;
    let Some(mut limits) = stored.run.filter(|_| stored.fork_of.is_none()) else { return Ok(()) };
    limits.deadline = limits.deadline.map(|deadline| deadline + by);
    rows::set_supervision(tx, session, &limits).await
}
