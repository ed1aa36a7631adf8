//! Syncing for as long as the person likes, over one connection, and over a new one if that breaks.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail};
use paddock_client::{error::problem_code, output, retry::is_transient};
use paddock_protocol::api::{ProblemCode, Session, SessionState};
use paddock_sync::laptop::Answers;
use tokio::{signal::ctrl_c, task::spawn_blocking};
use tokio_util::sync::CancellationToken;

use super::{link::Link, pipes::is_dropped};

const LEAST_REST: Duration = Duration::from_millis(400);
/// The rest after a poll is this many times as long as the poll, so a large folder keeps no core busy.
const REST_FACTOR: u32 = 6;
const HISTORY_INTERVAL: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// Each new connection is an event in the trail.
const LONGEST_RETRY: Duration = Duration::from_secs(30);

pub enum Event<'a> {
    Synced(&'a mut Link),
    Lost(&'a Error),
    Back,
}

/// Syncs until `foreground` ends, and then once more. Returns the foreground's result and the last
/// sync's. With `outlasts_failure`, the foreground carries on if syncing has had to stop.
pub async fn beside<T>(
    mut link: Link,
    foreground: impl Future<Output = T>,
    outlasts_failure: bool,
    on_event: impl FnMut(Event<'_>) + Send + 'static,
) -> Result<(Link, Option<T>, Result<()>)> {
    let stop = link.remote.stopper();
    link.disconnect();
    let failed = CancellationToken::new();
    let on_end = failed.clone().drop_guard();
    let watcher = spawn_blocking(move || {
        let _on_end = on_end;
        let watched = watch(&mut link, on_event);
        (link, watched)
    });
    let result = tokio::select! {
        result = foreground => Some(result),
        () = failed.cancelled(), if !outlasts_failure => None,
    };
    stop.cancel();
    let (mut link, watched) = watcher.await?;
    if let Err(error) = watched {
        if result.is_none() {
            return Ok((link, None, Err(error)));
        }
        link.news.warnings.push(format!("syncing stopped while you worked: {error:#}"));
    }

    let stop = link.remote.stopper();
    link.disconnect();
    let mut last = spawn_blocking(move || {
        let synced = sync_if_running(&mut link);
        (link, synced)
    });
    let (link, synced) = tokio::select! {
        done = &mut last => done?,
        _ = ctrl_c() => {
            stop.cancel();
            last.await?
        }
    };
    Ok((link, result, synced))
}

fn watch(link: &mut Link, mut on_event: impl FnMut(Event<'_>)) -> Result<()> {
    let mut history_sent = Instant::now();
    let mut retry = None;
    while !link.remote.is_stopped() {
        let mut attempt = || {
            if retry.is_some() && !is_running(link)? {
                return Ok(false);
            }
            link.sync_files(&Answers::default())?;
            if history_sent.elapsed() > HISTORY_INTERVAL {
                link.send_history()?;
                history_sent = Instant::now();
            }
            anyhow::Ok(true)
        };
        match attempt() {
            Ok(true) => {
                if retry.take().is_some() {
                    on_event(Event::Back);
                }
                on_event(Event::Synced(link));
                link.remote.sleep(LEAST_REST.max(link.exchange.poll_time() * REST_FACTOR));
            }
            Err(_) if link.remote.is_stopped() => {}
            Err(error) if is_dropped(&error) || is_session_away(&error) => {
                if retry.is_none() {
                    on_event(Event::Lost(&error));
                }
                let pause = retry.map_or(FIRST_RETRY, |last: Duration| LONGEST_RETRY.min(last * 2));
                retry = Some(pause);
                link.remote.sleep(pause);
            }
            Err(error) if !is_transient(&error) => return Err(error),
            // Asking whether the server and the session are back costs nothing.
            away => {
                if let (Err(error), None) = (&away, retry) {
                    on_event(Event::Lost(error));
                }
                retry = Some(FIRST_RETRY);
                link.remote.sleep(2 * FIRST_RETRY);
            }
        }
    }
    Ok(())
}

fn is_session_away(error: &Error) -> bool {
    use ProblemCode::{HostOffline, NotRunning, SessionUnreachable, TimedOut};
    matches!(problem_code(error), Some(HostOffline | NotRunning | SessionUnreachable | TimedOut))
}

/// A watch never wakes a session that someone has paused.
fn is_running(link: &Link) -> Result<bool> {
    let remote = &link.remote;
    let session: Session = remote.wait(remote.client.get(&["sessions", &remote.session]))?;
    match session.state {
        SessionState::Deleting | SessionState::Deleted => bail!("{} was deleted", session.name),
        state => Ok(state == SessionState::Running && session.host_online),
    }
}

fn sync_if_running(link: &mut Link) -> Result<()> {
    if is_running(link)? {
        return link.sync_all(&Answers::default());
    }
    output::note(&format!(
        "{} is not running, so its last changes may be only there.",
        link.record.name
    ));
    Ok(())
}
