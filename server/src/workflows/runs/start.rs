//! Accepting a run. All that can be known to be wrong is refused here.

use paddock_protocol::{
    Name, RunId, TeamId, UserId,
    api::{RunLimits, RunState, StartRun, User},
    policy::{Rule, Widening},
    template::DEV,
};
use sqlx::{PgConnection, PgPool};

use super::{
    author,
    dependencies::Recipe,
    forge, locked,
    progress::{Attempt, Progress},
    request,
    retries::Series,
    run::{Plan, StoredRun},
    setup_access, store,
    store::Origin,
};
use crate::{
    catalog::{hosts, quotas, run_settings, secrets},
    error::{Error, PlacementError, Result, RunError},
    identity::{authorization::Action, teams, tokens::hash},
    platform::{
        app::App,
        changes::{Change, announce},
        objects, requester,
    },
    sessions::{
        access::Access, containment::quarantine, create, draft::Draft, names::generate_name,
        policy::change, snapshots,
    },
    workflows::builds::{
        agents,
        environments::{self, Agent},
    },
};

const MAX_WAITING: i64 = 500;

/// A request that has passed every check which needs no lock.
pub struct Prepared {
    pub team: TeamId,
    plan: Plan,
}

impl Prepared {
    pub fn is_private(&self) -> bool {
        self.plan.request.session.private
    }
}

pub async fn start(
    app: &App,
    user: &User,
    request: StartRun,
    idempotency_key: Option<&str>,
) -> Result<RunId> {
    let request_hash = hash(&serde_json::to_string(&request)?);
    let earlier = sqlx::query!(
        "select id, request_hash from runs where owner_id = $1 and idempotency_key = $2",
        user.id.0,
        idempotency_key
    );
    if let Some(earlier) = earlier.fetch_optional(&app.db).await? {
        return create::same_request(&earlier.request_hash, &request_hash)
            .map(|()| earlier.id.into());
    }
    let prepared = prepare(app, user, request).await?;
    let mut tx = app.db.begin().await?;
    let origin = Origin { idempotency_key, request_hash: &request_hash, schedule: None };
    let id = accept(&mut tx, user, prepared, origin).await?;
    tx.commit().await?;
    Ok(id)
}

pub async fn prepare(app: &App, user: &User, mut request: StartRun) -> Result<Prepared> {
    request::check(&mut request)?;
    if request.issue.is_some() {
        let team = choose_team(app, user, &request).await?;
        Box::pin(forge::take_task_from_issue(app, user, team, &mut request)).await?;
    }
    prepare_task(app, user, request).await
}

/// Like [`prepare`], for a request whose prompt has the text of any issue already.
pub(super) async fn prepare_task(
    app: &App,
    user: &User,
    mut request: StartRun,
) -> Result<Prepared> {
    request::check(&mut request)?;
    let team = choose_team(app, user, &request).await?;
    let plan = plan(app, user, team, request).await?;
    if plan.request.pr {
        Box::pin(forge::require_way_to_push(app, user, team, &plan.request)).await?;
    }
    Ok(Prepared { team, plan })
}

async fn choose_team(app: &App, user: &User, request: &StartRun) -> Result<TeamId> {
    match &request.session.from {
        Some(from) => {
            Ok(snapshots::find(&app.db, user, from, None, |it| Action::Use(it.team)).await?.team)
        }
        None => teams::choose(&app.db, user, request.session.team.as_ref(), Action::Create).await,
    }
}

