//! Projects' own environments: templates that the system builds from a Dockerfile or a dev container, and names
//! after all that went into them. An agent goes on top in a second template, so that all agents share the first.
//!
//! As with [`agents`], nobody else builds these templates or enters their builders, and no cached step is used.
//! So a member can make only the environment that their own files give, under the name that those files give.

mod expiry;
mod recipe;

use std::{collections::BTreeMap, sync::Arc};

use paddock_protocol::{
    Name, TeamId,
    api::{Build, Environment, PrepareEnvironment, RegistryLogin, StartBuild, User},
    template::{BASE, DEV},
};
use sqlx::PgPool;

pub use self::{
    expiry::remove_unused,
    recipe::{Agent, Recipe, is_reserved},
};
use super::{
    agents,
    lifecycle::{self, Terms},
};
use crate::{
    catalog::{
        policies::presets,
        run_settings,
        templates::{self, builds},
    },
    error::{Error, Result},
    identity::principal::SYSTEM,
    platform::app::App,
    sessions::{access::Access, create, overlay::Overlay},
    trail::contacts,
};

/// Who needs an environment. A run stores no login.
pub enum Asker {
    Run,
    Person { registry_logins: BTreeMap<String, RegistryLogin> },
}

/// Finds the template for a session, or starts the next build on the way to that template.
pub async fn prepare(
    app: &Arc<App>,
    user: &User,
    request: PrepareEnvironment,
) -> Result<Environment> {
    let PrepareEnvironment { mut session, environment, agent, registry_logins } = request;
    if session.from.is_some() {
        return Err(Error::invalid("a snapshot has its own disk. Leave out `from`"));
    }
    let (mut draft, _) = create::draft(app, user, &session).await?;
    let profile = match &agent {
        Some(name) => Some(run_settings::profile(&app.db, draft.team, name).await?),
        None => None,
    };
    let secret = profile.as_ref().and_then(|profile| profile.secret_for(None)?.ok());
    let package = profile.and_then(|profile| profile.package);
    let agent = agent.zip(package).map(|(profile, package)| Agent { profile, package });
    if let Some(definition) = environment {
        let recipe = Recipe::new(definition, &session, &draft, agent, secret.as_ref())?;
        check(app, draft.team, &recipe).await?;
        let environment =
            advance(app, draft.team, &recipe, Asker::Person { registry_logins }).await?;
        if let Some(build) = &environment.build {
            builds::mark_wanted(&app.db, build.id).await?;
        }
        return Ok(environment);
    }
    let Some(Agent { profile, package }) = agent else {
        let template =
            session.template.map_or_else(|| BASE.parse(), Ok).map_err(Error::internal)?;
        return Ok(Environment { template, build: None });
    };
    if session.template.is_none() {
        session.template = DEV.parse().ok();
        (draft, _) = create::draft(app, user, &session).await?;
    }
    let (name, definition) = agents::on_draft(&app.db, &profile, &package, &draft).await?;
    let request = StartBuild { definition: Some(definition), ..StartBuild::default() };
    agents::ensure(app, draft.team, name, request, Terms::default()).await
}

/// Refuses what can be known to fail, before a run is accepted.
pub async fn check(app: &App, team: TeamId, recipe: &Recipe) -> Result<()> {
    lifecycle::check(app, team, &recipe.definition).await?;
    if let Some(agent) = &recipe.agent {
        let definition = agents::installation(&agent.package, recipe.size, None)?;
        presets::expand(&mut *app.db.acquire().await?, &definition.presets).await?;
    }
    Ok(())
}

/// Returns the recipe's template, or the build to wait for. A build that has failed is started again.
pub async fn advance(
    app: &Arc<App>,
    team: TeamId,
    recipe: &Recipe,
    asker: Asker,
) -> Result<Environment> {
    let is_for_runs = matches!(asker, Asker::Run);
    let registry_logins = match asker {
        Asker::Run => BTreeMap::new(),
        Asker::Person { registry_logins } => registry_logins,
    };
    let private_to = recipe.private_to;
    let name = choose_name(&app.db, team, recipe).await?;
    let definition = Some(recipe.definition.clone());
    let request = StartBuild { definition, registry_logins, ..StartBuild::default() };
    let terms =
        Terms { access: Some(access(&app.db, team, recipe).await?), private_to, is_for_runs };
    templates::mark_used(&app.db, team, &name).await?;
    let base = agents::ensure(app, team, name, request, terms).await?;
    let Some(agent) = recipe.agent.as_ref().filter(|_| base.build.is_none()) else {
        return Ok(base);
    };

    let (origin, _) =
        templates::resolve(app, team, base.template.as_str(), recipe.size.into()).await?;
    let name = agent.name_on(&origin.snapshot)?;
    let definition = agents::installation(&agent.package, recipe.size, Some(base.template))?;
    let request = StartBuild { definition: Some(definition), ..StartBuild::default() };
    templates::mark_used(&app.db, team, &name).await?;
    agents::ensure(app, team, name, request, Terms { access: None, private_to, is_for_runs }).await
}

async fn access(db: &PgPool, team: TeamId, recipe: &Recipe) -> Result<Access> {
    let definition = recipe.definition.clone();
    let overlay = Overlay {
        presets: definition.presets,
        allow: definition.allow,
        passthrough: definition.passthrough,
        deny: recipe.deny.clone(),
        ..Overlay::default()
    };
    let policy = Some(recipe.policy.clone());
    // Whoever asked for the environment has been found to be allowed its secrets.
    let grantor = recipe.private_to.unwrap_or(SYSTEM);
    let access = Access::new(db, team, grantor, policy, overlay, &definition.secrets).await?;
    Ok(Access { never_pushes: true, ..access })
}

/// The recipe's own name, unless the same files have been built with fewer grants and were denied nothing.
/// More grants would not have changed such a build, so allowing a destination for the agent builds nothing.
async fn choose_name(db: &PgPool, team: TeamId, recipe: &Recipe) -> Result<Name> {
    let own = recipe.name()?;
    let family = sqlx::query!(
        r#"select name, version_id as "build!" from templates
           where team_id = $1 and starts_with(name, $2) and owner_id = $4 and version_id is not null
           order by name <> $3, id"#,
        team.0,
        recipe.family()?,
        own.as_str(),
        SYSTEM.0,
    );
    for row in family.fetch_all(db).await? {
        let Some((build, _)) = builds::load(db, row.build.into()).await? else { continue };
        if row.name == own.as_str()
            || (recipe.covers(&build.definition) && !was_denied(db, &build).await?)
        {
            return row.name.parse().map_err(Error::internal);
        }
    }
    Ok(own)
}

async fn was_denied(db: &PgPool, build: &Build) -> Result<bool> {
    for session in [build.session, build.steps_session].into_iter().flatten() {
        if !contacts::denied(db, session).await?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}
