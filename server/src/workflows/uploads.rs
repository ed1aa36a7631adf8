//! What clients upload for a build or a run. An upload is a copy of the client's files, and so is a cache.

use std::{collections::HashSet, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use paddock_protocol::{TeamId, template::Digest};
use sha2::{Digest as _, Sha256};

use crate::{
    error::Result,
    platform::{app::App, objects, runner::Round},
};

const UNUSED_LIFETIME: Duration = Duration::from_hours(24);

pub async fn save(
    app: &App,
    team: TeamId,
    content: impl Stream<Item = Result<Bytes>>,
) -> Result<Digest> {
    let mut hash = Sha256::new();
    let draft = app.objects.draft(content.inspect_ok(|bytes| hash.update(bytes))).await?;
    let digest = Digest(hash.finalize().into());
    // The row comes first, so that the object is never unknown, and is not removed as it arrives again.
    sqlx::query!(
        "insert into uploads values ($1, $2) on conflict (team_id, digest) do update set uploaded_at = now()",
        team.0,
        &digest.0,
    )
    .execute(&app.db)
    .await?;
    app.objects.put(&objects::upload(team, digest), &draft).await.map(|()| digest)
}

/// The digests, in hex, that a build, a run or a schedule still needs.
pub async fn needed(app: &App) -> Result<HashSet<String>> {
    let kept = sqlx::query_scalar!(
        r#"select substr(jsonb_path_query(definition, 'strict $.**.upload ? (@.type() == "string")') #>> '{}', 8) from builds
           union select substr(definition ->> 'devcontainer_upload', 8) from builds
           union select substr(jsonb_path_query(plan, 'strict $.environment.**.upload ? (@.type() == "string")', silent => true) #>> '{}', 8)
               from runs where state <> 'ended'
           union select substr(plan #>> '{environment,definition,devcontainer_upload}', 8) from runs where state <> 'ended'
           union select substr(jsonb_path_query(request, 'strict $.environment.**.upload ? (@.type() == "string")', silent => true) #>> '{}', 8)
               from schedules
           union select substr(request #>> '{environment,devcontainer_upload}', 8) from schedules
           union select substr(plan #>> '{request,upload}', 8) from runs where state <> 'ended'
           union select substr(plan #>> '{request,lfs_upload}', 8) from runs where state <> 'ended'"#
    );
    Ok(kept.fetch_all(&app.db).await?.into_iter().flatten().collect())
}

pub async fn remove_unused(round: Round) -> Result<()> {
    let app = &round.app;
    let needed = needed(app).await?;
    let old = sqlx::query!(
        "select team_id, digest from uploads where uploaded_at < now() - make_interval(secs => $1)",
        UNUSED_LIFETIME.as_secs_f64(),
    );
    let old = old.fetch_all(&app.db).await?.into_iter();
    let unused = old.filter(|row| !needed.contains(&hex::encode(&row.digest)));
    let unused = Vec::from_iter(
        unused.filter_map(|row| Some((TeamId(row.team_id), Digest(row.digest.try_into().ok()?)))),
    );
    let subject = |(team, digest): &(TeamId, Digest)| objects::upload(*team, *digest).to_string();
    round.each(unused, subject, |(team, digest)| remove(app, team, digest)).await
}

/// The row stays locked until the object is gone, so the same upload waits if it arrives again.
async fn remove(app: &App, team: TeamId, digest: Digest) -> Result<()> {
    let mut tx = app.db.begin().await?;
    let removed = sqlx::query!(
        "delete from uploads where (team_id, digest) = ($1, $2) and uploaded_at < now() - make_interval(secs => $3)",
        team.0,
        &digest.0,
        UNUSED_LIFETIME.as_secs_f64(),
    );
    if removed.execute(&mut *tx).await?.rows_affected() > 0 {
        app.objects.remove(&objects::upload(team, digest)).await?;
    }
    Ok(tx.commit().await?)
}
