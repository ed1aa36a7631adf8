//! Keeps snapshots and sessions where they belong: in the object store, and off hosts that are draining.
//!
//! What is to be done follows from the database, so every server looks, and leases keep them apart.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{sync::Semaphore, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::{
    error::Result,
    platform::{
        app::App,
        clock,
        job_failures::{self, WHOLE_JOB},
        leases,
    },
    sessions::{self, archive, snapshots::packs},
};

const PLANNING: &str = "fleet";
const LANDING: &str = "waking archived sessions";
const ARCHIVING: &str = "archiving and draining";
const UPLOADING: &str = "uploading snapshots";
const INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(20);
const TRANSFERS_AT_ONCE: usize = 4;
const DEFAULT_ARCHIVE_SECONDS: u32 = 24 * 3600;

/// Each job reports its own failure.
type Job = (Uuid, BoxFuture<'static, Result<()>>);

pub async fn tend(app: Arc<App>) -> Infallible {
    let (mut running, turns) = (HashMap::new(), Arc::new(Semaphore::new(TRANSFERS_AT_ONCE)));
    loop {
        clock::sleep(INTERVAL).await;
        running.retain(|_, task: &mut AbortOnDropHandle<()>| !task.is_finished());
        let jobs = due(&app).await;
        job_failures::record(&app.db, PLANNING, WHOLE_JOB, &jobs).await;
        for (id, job) in jobs.unwrap_or_default() {
            let turns = turns.clone();
            let task = async move {
                let turn = turns.acquire().await;
                if job.await.is_err() {
                    drop(turn);
                    sleep(RETRY_PAUSE).await;
                }
            };
            running.entry(id).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(task)));
        }
    }
}

/// Does what is quick, and returns what is not.
async fn due(app: &Arc<App>) -> Result<Vec<Job>> {
    let landing = sqlx::query_scalar!(
        "select id from sessions s join session_facts f on f.session_id = s.id
         where archive_id is not null and goal = 'running' and phase = 'archived'
           and not exists (select from restored_sessions where session_id = s.id) order by changed_at"
    );
    let landing = landing.fetch_all(&app.db).await?;
    for (id, attempt) in job_failures::due(&app.db, LANDING, landing, sessions::subject).await? {
        attempt.finish(&app.db, &archive::land(app, id.into()).await).await;
    }
    let has_several = sqlx::query_scalar!(
        r#"with deleted as (
               update sessions set archive_id = null where id in (
                   select id from sessions where archive_id is not null and goal = 'deleted' for no key update skip locked)
           ), spent as (
               update snapshots n set doomed = true from sessions s join session_facts f on f.session_id = s.id
               where n.is_archive and not n.doomed and s.id = n.session_id and n.id is distinct from s.archive_id
                 and (f.phase <> 'packing' or s.goal = 'deleted')
           ) select count(*) > 1 as "several!" from hosts where not revoked"#
    );
    // With one host and a folder, the store is most likely the same disk.
    let is_worth_it = has_several.fetch_one(&app.db).await? || app.config.s3.is_some();
    let patience =
        app.config.archive_after_seconds.or(is_worth_it.then_some(DEFAULT_ARCHIVE_SECONDS));
    let (linked, mut jobs) = (app.links.hosts(), Vec::<Job>::new());

    let leaving = sqlx::query_scalar!(
        r#"with resting as (
               select session_id from session_facts
               where state in ('paused', 'stopped') and phase = 'here' and state_since < now() - make_interval(secs => $2)
               union select session_id from session_facts
               where host_id = any(array(select id from hosts where draining)) and state <> 'deleted' and phase = 'here'
           ), due as (
               select f.* from resting join session_facts f using (session_id) join sessions s on s.id = f.session_id
               where f.has_run and s.archive_id is null and s.goal <> 'deleted' and f.generation >= s.generation
                 and s.pool_id is null and not s.is_builder and s.run ->> 'deadline' is null
                 and not exists (select from runs where session_id = s.id and state <> 'ended')
                 and not exists (select from restores where session_id = s.id and state = 'pending')
                 and not exists (select from restored_sessions where session_id = s.id)
                 and not exists (select from volumes where session_id = s.id)
               union all select * from session_facts where phase = 'packing' and state <> 'deleted'
           ) select session_id as "id!" from due where host_id = any($1) order by state_since limit 1000"#,
        &linked,
        patience.map(f64::from),
    );
    let leaving = leaving.fetch_all(&app.db).await?;
    for (id, attempt) in job_failures::due(&app.db, ARCHIVING, leaving, sessions::subject).await? {
        let app = app.clone();
        let job = async move {
            let lease = format!("archive {id}");
            let packed = leases::alone(&app.db, &lease, archive::pack(&app, id.into())).await;
            // Without the lease, the outcome is another server's to report.
            let Some(packed) = packed.transpose() else { return Ok(()) };
            attempt.finish(&app.db, &packed).await;
            packed
        };
        jobs.push((id, job.boxed()));
    }
    let unpacked = sqlx::query!(
        r#"select n.id as "id!", h.id as host from unpacked_snapshots n join hosts h on h.id = n.host_id
           where h.id = any($1) and ($2 or h.draining) order by n.id desc limit 1000"#,
        &linked,
        is_worth_it,
    );
    let unpacked = unpacked.fetch_all(&app.db).await?;
    let unpacked =
        job_failures::due(&app.db, UPLOADING, unpacked, |it| packs::subject(&it.id)).await?;
    for (snapshot, attempt) in unpacked.into_iter().take(TRANSFERS_AT_ONCE) {
        let app = app.clone();
        let job = async move {
            let exported = packs::export(&app, snapshot.id.into(), snapshot.host.into()).await;
            if exported.as_ref().is_err_and(|error| error.code() == "busy") {
                return Ok(());
            }
            attempt.finish(&app.db, &exported).await;
            exported
        };
        jobs.push((snapshot.id, job.boxed()));
    }
    let app = app.clone();
    let prune = async move {
        let pruned = packs::prune(&app).await;
        job_failures::record(&app.db, packs::PRUNING, WHOLE_JOB, &pruned).await;
        pruned
    };
    jobs.push((Uuid::nil(), prune.boxed()));
    Ok(jobs)
}
