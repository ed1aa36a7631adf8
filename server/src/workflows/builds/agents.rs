//! The templates that hold agents. A run gives its prompt and its secrets to whatever is installed
//! in such a template, so these templates belong to the system: nobody else builds them, or enters their
//! builders.

use std::sync::Arc;

use paddock_protocol::{
    BuildId, Name, Resources, TeamId,
    api::{BuildState, Environment, StartBuild, Template, User},
    template::{Definition, Step},
    text::shell_word,
};
use sha2::{Digest, Sha256};
use sqlx::PgPool;

use super::{
    layers,
    lifecycle::{self, Terms},
};
use crate::{
    catalog::{
        policies::presets,
        templates::{self, builds, find_replaceable},
    },
    error::{Error, ErrorKind, Result, TemplateError},
    identity::principal::{Principal, SYSTEM},
    platform::{app::App, precondition::Precondition},
    sessions::draft::Draft,
};

const PREFIX: &str = "agent-";
/// Enough digits that nobody can find another base whose template has the same name.
const KEY_DIGITS: usize = 16;
/// Release 0.1.0 had this many digits, and its waiting runs still use such names.
const SHORT_KEY_DIGITS: usize = 8;

/// `inputs` is all that the template's content depends on.
fn name(agent: &Name, inputs: &str) -> Result<Name> {
    let key = hex::encode(Sha256::digest(inputs));
    let name = format!("{PREFIX}{:.40}-{key:.KEY_DIGITS$}", agent.as_str());
    name.parse().map_err(Error::internal)
}

pub fn installation(package: &str, size: Resources, from: Option<Name>) -> Result<Definition> {
    let package = shell_word(package);
    Ok(Definition {
        from,
        cpus: Some(size.cpus),
        memory: Some(size.memory),
        disk: Some(size.disk),
        presets: vec!["npm".parse().map_err(Error::internal)?],
        steps: vec![Step {
            run: Some(format!("package={package}\n{}", include_str!("install_agent.sh"))),
            ..Step::default()
        }],
        ..Definition::default()
    })
}

/// The name and the definition of the template that has an agent on top of a draft's own template.
pub async fn on_draft(
    db: &PgPool,
    agent: &Name,
    package: &str,
    draft: &Draft,
) -> Result<(Name, Definition)> {
    let from = draft.origin.template.parse().map_err(Error::internal)?;
    let definition = installation(package, draft.size, Some(from))?;
    presets::expand(&mut *db.acquire().await?, &definition.presets).await?;
    let inputs = format!("{package} {:?} {}", draft.origin.image, draft.size.disk);
    Ok((name(agent, &inputs)?, definition))
}

pub fn is_reserved(name: &Name) -> bool {
    let parts = name.as_str().strip_prefix(PREFIX).and_then(|rest| rest.rsplit_once('-'));
    parts.is_some_and(|(_, key)| {
        [KEY_DIGITS, SHORT_KEY_DIGITS].contains(&key.len())
            && key.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

/// The system's template of this name. A template that a person owns dates from before these names were
/// reserved, and is emptied and taken over.
pub async fn find(db: &PgPool, team: TeamId, name: &Name) -> Result<Option<Template>> {
    let mut tx = db.begin().await?;
    layers::lock(&mut tx, team).await?;
    if let Some(id) = templates::take_over(&mut tx, team, name).await? {
        builds::remove_all(&mut tx, id).await?;
        layers::drop_unused(&mut tx, team).await?;
    }
    tx.commit().await?;
    Ok(templates::list(db, team).await?.into_iter().find(|template| template.name == name.as_str()))
}

/// Returns the system's template if that is built, and otherwise the build to wait for. Starts a build unless
/// one is under way.
pub async fn ensure(
    app: &Arc<App>,
    team: TeamId,
    name: Name,
    request: StartBuild,
    terms: Terms,
) -> Result<Environment> {
    let is_settled = |template: &Template| {
        template.built_at.is_some()
            || template.last_build.as_ref().is_some_and(|it| it.state == BuildState::Building)
    };
    let mut template = find(&app.db, team, &name).await?;
    if !template.as_ref().is_some_and(is_settled) {
        match launch(app.clone(), team, name.clone(), request, terms).await {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Template(TemplateError::BeingBuilt { .. })
                ) => {}
            started => drop(started?),
        }
        template = find(&app.db, team, &name).await?;
    }
    let Template { built_at, last_build, .. } = template.ok_or(TemplateError::JustReplaced)?;
    Ok(Environment { template: name, build: last_build.filter(|_| built_at.is_none()) })
}

/// No cached step is used, since a member may have changed that step's disk from inside their own build.
async fn launch(
    app: Arc<App>,
    team: TeamId,
    name: Name,
    request: StartBuild,
    terms: Terms,
) -> Result<BuildId> {
    let system = Principal::System { owner: SYSTEM };
    let request = StartBuild { no_cache: true, ..request };
    lifecycle::launch(app, system, team, name, request, &Precondition::default(), terms).await
}

pub async fn install(
    app: Arc<App>,
    team: TeamId,
    name: Name,
    definition: Definition,
) -> Result<BuildId> {
    let request = StartBuild { definition: Some(definition), ..StartBuild::default() };
    launch(app, team, name, request, Terms::default()).await
}

/// A team owner may have the system install an agent again, for updates. Nobody may supply the definition.
pub async fn rebuild(
    app: Arc<App>,
    user: &User,
    team: TeamId,
    name: Name,
    request: &StartBuild,
    precondition: &Precondition,
) -> Result<BuildId> {
    let reserved = || Error::from(TemplateError::Reserved { name: name.to_string() });
    let installed = sqlx::query_scalar!(
        "select b.definition from templates t join builds b on b.template_id = t.id
         where t.team_id = $1 and t.name = $2 and t.owner_id = $3 order by b.id desc limit 1",
        team.0,
        name.as_str(),
        SYSTEM.0,
    );
    let installed = installed.fetch_optional(&app.db).await?;
    let definition = installed.filter(|_| request.definition.is_none()).ok_or_else(reserved)?;
    find_replaceable(
        &mut *app.db.acquire().await?,
        &Principal::Person(user.clone()),
        team,
        &name,
        precondition,
    )
    .await?;
    install(app, team, name, serde_json::from_value(definition)?).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_of_the_form_that_agents_get_are_reserved() {
        for agent in ["claude", &"a".repeat(63)] {
            assert!(is_reserved(&name(&agent.parse().unwrap(), "inputs").unwrap()));
        }
        assert!(is_reserved(&"Agent-Claude-0123ABCD".parse().unwrap()));
        for free in ["agent", "agent-tools", "agent-web-frontend", "my-agent-x-0123abcd"] {
            assert!(!is_reserved(&free.parse().unwrap()), "{free}");
        }
    }
}
