//! The `builds` table. A template keeps its version and its newest build, whose layers are the step cache.

use paddock_protocol::{
    BuildId, Name, Resources, SessionId, SnapshotId, TeamId,
    api::{Build, BuildState},
    template::Definition,
    text::printable,
};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::ProcessDefaults;
use crate::{
    error::{Result, TemplateError, if_taken},
    platform::{
        changes::{Change, announce},
        sql_enum::{Sql, SqlEnum},
    },
};

impl SqlEnum for BuildState {
    const SQL_TYPE: &str = "build_state";
}

pub async fn load(db: &PgPool, id: BuildId) -> Result<Option<(Build, TeamId)>> {
    let row = sqlx::query!(
        r#"select b.state as "state: Sql<BuildState>", b.error, b.session_id, b.steps_session_id, b.definition, t.team_id
         from builds b join templates t on t.id = b.template_id where b.id = $1"#,
        id.0
    );
    let Some(row) = row.fetch_optional(db).await? else { return Ok(None) };
    let definition = serde_json::from_value(row.definition)?;
    let build = Build {
        id,
        state: row.state.0,
        error: row.error,
        session: row.session_id.map(Into::into),
        steps_session: row.steps_session_id.map(Into::into),
        definition,
    };
    Ok(Some((build, row.team_id.into())))
}

pub async fn insert(
    tx: &mut PgConnection,
    id: BuildId,
    template: Uuid,
    name: &Name,
    definition: &Definition,
    is_for_runs: bool,
) -> Result<()> {
    sqlx::query!(
        "insert into builds (id, template_id, definition, is_for_runs) values ($1, $2, $3, $4)",
        id.0,
        template,
        serde_json::to_value(definition)?,
        is_for_runs,
    )
    .execute(tx)
    .await
    .map_err(if_taken(TemplateError::BeingBuilt { name: name.to_string() }))?;
    Ok(())
}

/// Lets a build go on, whatever becomes of the runs that it was started for.
pub async fn mark_wanted(db: &PgPool, id: BuildId) -> Result<()> {
    sqlx::query!("update builds set is_for_runs = false where id = $1", id.0).execute(db).await?;
    Ok(())
}

/// A build's second session is the one that runs the steps after a Dockerfile.
pub async fn add_builder(tx: &mut PgConnection, id: BuildId, builder: SessionId) -> Result<()> {
    sqlx::query!(
        "update builds set session_id = coalesce(session_id, $2),
             steps_session_id = case when session_id is not null then $2::uuid end
         where id = $1",
        id.0,
        builder.0
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Returns false if the build has been deleted.
pub async fn add_layer(tx: &mut PgConnection, id: BuildId, layer: SnapshotId) -> Result<bool> {
    let changed =
        sqlx::query!("update builds set layers = layers || $2::uuid where id = $1", id.0, layer.0);
    Ok(changed.execute(tx).await?.rows_affected() > 0)
}

/// Ends a build that is under way. A build that succeeds becomes its template's version.
pub async fn finish(
    tx: &mut PgConnection,
    id: BuildId,
    built: &Result<(Resources, ProcessDefaults)>,
) -> Result<()> {
    let state = if built.is_ok() { BuildState::Succeeded } else { BuildState::Failed };
    let finished = sqlx::query!(
        "update builds set state = $2, error = $3, size = $4, process_defaults = $5 where id = $1 and state = 'building'",
        id.0,
        Sql(state) as _,
        built.as_ref().err().map(|error| printable(&error.to_string())),
        built.as_ref().ok().map(|(size, _)| serde_json::to_value(size)).transpose()?,
        built.as_ref().ok().map(|(_, defaults)| serde_json::to_value(defaults)).transpose()?,
    );
    if finished.execute(&mut *tx).await?.rows_affected() > 0 && built.is_ok() {
        super::set_version(tx, id).await?;
    }
    announce(tx, Change::Build(id)).await
}

pub async fn remove_superseded(tx: &mut PgConnection, team: TeamId) -> Result<()> {
    sqlx::query!(
        "delete from builds b using templates t
         where t.id = b.template_id and t.team_id = $1 and b.id is distinct from t.version_id
           and exists (select from builds newer where newer.template_id = t.id and newer.id > b.id)",
        team.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn remove_all(tx: &mut PgConnection, template: Uuid) -> Result<()> {
    sqlx::query!("delete from builds where template_id = $1", template).execute(tx).await?;
    Ok(())
}
