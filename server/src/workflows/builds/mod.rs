//! Building templates.
//!
//! A template is built by a session like any other, under a policy and with an audit trail. Even an
//! image's layers are unpacked in that session, onto an empty disk, so no host ever reads those layers. The
//! disk after each step is kept as a *layer*, and the last layer is the template.

pub mod agents;
mod builder;
pub mod denials;
mod devcontainer;
mod dockerfile;
pub mod environments;
mod guest;
mod image;
mod layers;
pub mod lifecycle;
pub mod log;
mod plan;

use std::sync::Arc;

use paddock_protocol::{
    BuildId, Name, TeamId,
    api::{StartBuild, User},
    event,
    template::{BASE, BLANK, DEV},
};
use sqlx::PgPool;

use self::lifecycle::{Terms, launch};
use super::pools;
use crate::{
    catalog::templates::{self, find_replaceable},
    error::{Error, Result, TemplateError},
    identity::principal::Principal,
    platform::{app::App, precondition::Precondition},
    trail,
};

/// Deletes a template. The template's sessions have disks of their own, and are not affected. A build that is
/// under way ends.
pub async fn delete(
    db: &PgPool,
    user: &User,
    team: TeamId,
    name: &Name,
    precondition: &Precondition,
) -> Result<()> {
    if [BASE, DEV].contains(&name.as_str()) {
        return Err(Error::invalid(format!("{name} is built in, and cannot be deleted")));
    }
    let mut tx = db.begin().await?;
    layers::lock(&mut tx, team).await?;
    let id = find_replaceable(&mut tx, &Principal::Person(user.clone()), team, name, precondition)
        .await?;
    let id = id.ok_or_else(|| templates::missing(name.as_str()))?;
    pools::remove_for_template(&mut tx, team, name).await?;
    templates::remove(&mut tx, id).await?;
    layers::drop_unused(&mut tx, team).await?;
    let action = event::Action::new(&user.name, "template.delete", Some(name.to_string()));
    trail::administration(&mut tx, Some(team), action).await?;
    Ok(tx.commit().await?)
}

pub async fn start(
    app: Arc<App>,
    user: User,
    team: TeamId,
    name: Name,
    request: StartBuild,
    precondition: &Precondition,
) -> Result<BuildId> {
    if [BASE, BLANK, DEV].contains(&name.as_str()) {
        return Err(Error::invalid(format!(
            "{name} is built in. Choose another name, or update it on each host with `paddock host prepare --refresh`"
        )));
    }
    if agents::is_reserved(&name) {
        return agents::rebuild(app, &user, team, name, &request, precondition).await;
    } else if environments::is_reserved(&name) {
        return Err(TemplateError::Reserved { name: name.to_string() }.into());
    }
    if let Some(parent) = request.definition.as_ref().and_then(|it| it.from.as_ref()) {
        templates::visibility::require(&app.db, &user, team, parent.as_str()).await?;
    }
    let person = Principal::Person(user);
    launch(app, person, team, name, request, precondition, Terms::default()).await
}
