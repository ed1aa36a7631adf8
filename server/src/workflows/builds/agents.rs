//! The templates that hold agents. A run gives its prompt and its secrets to whatever is installed
//! in such a template, so these templates belong to the system: nobody else builds them, or enters their
//! builders.

use std::sync::Arc;

use paddock_protocol::{
    BuildId, Name, TeamId,
    api::{StartBuild, Template, User},
    template::Definition,
};
use sha2::{Digest, Sha256};
use sqlx::PgPool;

use super::{layers, lifecycle};
use crate::{
    catalog::templates::{self, builds, find_replaceable},
    error::{Error, Result, TemplateError},
    identity::principal::{Principal, SYSTEM},
    platform::{app::App, precondition::Precondition},
};

const PREFIX: &str = "agent-";
/// Enough digits that nobody can find another base whose template has the same name.
const KEY_DIGITS: usize = 16;
/// Release 0.1.0 had this many digits, and its waiting runs still use such names.
const SHORT_KEY_DIGITS: usize = 8;

/// `inputs` is all that the template's content depends on.
pub fn name(agent: &Name, inputs: &str) -> Result<Name> {
    let key = hex::encode(Sha256::digest(inputs));
    let name = format!("{PREFIX}{:.40}-{key:.KEY_DIGITS$}", agent.as_str());
    name.parse().map_err(Error::internal)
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

/// No cached step is used, since a member may have changed that step's disk from inside their own build.
pub async fn install(
    app: Arc<App>,
    team: TeamId,
    name: Name,
    definition: Definition,
) -> Result<BuildId> {
    let system = Principal::System { owner: SYSTEM };
    let request =
        StartBuild { definition: Some(definition), no_cache: true, ..StartBuild::default() };
    lifecycle::launch(app, system, team, name, request, &Precondition::default()).await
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
