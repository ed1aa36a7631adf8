//! Runs: a repository, an agent or a command, and an honest report.
//!
//! A run is a row that moves through [`RunState`]. Whichever server holds its lease takes the next
//! step ([`driver`]). Every step can be taken again, and the work itself is a job that belongs to the
//! guest, so a server that dies costs only the seconds until another takes over. The limits are the
//! host's to enforce.

mod cancel;
mod check;
pub mod documents;
mod driver;
pub mod forge;
mod guest;
mod locked;
pub mod log;
mod lookup;
mod queue;
pub mod report;
mod request;
mod save;
pub mod start;
mod watch;

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use paddock_protocol::{
    Name, RunId, SessionId, SnapshotId, TeamId, UserId,
    api::{
        Check, Diffstat, ExecEnding, RiskyFile, RunLimits, RunOutcome, RunState, StartRun,
        from_wire_name,
    },
    run::profile::Profile,
    template::Definition,
};
use serde::{Deserialize, Serialize};
use sqlx::{PgExecutor, PgPool};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use self::locked::{Locked, record};
pub use self::{
    cancel::{cancel, cancel_and_seal, cancel_in, drop_unused_snapshots, end_in},
    lookup::{find, list},
};
use crate::{
    App,
    auth::Action,
    changes::Change,
    error::{Error, Result},
    sessions::{self, lifecycle},
};

const TICK: Duration = Duration::from_secs(2);
const LEASE_SECONDS: f64 = 8.0;
/// The name in the audit trail of what is done for a run.
const ACTOR: &str = "run";

#[derive(Clone)]
pub struct StoredRun {
    pub id: RunId,
    pub team: TeamId,
    owner: UserId,
    pub name: String,
    pub state: RunState,
    plan: Plan,
    progress: Progress,
    session: Option<SessionId>,
    job_offset: i64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Plan {
    request: StartRun,
    /// As it was when the run was started.
    profile: Option<Profile>,
    /// The one that the agent calls its model with.
    secret: Option<Name>,
    /// Makes the session's template, if that does not exist yet.
    install: Option<Definition>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Progress {
    started_at: Option<DateTime<Utc>>,
    /// Taken before the agent first started.
    snapshot: Option<SnapshotId>,
    base_commit: Option<String>,
    head_commit: Option<String>,
    saved_at: Option<DateTime<Utc>>,
    /// The agent has been under way, so it has a conversation to resume.
    has_history: bool,
    /// What the server last pushed.
    pushed: Option<String>,
    pull_request: Option<String>,
    diffstat: Option<Diffstat>,
    risky_files: Vec<RiskyFile>,
    /// As of its last end, for when the events have been pruned.
    cost_usd: f64,
    attempt: Attempt,
}

/// What starts afresh when a run is continued.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Attempt {
    number: i64,
    prompt: Option<String>,
    resumes: bool,
    limits: RunLimits,
    started_at: Option<DateTime<Utc>>,
    deadline: Option<DateTime<Utc>>,
    waiting_for: Option<String>,
    /// The job of the present state has been started. If it is missing after that, it was lost.
    has_job: bool,
    is_under_way: bool,
    /// The server wants it ended.
    stop: Option<Verdict>,
    /// How the agent's job ended, or else why it was given up on.
    exit: Option<Result<ExecEnding, Verdict>>,
    verdict: Option<Verdict>,
    last_words: Option<String>,
    save_error: Option<String>,
    checker: Option<SessionId>,
    check: Option<Check>,
    /// What webhooks have been told needs attention.
    alerts: Vec<String>,
}

type Verdict = (RunOutcome, String);

impl StoredRun {
    pub fn control(&self) -> Action {
        Action::Control { team: self.team, owner: self.owner }
    }

    fn branch(&self) -> String {
        format!("agent/{}", self.name)
    }

    /// Unique even in a session that was restored from another run's snapshot.
    fn job_prefix(&self) -> String {
        format!("run-{}-{}-", &self.id.to_string()[30..], self.progress.attempt.number)
    }

    fn session(&self) -> Result<SessionId> {
        self.session.ok_or_else(|| {
            Error::conflict("not_running", format!("the run {} has no session", self.name))
        })
    }

    /// Fails if the run has moved on since this was read.
    async fn lock(&self, db: &PgPool) -> Result<Locked> {
        let locked = Locked::take(db, self.id).await?;
        match (locked.run.state, locked.run.progress.attempt.number)
            == (self.state, self.progress.attempt.number)
        {
            true => Ok(locked),
            false => Err(Error::unavailable("superseded", "the run has just changed. Try again")),
        }
    }

    async fn update(&self, db: &PgPool, change: impl FnOnce(&mut Self)) -> Result<()> {
        let mut locked = self.lock(db).await?;
        change(&mut locked.run);
        locked.commit().await
    }
}

pub async fn load(db: impl PgExecutor<'_>, id: RunId) -> Result<StoredRun> {
    let row = sqlx::query!(
        "select team_id, owner_id, name, state, plan, progress, session_id, job_offset from runs where id = $1",
        id.0
    );
    let row = row.fetch_one(db).await?;
    Ok(StoredRun {
        id,
        team: row.team_id.into(),
        owner: row.owner_id.into(),
        name: row.name,
        state: from_wire_name(&row.state)?,
        plan: serde_json::from_value(row.plan)?,
        progress: serde_json::from_value(row.progress)?,
        session: row.session_id.map(SessionId),
        job_offset: row.job_offset,
    })
}

/// Returns the run once `is_done` says so, or as it is when `limit` has passed.
pub async fn wait(
    app: &App,
    id: RunId,
    limit: Duration,
    is_done: impl Fn(&StoredRun) -> bool,
) -> Result<StoredRun> {
    let (mut changes, deadline) =
        (app.changes.subscribe(move |change| change == Change::Run(id)), Instant::now() + limit);
    loop {
        let run = load(&app.db, id).await?;
        if is_done(&run) || timeout_at(deadline, changes.next()).await.is_err() {
            return Ok(run);
        }
    }
}

/// Drives the runs that this server has the lease of, and admits more from the queue.
pub async fn tend(app: Arc<App>) -> Infallible {
    let (server, mut changes) =
        (Uuid::new_v4(), app.changes.subscribe(|change| matches!(change, Change::Run(_))));
    let mut drivers: HashMap<Uuid, AbortOnDropHandle<()>> = HashMap::new();
    loop {
        if let Err(error) = queue::admit(&app).await {
            tracing::warn!("the queue of runs: {error}");
        }
        let leased = sqlx::query_scalar!(
            "update runs set driver = $1, lease_until = now() + make_interval(secs => $2)
             where id in (select id from runs where state not in ('queued', 'ended') and (driver = $1 or lease_until < now())
                          order by id for no key update)
             returning id",
            server, LEASE_SECONDS,
        );
        if let Ok(leased) = leased.fetch_all(&app.db).await {
            drivers.retain(|id, task| leased.contains(id) && !task.is_finished());
            for id in leased {
                drivers.entry(id).or_insert_with(|| {
                    AbortOnDropHandle::new(tokio::spawn(driver::drive(app.clone(), id.into())))
                });
            }
        }
        let _ = timeout(TICK, changes.next()).await;
    }
}

/// Waits until the session runs, by every request that has been made of it.
async fn until_running(app: &App, session: SessionId) -> Result<sessions::Stored> {
    crate::policies::access::enforced(app, &[session]).await?;
    lifecycle::settle(app, session, paddock_protocol::api::SessionState::Running).await
}
