//! Bringing sessions' policies up to date, and waiting until hosts enforce the result.

use paddock_protocol::{SessionId, api::User, host_link::Goal, policy::Preset};
use sqlx::{PgConnection, PgExecutor, PgPool};
use uuid::Uuid;

use crate::{
    catalog::{
        amendment::{Amendment, lock_shared_for},
        policies::presets,
    },
    error::{ErrorKind, PolicyError, Result},
    platform::app::App,
    sessions::{
        access::{self, Access},
        intent, settling,
        stored::{self, StoredSession},
    },
    trail,
};

/// Commits an amendment, and waits until every host that the amendment concerns enforces the result.
pub async fn apply(app: &App, amendment: Amendment) -> Result<()> {
    enforced(app, &commit(amendment).await?).await
}

/// Forgets a learned preset. Fails while a session's policy names the preset.
pub async fn forget_preset(db: &PgPool, user: &User, preset: Preset) -> Result<()> {
    commit(presets::forget(db, user, preset).await?).await.map(drop).map_err(|error| {
        match error.kind() {
            ErrorKind::Policy(PolicyError::PresetNotLearned { .. }) => {
                PolicyError::PresetInUse { preset: preset.to_string() }.into()
            }
            _ => error,
        }
    })
}

/// Commits an amendment, and returns the sessions that the amendment has changed.
pub async fn commit(Amendment { mut tx, team, action }: Amendment) -> Result<Vec<SessionId>> {
    let live = sqlx::query_scalar!(
        "select id from sessions join session_access on session_id = id
         where goal <> 'deleted' and ($1::uuid is null or team_id = $1)
           and (access ->> 'named' is not null or access -> 'secrets' <> '[]' or bindings <> '[]' or policy -> 'presets' <> '[]'
                or policy ? 'ceiling' or team_id in (select team_id from policies where is_ceiling))
         order by id",
        team.map(|team| team.0)
    );
    let mut changed = Vec::new();
    for id in live.fetch_all(&mut *tx).await? {
        let stored = intent::lock(&mut tx, id.into()).await?;
        let saved = stored.access.save(&mut tx, stored.team, stored.session.id).await;
        if saved.map_err(|error| error.about(&stored.session.name))?.is_some() {
            intent::revise(&mut tx, &stored, stored.goal, false).await?;
            changed.push(stored.session.id);
        }
    }
    for session in &changed {
        intent::record(&mut tx, &action.actor, *session, &action.action, action.detail.clone())
            .await?;
    }
    trail::administration(&mut tx, team, action).await?;
    tx.commit().await?;
    Ok(changed)
}

/// Gives the sessions that an earlier release stored the present defaults. This update must end before any
/// host connects, since each host is then sent all of its intents.
pub async fn update_outdated(db: &PgPool) -> Result<()> {
    let outdated = sqlx::query_scalar!("select session_id from session_access where is_outdated");
    for id in outdated.fetch_all(db).await? {
        let mut tx = db.begin().await?;
        lock_shared_for(&mut tx, id.into()).await?;
        let stored = intent::lock(&mut tx, id.into()).await?;
        match stored.access.save(&mut tx, stored.team, id.into()).await {
            Err(error) if error.is_refusal() => {
                tracing::error!(session = %id, "the session reaches nothing until its policy is mended: {error}");
                access::close(&mut tx, id.into()).await?;
            }
            saved => drop(saved?),
        }
        access::mark_current(&mut tx, id.into()).await?;
        tx.commit().await?;
    }
    Ok(())
}

/// Gives the session that is checking a run the rules that the run's own session has now. Each of the
/// two sessions follows a named policy and a ceiling by itself.
pub async fn share_with_check(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    let Access { overlay, narrowing, .. } = intent::lock(tx, session).await?.access;
    let Some(checker) = checkers(&mut *tx, &[session]).await?.pop() else { return Ok(()) };
    let stored = intent::lock(tx, checker).await?;
    let shared = Access { overlay, narrowing, ..stored.access.clone() };
    if stored.goal != Goal::Deleted && shared.save(tx, stored.team, checker).await?.is_some() {
        intent::revise(tx, &stored, stored.goal, false).await?;
    }
    Ok(())
}

/// The sessions that are checking these sessions' runs.
async fn checkers(db: impl PgExecutor<'_>, sessions: &[SessionId]) -> Result<Vec<SessionId>> {
    let ids: Vec<Uuid> = sessions.iter().map(|session| session.0).collect();
    let checkers = sqlx::query_scalar!(
        "select (a.progress ->> 'helper')::uuid from runs r join run_attempts a on a.run_id = r.id
         where r.session_id = any($1) and r.state = 'checking' and a.progress ->> 'final_save' <> 'needs_rescue'",
        &ids
    );
    Ok(checkers.fetch_all(db).await?.into_iter().flatten().map(SessionId).collect())
}

/// Waits until these sessions' hosts enforce all that has been asked, also of the checks of the sessions'
/// runs.
pub async fn enforced(app: &App, sessions: &[SessionId]) -> Result<()> {
    // A session that awaits adoption reaches nothing whatever its policy says, and may be on no host any
    // more.
    let is_enforced = |stored: &StoredSession| stored.is_current || stored.awaits_adoption;
    let mut away = None;
    let checkers = checkers(&app.db, sessions).await?;
    for session in sessions.iter().chain(&checkers) {
        let is_settled =
            |stored: &StoredSession| is_enforced(stored) || !stored.session.host_online;
        let stored = stored::wait(app, *session, settling::SETTLE_LIMIT, is_settled).await?;
        away = away.or((!is_enforced(&stored)).then(|| settling::host_is_away(&stored)));
    }
    away.map_or(Ok(()), Err)
}
