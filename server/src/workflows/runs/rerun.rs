//! `paddock rerun`: a new run with the task and the options of an earlier one.

use paddock_protocol::{
    Name, RunId, TeamId,
    api::{Rerun, RunLimits, StartRun, User},
};
use sqlx::PgPool;

use super::{continuation, run::StoredRun, start, store::Origin};
use crate::{
    catalog::secrets::{env, forges},
    error::{Error, Result},
    platform::{app::App, objects},
};

/// Leaves a name room for a hyphen and a number.
const MAX_STEM_BYTES: usize = 52;

/// The new run is the caller's, with the caller's rights and the team's present settings.
pub async fn rerun(app: &App, user: &User, earlier: &StoredRun, options: Rerun) -> Result<RunId> {
    let mut request = as_asked(app, earlier).await?;
    if let Some(upload) = request.upload
        && !app.objects.exists(&objects::upload(earlier.team, upload)).await?
    {
        return Err(Error::invalid(format!(
            "{} started from a folder, whose upload is kept for only a day. Use `paddock run` in that folder",
            earlier.name
        )));
    }
    if user.id != earlier.owner {
        // Only someone who may enter the earlier session gets its variables.
        continuation::require_may_direct(&app.db, user, earlier).await?;
        request.author_name = None;
        request.author_email = None;
    }
    request.limits = options.limits.or(request.limits);
    request.session.name = Some(match options.name {
        Some(name) => name,
        None => {
            let numbered =
                earlier.name.rsplit_once("-rerun-").filter(|(_, it)| it.parse::<u32>().is_ok());
            let stem = numbered.map_or(earlier.name.as_str(), |(stem, _)| stem);
            let stem = &stem[..stem.len().min(MAX_STEM_BYTES - "-rerun".len())];
            free_name(&app.db, earlier.team, &format!("{stem}-rerun"), 1).await?.0
        }
    });
    let prepared = start::prepare_task(app, user, request).await?;
    let mut tx = app.db.begin().await?;
    let id = start::accept(&mut tx, user, prepared, Origin::default()).await?;
    tx.commit().await?;
    Ok(id)
}

/// Undoes what planning has made of the run's request. The prompt keeps the text that an issue had then.
async fn as_asked(app: &App, run: &StoredRun) -> Result<StartRun> {
    let plan = &run.plan;
    let mut request = plan.request.clone();
    request.session.env = env::open(&app.vault, run.team, &request.session.env)?;
    if let Some(recipe) = &plan.environment {
        request.environment = Some(Box::new(recipe.as_asked()));
        // The build is not to get a forge's token that only planning has granted.
        let was_named = |name: &Name| recipe.definition.secrets.contains(name);
        request
            .session
            .secrets
            .retain(|name| !forges::is_built_in(name.as_str()) || was_named(name));
    }
    if let Some(install) = &plan.install {
        request.session.template = install.from.clone();
    }
    if let Some(until) = request.limits.until {
        let created_at = sqlx::query_scalar!("select created_at from runs where id = $1", run.id.0);
        let seconds = (until - created_at.fetch_one(&app.db).await?).num_seconds();
        let timeout_seconds = u32::try_from(seconds.max(1)).ok();
        request.limits = RunLimits { until: None, timeout_seconds, ..request.limits };
    }
    Ok(request)
}

/// The first of `STEM-N`, from `first` on, that no run or session of the team has. Also returns N.
pub async fn free_name(db: &PgPool, team: TeamId, stem: &str, first: i64) -> Result<(Name, i64)> {
    let stem = &stem[..stem.len().min(MAX_STEM_BYTES)];
    let last = sqlx::query_scalar!(
        r"select max(substr(name, length($2) + 2)::bigint)
          from (select name from runs where team_id = $1 union all select name from sessions where team_id = $1 and goal <> 'deleted') taken
          where name ~ ('^' || $2 || '-\d{1,9}$')",
        team.0,
        stem,
    );
    let number = first.max(last.fetch_one(db).await?.unwrap_or(0) + 1);
    Ok((format!("{stem}-{number}").parse().map_err(Error::internal)?, number))
}
