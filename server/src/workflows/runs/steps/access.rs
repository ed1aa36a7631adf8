//! Changing what a run's sessions may reach, once they exist.

use paddock_protocol::{SessionId, policy::Policy};
use uuid::Uuid;

use crate::{
    catalog::{amendment, secrets},
    error::Result,
    platform::app::App,
    sessions::{
        self,
        access::{Access, SetupAccess},
        intent,
        policy::enforcement,
        sharing,
    },
    workflows::runs::{ACTOR, run::StoredRun, setup_access},
};

/// Returns the session's new policy, once its host enforces that.
pub async fn change(
    app: &App,
    run: &StoredRun,
    session: SessionId,
    edit: impl FnOnce(&mut Access),
) -> Result<Policy> {
    let mut tx = run.begin(&app.db).await?;
    amendment::lock_shared(&mut tx, run.team).await?;
    let stored = intent::lock(&mut tx, session).await?;
    let mut access = stored.access.clone();
    edit(&mut access);
    let changed = access.save(&mut tx, stored.team, session).await?;
    if changed.is_some() {
        sharing::follow_secrets(&mut tx, session).await?;
        intent::revise(&mut tx, &stored, stored.goal, false).await?;
    }
    tx.commit().await?;
    enforcement::enforced(app, &[session]).await?;
    Ok(changed.unwrap_or(stored.policy))
}

/// Withdraws what a session had only for the set-up. Returns once its host has cut the connections that needed that.
pub async fn end_setup(app: &App, run: &StoredRun, session: SessionId) -> Result<()> {
    let request = &run.plan.request;
    let names = (request.setup_allow.iter().map(ToString::to_string))
        .chain(request.setup_presets.iter().map(|preset| format!("the preset {preset}")))
        .chain(request.setup_secrets.iter().map(|secret| format!("the secret {secret}")));
    let names = Vec::from_iter(names).join(", ");
    if names.is_empty() {
        return Ok(());
    }
    change(app, run, session, |access| access.setup = SetupAccess::default()).await?;
    let mut tx = run.begin(&app.db).await?;
    intent::record(&mut tx, ACTOR, session, "session.end_setup", Some(format!("withdrew {names}")))
        .await?;
    Ok(tx.commit().await?)
}

/// Lends a checker the set-up's destinations, and none of its secrets, while `set_up` lasts. After an error the
/// checker may still have the destinations, so its step must fail.
pub async fn with_setup_destinations<T>(
    app: &App,
    run: &StoredRun,
    checker: SessionId,
    set_up: impl Future<Output = Result<T>>,
) -> Result<T> {
    change(app, run, checker, |access| {
        access.setup = setup_access::without_secrets(&run.plan.request)
    })
    .await?;
    let outcome = set_up.await?;
    change(app, run, checker, |access| access.setup = SetupAccess::default()).await.map(|_| outcome)
}

/// Lends a checker the run's tokens for its forges while `fetch` lasts. None of the agent's code may have run
/// in the checker. After an error the checker may still have the tokens, so its step must fail.
pub async fn with_forge_tokens<T>(
    app: &App,
    run: &StoredRun,
    checker: SessionId,
    fetch: impl Future<Output = T>,
) -> Result<T> {
    let granted = sessions::load(&app.db, run.session()?).await?.access;
    let own = sessions::load(&app.db, checker).await?.access.secrets;
    let submodules = granted.private_submodules.iter().map(|repo| format!("https://{repo}"));
    let addresses = Vec::from_iter(submodules.chain(run.plan.request.repo.clone()));
    let lent: Vec<Uuid> = (secrets::list(&app.db, run.team).await?.iter())
        .filter(|it| granted.secrets.contains(&it.id) && !own.contains(&it.id))
        .filter(|it| addresses.iter().any(|address| it.goes_to(address)))
        .map(|it| it.id)
        .collect();
    change(app, run, checker, |access| access.secrets.extend(&lent)).await?;
    let fetched = fetch.await;
    change(app, run, checker, |access| access.secrets.retain(|id| !lent.contains(id))).await?;
    Ok(fetched)
}
