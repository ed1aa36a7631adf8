//! Helpers: short-lived sessions that do for a run what its agent's VM cannot be trusted with, or cannot do.
//! Each helper serves one step. A step that is cut short starts again in a new helper.

use std::time::Duration;

use paddock_protocol::{
    SessionId,
    api::SessionState,
    host_link::{Goal, RestoreMode},
    run::Supervision,
};

use super::until_running;
use crate::{
    catalog::{amendment, secrets},
    error::{Error, Result, RunError},
    identity::principal::Principal,
    platform::{app::App, clock},
    sessions::{
        self, StoredSession, create,
        draft::{Draft, SessionKind, Settings},
        intent, lifecycle,
        policy::enforcement,
        restored, settling,
        snapshots::{self, outcomes},
    },
    workflows::runs::{locked::ACTOR, machine::Event, run::StoredRun},
};

/// The most helpers for one attempt. Only a step that fails again and again comes near this limit.
const MAX_HELPERS: u32 = 100;
/// A helper that no run remembers, because its server died while making it, is deleted after this long.
const RESCUE_LIFETIME: Duration = Duration::from_secs(3600);

/// Starts a checker: a session from the snapshot that was taken before the agent started. The checker has the
/// run's policy, none of the run's secrets but those for the check, and `time` until its host ends it.
pub async fn start_checker(app: &App, run: &StoredRun, time: Duration) -> Result<SessionId> {
    let checker = match run.attempt.helper {
        Some(clean) => clean,
        None => create_checker(app, run).await?,
    };
    let mut locked = run.lock(&app.db).await?;
    locked.apply(Event::HelperStarted(checker)).await?;
    locked.commit().await?;

    let mut locked = run.lock(&app.db).await?;
    // If the server was away for long, the host has paused the checker.
    let goal = intent::lock(&mut locked.tx, checker).await?.is_held.then_some(Goal::Running);
    locked.supervise(checker, goal, |run| run.deadline = Some(clock::now() + time)).await?;
    locked.commit().await?;
    // The run's rules may have changed while its checker was being made.
    let mut tx = app.db.begin().await?;
    amendment::lock_shared(&mut tx, run.team).await?;
    enforcement::share_with_check(&mut tx, run.session()?).await?;
    tx.commit().await?;
    until_running(app, checker).await.map(|_| checker)
}

async fn create_checker(app: &App, run: &StoredRun) -> Result<SessionId> {
    let parent = until_room_is_free(app, run).await?;
    let count = format!("{}-{}", run.attempt.number, run.attempt.helpers_started + 1);
    let snapshot =
        run.progress.snapshot.ok_or_else(|| Error::internal("the run has no snapshot"))?;
    // A server may have died just after it had made this checker.
    let key = format!("check {} {count}", run.id);
    if let Some(earlier) = create::made_with_key(&app.db, run.owner, &key).await? {
        return Ok(earlier.session);
    }
    let names = &run.plan.request.check_secrets;
    let granted = secrets::ids(&mut *app.db.acquire().await?, run.team, run.owner, names).await?;
    let supervision = Supervision {
        jobs: run.job_prefix(),
        deadline: Some(clock::now() + settling::SETTLE_LIMIT),
        ..Supervision::default()
    };
    let mut settings = Settings {
        request: Some((key, Vec::new())),
        run: Some(supervision),
        fork_of: None,
        check_of: Some(parent.session.id),
        is_ephemeral: true,
        idle_seconds: None,
        expires_at: None,
        checkpoint_seconds: None,
        ..Settings::inherited_from(&parent)
    };
    settings.access.secrets = granted.into_iter().collect();
    settings.access.never_pushes = true;
    let draft = Draft {
        team: run.team,
        owner: run.owner,
        name: format!("check-{}-{count}", &run.id.to_string()[28..]),
        origin: parent.origin_at(snapshot)?,
        size: snapshots::size_of(&app.db, snapshot).await?,
        kind: SessionKind::Copy,
        settings,
    };
    // The lock keeps a server that has lost its lease from making a session. A second connection must not be
    // waited for meanwhile: when many runs end together, each holds one, and none is left.
    let mut locked = run.lock(&app.db).await?;
    let from = Some((snapshot, RestoreMode::Whole));
    let checker = create::insert(&mut locked.tx, &system(run), &draft, from).await?;
    locked.commit().await.map(|()| checker)
}

/// The run's owner may have left its team, and the work is saved and checked all the same.
fn system(run: &StoredRun) -> Principal {
    Principal::System { owner: run.owner }
}

/// Starts a rescuer: a `base` session with no network, and a copy of the run's disk at `/rescue`.
pub async fn start_rescuer(app: &App, run: &StoredRun) -> Result<SessionId> {
    let parent = until_room_is_free(app, run).await?;
    let system = system(run);
    let mut locked = run.lock(&app.db).await?;
    let rescue = create::rescue_with(app, &system, parent.session.id, None, |draft| {
        draft.size.cpus = 1;
        draft.size.memory = draft.size.memory.min(parent.session.size.memory);
        draft.settings.is_ephemeral = true;
        draft.settings.expires_at = Some(clock::now() + RESCUE_LIFETIME);
    });
    let (snapshot, rescuer) = rescue.await?;
    locked.apply(Event::HelperStarted(rescuer)).await?;
    locked.commit().await?;
    outcomes::await_snapshot(app, parent.session.id, snapshot).await?;
    until_running(app, rescuer).await.map(|_| rescuer)
}

/// A helper takes the memory that the agent's session gives up. Returns the agent's session.
pub async fn until_room_is_free(app: &App, run: &StoredRun) -> Result<StoredSession> {
    if run.attempt.helpers_started >= MAX_HELPERS {
        return Err(RunError::step_failed(format!(
            "it was started {MAX_HELPERS} times, and never came to an end"
        )));
    }
    let has_let_go =
        |it: &StoredSession| it.session.state != SessionState::Pausing || !it.session.host_online;
    let parent = sessions::wait(app, run.session()?, settling::SETTLE_LIMIT, has_let_go).await?;
    restored::require_current(&mut *app.db.acquire().await?, &parent).await?;
    Ok(parent)
}

pub async fn dismiss(app: &App, run: &StoredRun, helper: SessionId) -> Result<()> {
    let mut locked = run.lock(&app.db).await?;
    lifecycle::halt_within(&mut locked.tx, ACTOR, helper, Goal::Deleted).await?;
    locked.apply(Event::HelperDismissed).await?;
    locked.commit().await
}
