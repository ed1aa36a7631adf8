//! Noticing a run that repeats the same failing request or command.

use paddock_text::tool_calls;

use crate::{
    error::Result,
    platform::app::App,
    trail::webhooks,
    workflows::runs::{log, run::StoredRun},
};

/// Clients try a request a few times by themselves, so a loop of requests is longer than one of commands.
const MIN_REQUESTS: i64 = 10;
const RECENT_REQUESTS: i64 = 1000;
const RECENT_LOG_BYTES: i64 = 512 << 10;

/// Flags the run, once, if it is in a loop. The run goes on.
pub async fn flag(app: &App, run: &StoredRun) -> Result<()> {
    if run.attempt.series.looping.is_some() {
        return Ok(());
    }
    let found = match repeated_request(app, run).await? {
        None => repeated_command(app, run).await?,
        found => found,
    };
    let Some(what) = found else { return Ok(()) };
    let mut locked = run.lock(&app.db).await?;
    locked.run.attempt.series.looping = Some(what.clone());
    locked.notify(webhooks::NEEDS_ATTENTION, Some(&format!("it is looping: {what}"))).await?;
    locked.commit().await
}

/// By the host's events. A request that has also worked is no loop, such as one that first meets a challenge. Nor
/// are an agent's calls home, or the calls with which it waits out its provider.
async fn repeated_request(app: &App, run: &StoredRun) -> Result<Option<String>> {
    let rows = sqlx::query!(
        r#"select detail ->> 'method' as "method!", detail ->> 'destination' as "destination!", detail ->> 'path' as "path!",
                  count(*) as "count!", max(status) as "status!"
           from (select detail, (detail ->> 'status')::int as status from events
                 where session_id = $1 and time >= $2 and kind = 'http' and source = 'host'
                 order by time desc limit $3) recent
           where status is not null and not ($5 and (status = 429 or status >= 500) and detail ?| array['model', 'reason'])
           group by 1, 2, 3 having count(*) >= $4 and min(status) >= 400 order by 4 desc"#,
        run.session()?.0,
        run.attempt.started_at,
        RECENT_REQUESTS,
        MIN_REQUESTS,
        run.profile().is_some(),
    );
    let homes = run.profile().map_or(&[][..], |profile| &profile.calls_home);
    let mut rows = rows.fetch_all(&app.db).await?.into_iter();
    let found =
        rows.find(|row| !homes.iter().any(|home| home.matches(&row.destination, Some(&row.path))));
    Ok(found.map(|row| {
        let path = &row.path[..row.path.floor_char_boundary(200)];
        format!(
            "{} {}{path} failed {} times, with {}",
            row.method, row.destination, row.count, row.status
        )
    }))
}

/// By the agent's own transcript, since the trail does not say how a command ended.
async fn repeated_command(app: &App, run: &StoredRun) -> Result<Option<String>> {
    if run.profile().is_none() {
        return Ok(None);
    }
    let transcript = log::tail_within(&app.db, run.id, RECENT_LOG_BYTES).await?;
    Ok(tool_calls::find_loop(&transcript))
}