/// Puts the run in the queue.
pub async fn accept(
    tx: &mut PgConnection,
    user: &User,
    Prepared { team, plan }: Prepared,
    origin: Origin<'_>,
) -> Result<RunId> {
    let id = RunId::generate();
    let name = plan.request.session.name.as_ref().map(Name::to_string).unwrap_or_default();
    let attempt = Attempt {
        requester: requester::Saved::current(),
        number: 1,
        prompt: plan.request.prompt.clone(),
        limits: plan.request.limits,
        series: Series { wants_pull_request: plan.request.pr, ..Series::default() },
        ..Attempt::default()
    };
    quarantine::require_owner_free(tx, team, user).await?;
    if plan.secret.is_some() {
        quotas::require_money_left(tx, team).await?;
    }
    let team_now = sqlx::query!(
        r#"select exists (select from sessions where team_id = $1 and name = $2 and goal <> 'deleted') as "has_session!",
                  (select count(*) from runs where team_id = $1 and state in ('installing', 'queued')) as "waiting!""#,
        team.0,
        name,
    )
    .fetch_one(&mut *tx)
    .await?;
    if team_now.has_session {
        return Err(RunError::NameTaken { name: name.to_string() }.into());
    } else if team_now.waiting >= MAX_WAITING {
        return Err(RunError::QueueFull { limit: MAX_WAITING.to_string() }.into());
    }
    let mut progress = Box::<Progress>::default();
    progress.publication.branch = match &plan.request.branch {
        Some(branch) => Some(branch.clone()),
        None => forge::unused_branch(&mut *tx, team, &name, plan.request.repo.as_deref()).await?,
    };
    let needs_template = plan.install.is_some() || plan.environment.is_some();
    let state = if needs_template { RunState::Installing } else { RunState::Queued };
    let run = StoredRun {
        id,
        team,
        owner: user.id,
        key: user.key,
        name,
        state,
        plan: Box::new(plan),
        progress,
        attempt: Box::new(attempt),
        session: None,
        job_offset: 0,
        hold: None,
        fence: None,
    };
    store::insert(tx, &run, &origin).await?;
    announce(tx, Change::Run(id)).await?;
    locked::record(
        tx,
        &run,
        &user.name,
        "run.start",
        run.plan.request.repo.clone().unwrap_or("an uploaded repository".to_owned()),
    )
    .await?;
    Ok(id)
}

