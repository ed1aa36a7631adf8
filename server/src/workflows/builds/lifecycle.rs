//! A build, from its start to its end.
//!
//! ```text
//! building ──> succeeded: the build is now its template's version
//!     └──────> failed: a step failed, six hours passed, its runs ended, or its server went away
//! ```
//!
//! The server that accepts a build runs it, under a lease, since only that server has the registry's login.
//! After a build has failed, the next build finds the steps that were finished.

use std::{sync::Arc, time::Duration};

use chrono::TimeDelta;
use paddock_protocol::{
    BuildId, Name, Resources, TeamId, UserId, api::StartBuild, dockerfile, event, host_link::Goal,
    policy::MAX_RULES, template::Definition, text::printable,
};
use sqlx::PgPool;
use tracing::Instrument;
use uuid::Uuid;

use super::{
    builder::{Builder, TIME_LIMIT},
    devcontainer,
    image::Logins,
    layers,
};
use crate::{
    catalog::{
        entries,
        templates::{self, ProcessDefaults, builds},
    },
    error::{Error, Result, TemplateError},
    identity::principal::Principal,
    platform::{
        app::App,
        clock,
        leases::{self, Fence},
        objects,
        precondition::Precondition,
        requester,
        runner::Round,
    },
    sessions::{access::Access, lifecycle},
    trail,
};

/// How often a build looks whether anyone still wants its result.
const DEMAND_CHECK: Duration = Duration::from_secs(2);
/// How long a build outlasts the runs that it was for. A run that is started again in that time keeps its build.
const UNWANTED_LIMIT: TimeDelta = TimeDelta::seconds(30);

const ABANDONED: &str = "its server stopped. Build it again: the steps that finished are kept";
const UNWANTED: &str = "it was stopped, since no run waits for it";

/// Whether a build's error says nothing against building the same files again.
pub fn was_cut_short(error: &str) -> bool {
    [ABANDONED, UNWANTED].contains(&error)
}

/// What only the system can ask of a build.
#[derive(Default)]
pub struct Terms {
    /// What the build may reach, in place of the definition's grants.
    pub access: Option<Access>,
    /// The only member who sees the template.
    pub private_to: Option<UserId>,
    /// The build stops once no run waits for it, unless a person has asked for it meanwhile.
    pub is_for_runs: bool,
}

pub async fn launch(
    app: Arc<App>,
    principal: Principal,
    team: TeamId,
    name: Name,
    request: StartBuild,
    precondition: &Precondition,
    terms: Terms,
) -> Result<BuildId> {
    let definition = match request.definition {
        Some(definition) => definition,
        None => {
            templates::find(&app.db, team, &name)
                .await?
                .last_build
                .ok_or_else(|| templates::missing(name.as_str()))?
                .definition
        }
    };
    check(&app, team, &definition).await?;
    let registries = dockerfile::registries(&definition).map_err(Error::invalid)?;
    let logins = Logins::new(request.registry_login, request.registry_logins, registries)?;

    let id = BuildId::generate();
    // The lease comes first, so that no server takes the build for abandoned.
    let lease = app.leases.take(&subject(&id.0)).await?;
    let lease = lease.ok_or_else(|| Error::internal("a new build's lease is taken"))?;
    let mut tx = lease.fence.begin(&app.db).await?;
    layers::lock(&mut tx, team).await?;
    let template =
        templates::find_replaceable(&mut tx, &principal, team, &name, precondition).await?;
    let template = template.unwrap_or_else(Uuid::now_v7);
    templates::insert(&mut tx, template, team, principal.owner(), &name, terms.private_to).await?;
    builds::insert(&mut tx, id, template, &name, &definition, terms.is_for_runs).await?;
    let action = event::Action::new(principal.name(), "template.build", Some(name.to_string()));
    trail::administration(&mut tx, Some(team), action).await?;
    tx.commit().await?;

    let fence = lease.fence;
    let builder = Builder::new(app.clone(), id, fence, principal, team, name, definition)
        .with_access(terms.access);
    let work = async move {
        let built = tokio::select! {
            built = builder.build(request.no_cache, &logins) => built,
            why = until_pointless(&app.db, id) => Err(TemplateError::build_failed(why)),
            () = clock::sleep(TIME_LIMIT) => Err(TemplateError::build_failed("it took more than 6 hours")),
        };
        builder.dismiss().await.and(finish(&app.db, id, fence, built).await)
    };
    let task = async move {
        if let Err(error) = lease.hold(work).await {
            tracing::warn!(build = %id, "cannot record the end of a build: {error}");
        }
    };
    tokio::spawn(requester::inherit(task).in_current_span());
    Ok(id)
}

