//! Templates: what a session's disk starts as.

use std::{collections::BTreeMap, time::Duration};

use paddock_protocol::{
    BuildId, HostId, Mebibytes, Name, Resources, SnapshotId, TeamId, UserId,
    api::{Resize, Template, User},
    event,
    host_link::Image,
    template::{BASE, DEV},
};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use crate::{
    error::{Error, Result},
    identity::authorization::{self, Action},
    platform::{
        app::App,
        changes::{Change, announce},
        config::Defaults,
        precondition::{ETag, Precondition},
    },
    sessions::{Stored, create::resized},
    trail,
    workflows::builds::lifecycle,
};

/// As its recipe on the host has it.
const DEV_DISK: Mebibytes = Mebibytes::gib(4);
const UNUSED_UPLOAD_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// What a template gives to every command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessDefaults {
    pub user: Option<String>,
    pub env: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Origin {
    pub template: String,
    pub image: Image,
    /// The layer or snapshot that its disk comes from.
    pub snapshot: Option<SnapshotId>,
    /// Where its volumes are.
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

    /// For a session whose disk will come from a snapshot of this one.
    pub fn like(source: &Stored, snapshot: SnapshotId) -> Result<Self> {
        let (template, defaults) = (source.session.template.clone(), source.defaults.clone());
        Ok(Self { template, snapshot: Some(snapshot), defaults, ..Self::built_in(BASE)? })
    }
}

pub fn missing(name: &str) -> Error {
    Error::not_found(format!("there is no template {name}. `paddock template ls` lists yours"))
}

/// Returns a template, and the size of a session of it.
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
                let detail = format!(
                    "no build of {name} has succeeded yet. See `paddock template logs {name}`"
                );
                return Err(Error::conflict("not_built", detail));
            };
            let (size, defaults): (Resources, _) =
                (serde_json::from_value(size)?, serde_json::from_value(defaults)?);
            let (image, snapshot) = (Image::Layer(layer.into()), Some(layer.into()));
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
            Some(id) => lifecycle::load(db, id.into()).await?.map(|(build, _)| build),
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

/// A template's last build holds its definition, so that build's id names its state.
pub fn etag(last_build: Option<BuildId>) -> ETag {
    ETag::new(last_build.map(|id| id.to_string()).unwrap_or_default())
}

/// Whoever changes which layers are needed holds this, so that none is dropped as it is being taken.
pub async fn lock_layers(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!("select id from teams where id = $1 for no key update", team.0)
        .fetch_one(tx)
        .await?;
    Ok(())
}

/// Returns the template's id, if it exists and the user may replace it.
pub async fn controlled(
    tx: &mut PgConnection,
    user: &User,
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
    let current = row.as_ref().map(|row| etag(row.last_build.map(BuildId)));
    precondition.check(&format!("the template {name}"), current)?;
    let Some(row) = row else { return Ok(None) };
    authorization::require(user, Action::Control { team, owner: UserId(row.owner_id) }, || {
        missing(name.as_str())
    })?;
    Ok(Some(row.id))
}

/// Its sessions have disks of their own, and are not affected. A build that is under way ends.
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
    lock_layers(&mut tx, team).await?;
    let id = controlled(&mut tx, user, team, name, precondition).await?;
    let id = id.ok_or_else(|| missing(name.as_str()))?;
    sqlx::query!(
        "with pool as (delete from pools where team_id = $2 and template = $3) delete from templates where id = $1",
        id,
        team.0,
        name.as_str()
    )
    .execute(&mut *tx)
    .await?;
    drop_unused(&mut tx, team).await?;
    let action = event::Action::new(&user.name, "template.delete", Some(name.to_string()));
    trail::administration(&mut tx, Some(team), action).await?;
    Ok(tx.commit().await?)
}

/// Drops a team's superseded builds, and then the layers that no build has.
pub async fn drop_unused(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!(
        "delete from builds b using templates t
         where t.id = b.template_id and t.team_id = $1 and b.id is distinct from t.version_id
           and exists (select from builds newer where newer.template_id = t.id and newer.id > b.id)",
        team.0
    )
    .execute(&mut *tx)
    .await?;
    let doomed = sqlx::query!(
        "update snapshots n set doomed = true from sessions s
         where s.id = n.session_id and s.team_id = $1 and n.layer_key is not null and not n.doomed
           and not exists (select from builds where n.id = any(layers))",
        team.0
    );
    doomed.execute(&mut *tx).await?;
    announce(tx, Change::Garbage).await
}

pub async fn prune_uploads(app: &App) -> Result<()> {
    let kept = sqlx::query_scalar!(
        r#"select substr(jsonb_path_query(definition, 'strict $.**.upload ? (@.type() == "string")') #>> '{}', 8) from builds
           union select substr(plan #>> '{request,upload}', 8) from runs where state <> 'ended'"#
    );
    let kept: std::collections::HashSet<String> =
        kept.fetch_all(&app.db).await?.into_iter().flatten().collect();
    app.objects.prune_uploads(UNUSED_UPLOAD_LIFETIME, |digest| kept.contains(digest)).await
}
