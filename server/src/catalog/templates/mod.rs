//! Templates: what a session's disk starts as.

pub mod builds;
pub mod visibility;

use std::{collections::BTreeMap, time::Duration};

use paddock_protocol::{
    BuildId, HostId, Mebibytes, Name, Resources, SnapshotId, TeamId, UserId,
    api::{Resize, Template},
    host_link::Image,
    template::{BASE, DEV},
};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::ownership::{self, Existing};
use crate::{
    error::{Error, Result, TemplateError},
    identity::{
        authorization::Action,
        principal::{self, Principal},
    },
    platform::{
        app::App,
        config::Defaults,
        precondition::{ETag, Precondition},
    },
};

/// The size of the `dev` template's disk, as its recipe on the host has it.
const DEV_DISK: Mebibytes = Mebibytes::gib(4);

/// What a template gives to every command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessDefaults {
    pub user: Option<String>,
    pub env: BTreeMap<String, String>,
}

/// What a new session is made from.
#[derive(Clone)]
pub struct Origin {
    pub template: String,
    pub image: Image,
    /// The layer or snapshot that the session's disk comes from.
    pub snapshot: Option<SnapshotId>,
    /// The host that has the session's volumes.
    pub host: Option<HostId>,
    pub defaults: ProcessDefaults,
}

impl Origin {
    pub fn built_in(name: &str) -> Result<Self> {
        let image = Image::BuiltIn(name.parse().map_err(Error::internal)?);
        Ok(Self {
            template: name.to_owned(),
            image,
            host: None,
            snapshot: None,
            defaults: ProcessDefaults::default(),
        })
    }
}

pub fn missing(name: &str) -> Error {
    TemplateError::NotFound { name: name.to_string() }.into()
}

/// Returns a template, and the size of a session of that template.
pub async fn resolve(
    app: &App,
    team: TeamId,
    name: &str,
    resize: Resize,
) -> Result<(Origin, Resources)> {
    let Defaults { cpus, memory, disk } = app.config.defaults;
    let (origin, usual, smallest) = match name {
        BASE | DEV => {
            let smallest = if name == DEV { DEV_DISK } else { Resources::SMALLEST.disk };
            (
                Origin::built_in(name)?,
                Resources { cpus, memory, disk: disk.max(smallest) },
                smallest,
            )
        }
        _ => {
            let version = sqlx::query!(
                r#"select b.size as "size?", b.process_defaults as "defaults?", n.id as "layer?"
                   from templates t left join builds b on b.id = t.version_id
                   left join snapshots n on n.id = b.layers[cardinality(b.layers)]
                   where t.team_id = $1 and t.name = $2"#,
                team.0,
                name,
            );
            let row = version.fetch_optional(&app.db).await?.ok_or_else(|| missing(name))?;
            let (Some(size), Some(defaults), Some(layer)) = (row.size, row.defaults, row.layer)
            else {
                return Err(TemplateError::NotBuilt { name: name.to_string() }.into());
            };
            let size: Resources = serde_json::from_value(size)?;
            let defaults = serde_json::from_value(defaults)?;
            let image = Image::Layer(layer.into());
            let snapshot = Some(layer.into());
            (
                Origin { template: name.to_owned(), image, snapshot, host: None, defaults },
                size,
                size.disk,
            )
        }
    };
    let size = resized(usual, resize)?;
    if size.disk < smallest {
        return Err(Error::invalid(format!(
            "the disk of {name} is {smallest}. Ask for that or more"
        )));
    }
    Ok((origin, size))
}

pub async fn list(db: &PgPool, team: TeamId) -> Result<Vec<Template>> {
    let rows = sqlx::query!(
        r#"select t.name, teams.name as team, version.created_at as "built_at?",
                  (select id from builds where template_id = t.id order by id desc limit 1) as last_build
           from templates t join teams on teams.id = t.team_id left join builds version on version.id = t.version_id
           where t.team_id = $1 order by t.name"#,
        team.0
    );
    let built_in = |name: &str| Template {
        name: name.to_owned(),
        team: None,
        built_at: None,
        last_build: None,
    };
    let mut templates = vec![built_in(BASE), built_in(DEV)];
    for row in rows.fetch_all(db).await? {
        let last_build = match row.last_build {
            Some(id) => builds::load(db, id.into()).await?.map(|(build, _)| build),
            None => None,
        };
        templates.push(Template {
            name: row.name,
            team: Some(row.team),
            built_at: row.built_at,
            last_build,
        });
    }
    Ok(templates)
}