fn subject(id: &Uuid) -> String {
    format!("build {id}")
}

pub async fn check(app: &App, team: TeamId, definition: &Definition) -> Result<()> {
    definition.check().map_err(Error::invalid)?;
    dockerfile::Outline::read(definition).map_err(Error::invalid)?;
    devcontainer::read(definition)?;
    entries::check("variable", &definition.env)?;
    entries::check("build argument", &definition.build_args)?;
    if definition.dockerfile.is_some() && definition.dockerfile_text.is_none() {
        return Err(Error::invalid("`dockerfile` needs its content in `dockerfile_text`"));
    }
    if definition.allow.len() > MAX_RULES || serde_json::to_string(definition)?.contains("\\u0000")
    {
        return Err(Error::invalid(format!(
            "a template has at most {MAX_RULES} rules, and no NUL"
        )));
    }
    let mut files: Vec<_> = definition.steps.iter().map(|step| (&step.copy, step.upload)).collect();
    files.push((&definition.archive, definition.upload));
    let context = definition.dockerfile_text.as_ref().and(definition.upload);
    let context = context.map(|_| "the context".to_owned());
    files.push((&context, definition.upload));
    let features = definition.devcontainer_upload.map(|_| "`devcontainer_upload`".to_owned());
    files.push((&features, definition.devcontainer_upload));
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

/// Returns why the build's result is of no use any more.
async fn until_pointless(db: &PgPool, id: BuildId) -> &'static str {
    let mut wanted_at = clock::now();
    loop {
        let is_wanted = sqlx::query_scalar!(
            r#"select not is_for_runs or exists (
                   select from runs where state = 'installing'
                       and progress #>> '{environment,awaited,id}' = builds.id::text) as "is_wanted!"
               from builds where id = $1"#,
            id.0,
        );
        match is_wanted.fetch_optional(db).await {
            Ok(None) => return "the template was deleted",
            Ok(Some(false)) if clock::now() - wanted_at > UNWANTED_LIMIT => return UNWANTED,
            Ok(Some(false)) => {}
            // A database that is away ends nothing.
            Ok(Some(true)) | Err(_) => wanted_at = clock::now(),
        }
        clock::sleep(DEMAND_CHECK).await;
    }
}

async fn finish(
    db: &PgPool,
    id: BuildId,
    fence: Fence,
    built: Result<(Resources, ProcessDefaults)>,
) -> Result<()> {
    let Some((_, team)) = builds::load(db, id).await? else { return Ok(()) };
    let mut tx = fence.begin(db).await?;
    layers::lock(&mut tx, team).await?;
    builds::finish(&mut tx, id, &built).await?;
    layers::drop_unused(&mut tx, team).await?;
    Ok(tx.commit().await?)
}

/// A build cannot be taken over, so this job waits until the build's own server must have given up.
pub async fn fail_abandoned(round: Round) -> Result<()> {
    let abandoned = sqlx::query_scalar!(
        "select id from builds where state = 'building' and not exists (
             select from leases where name = 'build ' || builds.id and until > now() - make_interval(secs => $1))",
        (leases::GIVEN_UP_AFTER - leases::LENGTH).as_secs_f64(),
    );
    round.spawn_each(abandoned.fetch_all(&round.app.db).await?, subject, fail).await
}

async fn fail(app: Arc<App>, id: Uuid, fence: Fence) -> Result<()> {
    let build = builds::load(&app.db, id.into()).await?;
    if let Some(session) = build.and_then(|(build, _)| build.steps_session.or(build.session)) {
        lifecycle::halt(&app.db, trail::TIMER, session, Goal::Deleted).await?;
    }
    finish(&app.db, id.into(), fence, Err(TemplateError::build_failed(ABANDONED))).await
}
