//! What the server may do at a run's forge: with which token, and within which ceiling.

use paddock_protocol::{
    TeamId, UserId,
    api::User,
    event::Action,
    policy::{GitRule, Policy, RefChange, Repo, RepoRefs, Widening},
    secret::SecretValue,
};
use uuid::Uuid;

use crate::{
    catalog::{policies, secrets},
    error::{Error, ErrorKind, Result, RunError, SecretError},
    platform::app::App,
    trail,
    workflows::runs::run::StoredRun,
};

pub struct Token {
    pub secret: String,
    pub value: SecretValue,
}

pub fn refused(why: impl Into<String>) -> Error {
    RunError::PullRequestFailed(why.into()).into()
}

pub fn unavailable(why: impl Into<String>) -> Error {
    RunError::ForgeUnavailable(why.into()).into()
}

pub fn is_unavailable(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Run(RunError::ForgeUnavailable(_)))
}

/// The token can only be a secret that `user` may grant, and that is declared for the repository's destination.
/// Unless one is `named`, the first of `preferred` that fits settles a choice between several.
pub async fn token(
    app: &App,
    team: TeamId,
    user: UserId,
    repo: &str,
    named: Option<&str>,
    preferred: &[&str],
) -> Result<Token> {
    let mut fitting = secrets::list_for(&app.db, team, user).await?;
    fitting.retain(|it| it.goes_to(repo) && named.is_none_or(|name| it.secret.name == name));
    let names = Vec::from_iter(fitting.iter().map(|it| it.secret.name.as_str()));
    let preference = preferred.iter().find_map(|name| names.iter().position(|it| it == name));
    let index = match (preference, &names[..]) {
        (Some(index), _) => index,
        (None, [_]) => 0,
        (None, []) => {
            let which = named.map_or(String::new(), |name| format!(" called {name}"));
            let remedy = secrets::forges::how_to_set(repo);
            return Err(refused(format!("no secret{which} goes to that repository. Run {remedy}")));
        }
        (None, _) => {
            return Err(refused(format!(
                "several secrets go to that repository: {}. Choose one with `--secret`",
                names.join(", ")
            )));
        }
    };
    fitting[index].require_grantable()?;
    let repository: Option<Repo> = repo.parse().ok();
    let binding = fitting.swap_remove(index).bind(Uuid::nil(), repository.iter());
    let binding =
        secrets::tokens::refreshed(app, binding).await.map_err(|error| match error.kind() {
            ErrorKind::Secret(SecretError::RenewalFailed { .. }) => unavailable(error.to_string()),
            _ => error,
        })?;
    let value = secrets::values(app, std::slice::from_ref(&binding)).await?.pop_first();
    let (_, value) = value.ok_or(SecretError::Unreadable)?;
    Ok(Token { secret: binding.name, value })
}

/// Records that the server reads from a forge with a team's token, at a person's request.
pub async fn record_read(
    app: &App,
    user: &User,
    team: TeamId,
    action: &str,
    address: &str,
    token: &Token,
) -> Result<()> {
    let action = Action::new(&user.name, action, Some(address.to_owned()));
    let mut tx = app.db.begin().await?;
    trail::administration(
        &mut tx,
        Some(team),
        Action { secrets: vec![token.secret.clone()], ..action },
    )
    .await?;
    Ok(tx.commit().await?)
}

/// The server reads for a team only in repositories that the team's sessions could be allowed to fetch.
pub async fn check_ceiling_for_fetch(app: &App, team: TeamId, repo: &str) -> Result<()> {
    let Some(ceiling) = policies::ceiling(&mut *app.db.acquire().await?, team).await? else {
        return Ok(());
    };
    let repo: Repo = repo.parse().map_err(refused)?;
    let mut policy = Policy::default().under(ceiling);
    policy.grants.git.push(GitRule::fetching(repo.clone()));
    let denied = |denial| refused(format!("{repo} cannot be read: {denial}"));
    policy.check_effect(&Widening::Fetch(repo.clone())).map_err(denied)
}

/// `pr` grants the branch that it pushes, as `--push` would, and the team's ceiling has the last word.
pub async fn check_ceiling(app: &App, run: &StoredRun, repo: &str, branch: &str) -> Result<()> {
    check_team_ceiling(app, run.team, &run.name, repo, branch).await
}

/// Like [`check_ceiling`], for the run `name`, which need not exist yet.
pub async fn check_team_ceiling(
    app: &App,
    team: TeamId,
    name: &str,
    repo: &str,
    branch: &str,
) -> Result<()> {
    let Some(ceiling) = policies::ceiling(&mut *app.db.acquire().await?, team).await? else {
        return Ok(());
    };
    let refs = repo.parse().and_then(|repo| RepoRefs::new(repo, branch)).map_err(refused)?;
    let mut policy = Policy::default().under(ceiling);
    policy.grants.git.push(refs.rule(RefChange::Push));
    // The server's own push has nobody to ask, so a ceiling that asks refuses it.
    policy.decide_refs(&refs, RefChange::Push).enforce().map(drop).map_err(|denial| {
        RunError::PushAboveCeiling {
            refs: refs.to_string(),
            denial: denial.to_string(),
            name: name.to_owned(),
        }
        .into()
    })
}