pub async fn find(db: &PgPool, team: TeamId, name: &Name) -> Result<Template> {
    let found = list(db, team).await?.into_iter().find(|template| template.name == name.as_str());
    found.ok_or_else(|| missing(name.as_str()))
}

/// A template's last build holds its definition, so that build's id names the template's state.
pub fn etag(last_build: Option<BuildId>) -> ETag {
    ETag::new(last_build.map(|id| id.to_string()).unwrap_or_default())
}

/// Returns the template's id, if the template exists. Fails unless the principal may replace the template.
pub async fn find_replaceable(
    tx: &mut PgConnection,
    principal: &Principal,
    team: TeamId,
    name: &Name,
    precondition: &Precondition,
) -> Result<Option<Uuid>> {
    let row = sqlx::query!(
        "select id, owner_id, (select id from builds where template_id = t.id order by id desc limit 1) as last_build
         from templates t where team_id = $1 and name = $2",
        team.0,
        name.as_str()
    );
    let row = row.fetch_optional(tx).await?;
    let existing = row.as_ref().map(|row| Existing {
        etag: etag(row.last_build.map(BuildId)),
        control: Action::Control { team, owner: row.owner_id.into() },
    });
    let subject = format!("the template {name}");
    ownership::require_replaceable(principal, &subject, existing, precondition, || {
        missing(name.as_str())
    })?;
    Ok(row.map(|row| row.id))
}

pub fn resized(usual: Resources, resize: Resize) -> Result<Resources> {
    let size = Resources {
        cpus: resize.cpus.unwrap_or(usual.cpus),
        memory: resize.memory_mib.unwrap_or(usual.memory),
        disk: resize.disk_mib.unwrap_or(usual.disk),
    };
    size.check().map(|()| size).map_err(Error::invalid)
}

/// Does nothing if the template exists.
pub async fn insert(
    tx: &mut PgConnection,
    id: Uuid,
    team: TeamId,
    owner: UserId,
    name: &Name,
    private_to: Option<UserId>,
) -> Result<()> {
    sqlx::query!(
        "insert into templates (id, team_id, owner_id, name, private_to) values ($1, $2, $3, $4, $5)
         on conflict do nothing",
        id,
        team.0,
        owner.0,
        name.as_str(),
        private_to.map(|user| user.0),
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// New sessions of the build's template start from this build.
pub async fn set_version(tx: &mut PgConnection, build: BuildId) -> Result<()> {
    sqlx::query!(
        "update templates set version_id = $1 where id = (select template_id from builds where id = $1)",
        build.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn remove(tx: &mut PgConnection, id: Uuid) -> Result<()> {
    sqlx::query!("delete from templates where id = $1", id).execute(tx).await?;
    Ok(())
}

pub async fn mark_used(db: &PgPool, team: TeamId, name: &Name) -> Result<()> {
    sqlx::query!(
        "update templates set used_at = now() where team_id = $1 and name = $2",
        team.0,
        name.as_str()
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Returns whether the template was removed.
pub async fn remove_if_unused_for(tx: &mut PgConnection, id: Uuid, time: Duration) -> Result<bool> {
    let removed = sqlx::query!(
        "delete from templates where id = $1 and used_at < now() - make_interval(secs => $2)",
        id,
        time.as_secs_f64()
    );
    Ok(removed.execute(tx).await?.rows_affected() > 0)
}

/// Gives the system a template that a person owns, with no version. Returns the template's id, if there was
/// such a template.
pub async fn take_over(tx: &mut PgConnection, team: TeamId, name: &Name) -> Result<Option<Uuid>> {
    let taken = sqlx::query_scalar!(
        "update templates set owner_id = $3, version_id = null
         where team_id = $1 and name = $2 and owner_id <> $3 returning id",
        team.0,
        name.as_str(),
        principal::SYSTEM.0,
    );
    Ok(taken.fetch_optional(tx).await?)
}
