//! A build's row, from its start to its end. The server that accepts a build runs it. If that server
//! goes away the build fails, and the next one finds the steps that were finished.

use std::{sync::Arc, time::Duration};

use paddock_protocol::{
    BuildId, Name, Resources, TeamId,
    api::{Build, StartBuild, User, from_wire_name},
    event,
    host_link::Goal,
    policy::MAX_RULES,
    template::{BASE, BLANK, DEV, Definition},
    text::printable,
};
use sqlx::PgPool;
use tracing::Instrument;
use uuid::Uuid;

use super::{agents, builder::Run};
use crate::{
    catalog::templates::{self, ProcessDefaults, controlled, drop_unused, lock_layers, missing},
    error::{Error, Result, if_taken},
    platform::{
        app::App,
        changes::{Change, announce},
        job_failures, objects,
        precondition::Precondition,
    },
    sessions::{create::check_entries, lifecycle},
    trail,
    workflows::timers::ACTOR,
};

pub const JOB: &str = "abandoned builds";
const HEARTBEAT: Duration = Duration::from_secs(2);
const ABANDONED_SECONDS: f64 = 20.0;
pub const TIME_LIMIT: Duration = Duration::from_secs(6 * 3600);

pub async fn load(db: &PgPool, id: BuildId) -> Result<Option<(Build, TeamId)>> {
    let row = sqlx::query!(
        "select b.state, b.error, b.session_id, b.definition, t.team_id
         from builds b join templates t on t.id = b.template_id where b.id = $1",
        id.0
    );
    let Some(row) = row.fetch_optional(db).await? else { return Ok(None) };
    let (state, definition) =
        (from_wire_name(&row.state)?, serde_json::from_value(row.definition)?);
    let build =
        Build { id, state, error: row.error, session: row.session_id.map(Into::into), definition };
    Ok(Some((build, row.team_id.into())))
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
    match agents::is_reserved(&name) {
        true => agents::rebuild(app, &user, team, name, &request, precondition).await,
        false => launch(app, user, team, name, request, precondition).await,
    }
}

pub async fn launch(
    app: Arc<App>,
    user: User,
    team: TeamId,
    name: Name,
    request: StartBuild,
    precondition: &Precondition,
) -> Result<BuildId> {
    let definition = match request.definition {
        Some(definition) => definition,
        None => {
            templates::find(&app.db, team, &name)
                .await?
                .last_build
                .ok_or_else(|| missing(name.as_str()))?
                .definition
        }
    };
    check(&app, team, &definition).await?;

    let (id, mut tx) = (BuildId::generate(), app.db.begin().await?);
    lock_layers(&mut tx, team).await?;
    let template =
        controlled(&mut tx, &user, team, &name, precondition).await?.unwrap_or_else(Uuid::now_v7);
    sqlx::query!(
        "with template as (insert into templates values ($2, $3, $4, $5) on conflict do nothing)
         insert into builds (id, template_id, definition, alive_until)
         values ($1, $2, $6, now() + make_interval(secs => $7))",
        id.0,
        template,
        team.0,
        user.id.0,
        name.as_str(),
        serde_json::to_value(&definition)?,
        ABANDONED_SECONDS,
    )
    .execute(&mut *tx)
    .await
    .map_err(if_taken(
        "busy",
        format!("{name} is being built. `paddock template logs {name}` follows that"),
    ))?;
    let action = event::Action::new(&user.name, "template.build", Some(name.to_string()));
    trail::administration(&mut tx, Some(team), action).await?;
    tx.commit().await?;

    let run = Run::new(app.clone(), id, user, team, name, definition);
    let task = async move {
        let built = tokio::select! {
            built = run.build(request.no_cache, request.registry_login) => built,
            () = keep_alive(&app.db, id) => Err(Error::invalid("the template was deleted")),
            () = tokio::time::sleep(TIME_LIMIT) => Err(Error::invalid("it took more than 6 hours")),
        };
        if let Err(error) = run.dismiss_builder().await.and(finish(&app.db, id, built).await) {
            tracing::warn!(build = %id, "cannot record the end of a build: {error}");
        }
    };
    tokio::spawn(task.in_current_span());
    Ok(id)
}

async fn check(app: &App, team: TeamId, definition: &Definition) -> Result<()> {
    definition.check().map_err(Error::invalid)?;
    check_entries("variable", &definition.env)?;
    if definition.allow.len() > MAX_RULES || serde_json::to_string(definition)?.contains("\\u0000")
    {
        return Err(Error::invalid(format!(
            "a template has at most {MAX_RULES} rules, and no NUL"
        )));
    }
    let mut files: Vec<_> = definition.steps.iter().map(|step| (&step.copy, step.upload)).collect();
    files.push((&definition.archive, definition.upload));
    for (file, upload) in files {
        let is_uploaded = match upload {
            Some(digest) => app.objects.exists(&objects::upload(team, digest)).await?,
            None => false,
        };
        if let Some(file) = file
            && !is_uploaded
        {
            return Err(Error::invalid(format!(
                "{} has not been uploaded. See POST /v1/uploads",
                printable(file)
            )));
        }
    }
    Ok(())
}

/// Returns when the build's row has gone or has been given up on.
async fn keep_alive(db: &PgPool, id: BuildId) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let beat = sqlx::query!(
            "update builds set alive_until = now() + make_interval(secs => $2) where id = $1 and state = 'building'",
            id.0,
            ABANDONED_SECONDS
        );
        if beat.execute(db).await.is_ok_and(|done| done.rows_affected() == 0) {
            return;
        }
    }
}

async fn finish(
    db: &PgPool,
    id: BuildId,
    built: Result<(Resources, ProcessDefaults)>,
) -> Result<()> {
    let Some((_, team)) = load(db, id).await? else { return Ok(()) };
    let mut tx = db.begin().await?;
    lock_layers(&mut tx, team).await?;
    sqlx::query!(
        "with build as (
             update builds
             set state = case when $2::text is null then 'succeeded' else 'failed' end, error = $2, size = $3,
                 process_defaults = $4
             where id = $1 and state = 'building' returning template_id
         )
         update templates set version_id = $1 from build where id = build.template_id and $2 is null",
        id.0,
        built.as_ref().err().map(|error| printable(&error.to_string())),
        built.as_ref().ok().map(|(size, _)| serde_json::to_value(size)).transpose()?,
        built.as_ref().ok().map(|(_, defaults)| serde_json::to_value(defaults)).transpose()?,
    )
    .execute(&mut *tx)
    .await?;
    drop_unused(&mut tx, team).await?;
    announce(&mut tx, Change::Build(id)).await?;
    Ok(tx.commit().await?)
}

pub async fn fail_abandoned(db: &PgPool) -> Result<()> {
    let abandoned = sqlx::query!(
        "select id, session_id from builds where state = 'building' and alive_until < now()"
    );
    let abandoned = abandoned.fetch_all(db).await?;
    let due = job_failures::due(db, JOB, abandoned, |build| format!("build {}", build.id)).await?;
    for (build, attempt) in due {
        let failed = async {
            if let Some(session) = build.session_id {
                lifecycle::halt(db, ACTOR, session.into(), Goal::Deleted).await?;
            }
            let reason = "its server stopped. Build it again: the steps that finished are kept";
            finish(db, build.id.into(), Err(Error::invalid(reason))).await
        };
        attempt.finish(db, &failed.await).await;
    }
    Ok(())
}
