//! `--pr`: the pull request that a run opens by itself.

use std::time::Duration;

use paddock_protocol::{
    Name, TeamId,
    api::{StartRun, User},
};

use super::{
    api::Api,
    client::Client,
    open::open_unattended,
    permission::{self, check_team_ceiling, is_unavailable},
};
use crate::{
    error::{Error, Result, RunError},
    identity::{authorization, users},
    platform::app::App,
    workflows::runs::{
        machine::Event,
        progress::PullRequestResult,
        run::{self, StoredRun},
        setback::unless_retriable,
        watch,
    },
};

/// The waits between tries, while the forge is away.
const WAITS: [Duration; 4] = [
    Duration::from_secs(10),
    Duration::from_mins(1),
    Duration::from_mins(5),
    Duration::from_mins(15),
];

/// Refuses in the evening what would fail at night for want of an origin, a token or the ceiling's leave. A forge
/// that is away now may be back by then.
pub async fn require_way_to_push(
    app: &App,
    user: &User,
    team: TeamId,
    request: &StartRun,
) -> Result<()> {
    let no_origin =
        || Error::invalid("`--pr` needs a repository at a forge, and this one has no origin");
    let repo = request.repo.as_ref().ok_or_else(no_origin)?;
    let granted = Vec::from_iter(request.session.secrets.iter().map(Name::as_str));
    let token = permission::token(app, team, user.id, repo, None, &granted).await;
    let token = token.map_err(|error| error.about("`--pr` needs a token"))?;
    let name = request.session.name.as_ref().map_or("", Name::as_str);
    let branch = request.branch.clone().unwrap_or(format!("agent/{name}"));
    check_team_ceiling(app, team, name, repo, &branch).await?;
    match Api::discover(&Client::new(app, team, repo, token).await?, repo).await {
        Ok(api) if request.branch.is_some() => api.require_not_default(&branch),
        Err(error) if !is_unavailable(&error) => Err(error),
        _ => Ok(()),
    }
}

/// A pull request that fails leaves the run's outcome as it is, with a warning.
pub async fn publish(app: &App, run: &StoredRun) -> Result<()> {
    watch::await_events(app, run).await?;
    let result = match unapproved_ci_files(run) {
        Some(paths) => PullRequestResult::Held(paths),
        None => match unless_retriable(open_patiently(app, run).await)? {
            Ok(()) => PullRequestResult::Opened,
            Err(why) => PullRequestResult::Failed(why),
        },
    };
    run.store(app, Event::Published(result)).await
}

/// A push alone starts CI, so the branch is held back and not only its pull request.
fn unapproved_ci_files(run: &StoredRun) -> Option<Vec<String>> {
    let Some(inspection) = run.progress.current_inspection() else {
        return Some(vec!["any, since the work could not be inspected".to_owned()]);
    };
    let changes = inspection.ci_changes.as_ref()?;
    let is_approved = run.progress.publication.approved_ci.as_ref() == Some(&changes.digest);
    (!is_approved).then(|| changes.paths.clone())
}

async fn open_patiently(app: &App, run: &StoredRun) -> Result<()> {
    let mut waits = WAITS.into_iter();
    loop {
        let owner = users::load(&app.db, run.owner).await?;
        authorization::require(&owner, run.control(), || {
            RunError::step_failed("its owner has left the team")
        })?;
        let (error, wait) = match (open_unattended(app, &owner, run).await, waits.next()) {
            (Err(error), Some(wait)) if is_unavailable(&error) => (error, wait),
            (opened, _) => return opened,
        };
        run.note_wait(&app.db, format!("its pull request is to be tried again: {error}")).await?;
        let is_stopped = |run: &StoredRun| run.attempt.stop.is_some();
        if is_stopped(&run::wait(app, run.id, wait, is_stopped).await?) {
            return Err(error);
        }
    }
}