/// Fills in what the request leaves out, so that the request means the same when the run leaves the queue.
async fn plan(app: &App, user: &User, team: TeamId, mut request: StartRun) -> Result<Plan> {
    if let Some(digest) = request.upload
        && !app.objects.exists(&objects::upload(team, digest)).await?
    {
        return Err(Error::invalid("the repository has not been uploaded. See POST /v1/uploads"));
    }
    if let Some(digest) = request.lfs_upload
        && !app.objects.exists(&objects::upload(team, digest)).await?
    {
        return Err(Error::invalid("the LFS files have not been uploaded. See POST /v1/uploads"));
    }
    author::fill_in(&app.db, user, &mut request).await?;
    let profile = match &request.agent {
        Some(agent) => Some(run_settings::profile(&app.db, team, agent).await?),
        None => None,
    };
    let secret = profile
        .as_ref()
        .and_then(|profile| profile.secret_for(request.model.as_deref()))
        .transpose();
    let secret = secret.map_err(|_| Error::invalid("this agent needs `--model PROVIDER/MODEL`"))?;
    check_metered(&app.db, team, user.id, secret.as_ref(), &request.limits).await?;
    let is_for_repo = |stored: &secrets::StoredSecret| {
        stored.is_grantable
            && secrets::forges::is_built_in(&stored.secret.name)
            && request.upload.is_none()
            && request.repo.as_ref().is_some_and(|repo| stored.goes_to(repo))
    };
    let forge_token = secrets::list_for(&app.db, team, user.id)
        .await?
        .into_iter()
        .find(is_for_repo)
        .and_then(|stored| stored.secret.name.parse().ok());

    secrets::ids(&mut *app.db.acquire().await?, team, user.id, &request.check_secrets).await?;

    let setup = setup_access::of(&app.db, team, user.id, &request).await?;
    request.session.private |= secrets::any_personal(&app.db, &setup.secrets).await?;
    // An environment's build is part of the set-up.
    let as_asked = setup_access::session_during(&request);
    let session = &mut request.session;
    session.secrets.extend(secret.clone().into_iter().chain(forge_token));
    session.name = session.name.take().or_else(|| generate_name("run").parse().ok());
    let package = profile
        .as_ref()
        .and_then(|profile| profile.package.as_ref())
        .filter(|_| session.from.is_none());
    if package.is_some() && session.template.is_none() && request.environment.is_none() {
        session.template = DEV.parse().ok();
    }
    let (draft, from) = create::draft(app, user, session).await?;
    let during_setup = Access { setup: setup.clone(), ..draft.settings.access.clone() };
    let (policy, _) = during_setup.effective(&mut *app.db.acquire().await?, team).await?;
    change::check_within_ceiling(&policy, setup.allow.into_iter().map(Widening::Allow))?;
    check_size(&app.db, &draft).await?;
    quotas::check_size(&app.db, team, draft.size).await?;
    session.team = sqlx::query_scalar!("select name from teams where id = $1", team.0)
        .fetch_one(&app.db)
        .await?
        .parse()
        .ok();
    session.private = draft.settings.private;
    session.from = from.map(|(snapshot, _)| snapshot.to_string());
    (session.cpus, session.memory_mib, session.disk_mib) =
        (Some(draft.size.cpus), Some(draft.size.memory), Some(draft.size.disk));

    let agent = request.agent.clone().zip(package.cloned());
    let agent = agent.map(|(profile, package)| Agent { profile, package });
    let mut environment = None;
    let mut install = None;
    if let Some(definition) = request.environment.take() {
        let recipe =
            environments::Recipe::new(*definition, &as_asked, &draft, agent, secret.as_ref())?;
        environments::check(app, team, &recipe).await?;
        environment = Some(recipe);
    } else if let Some(Agent { profile, package }) = agent {
        let (template, definition) = agents::on_draft(&app.db, &profile, &package, &draft).await?;
        session.template = Some(template);
        install = Some(definition);
    }
    // The draft's values are encrypted, unlike the request's.
    session.env = draft.settings.env;
    let prepared_setup = sqlx::query_scalar!(
        "select coalesce(plan #>> '{request,setup}', plan ->> 'prepared_setup') from runs
         where team_id = $1 and progress ->> 'snapshot' = $2",
        team.0,
        session.from,
    );
    let prepared_setup = prepared_setup.fetch_optional(&app.db).await?.flatten();
    let prepared_install = Recipe::of_snapshot(&app.db, team, session.from.as_deref()).await?;
    Ok(Plan { request, profile, secret, install, environment, prepared_setup, prepared_install })
}

/// A budget that nothing enforces is worse than none.
pub(super) async fn check_metered(
    db: &PgPool,
    team: TeamId,
    owner: UserId,
    secret: Option<&Name>,
    limits: &RunLimits,
) -> Result<()> {
    let Some(name) = secret.filter(|_| limits.budget_usd.is_some()) else { return Ok(()) };
    let prices = run_settings::prices(db, team).await?;
    let is_metered = |rule: &&Rule| {
        prices.destinations.contains(rule)
            || rule
                .to_string()
                .split(':')
                .next()
                .and_then(|name| name.parse().ok())
                .is_some_and(|it| prices.meters(&it))
    };
    match secrets::find(db, team, owner, name, None)
        .await?
        .secret
        .to
        .iter()
        .find(|rule| !is_metered(rule))
    {
        Some(rule) => Err(Error::invalid(format!(
            "calls to {rule} are not metered, so a budget would not hold. Add it to `destinations` with `paddock prices`"
        ))),
        None => Ok(()),
    }
}

/// A run that no host could ever hold would block the queue.
async fn check_size(db: &PgPool, draft: &Draft) -> Result<()> {
    let hosts = hosts::list(&mut *db.acquire().await?).await?;
    let size = draft.size;
    let fits = |room: &paddock_protocol::Resources| {
        room.cpus >= size.cpus && room.memory >= size.memory && room.disk >= size.disk
    };
    match hosts.iter().any(|host| fits(&host.capacity)) {
        true => Ok(()),
        false => Err(PlacementError::TooLarge { size: size.to_string() }.into()),
    }
}
