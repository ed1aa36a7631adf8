//! Runs: a repository, an agent or a command, and an honest report.
//!
//! A run is a row that moves through a state [`machine`]. Whichever server holds its [`lease`] takes
//! the next step ([`driver`]). Every step can be taken again, and the work itself is a job that belongs
//! to the guest, so a server that dies costs only the seconds until another takes over. The limits are
//! the host's to enforce, and the outcome is for [`judge`] to say.

mod cancellation;
mod deletion;
mod driver;
pub mod forge;
mod guest;
mod judge;
mod lease;
mod locked;
pub mod log;
mod lookup;
mod machine;
mod progress;
mod protected;
mod queue;
mod reopen;
pub mod report;
mod request;
pub mod start;
mod steps;
mod watch;

use std::time::Duration;

use paddock_protocol::{
    Name, RunId, SessionId, TeamId, UserId,
    api::{RunState, StartRun, from_wire_name},
    template::Definition,
};
use serde::{Deserialize, Serialize};
use sqlx::{PgExecutor, PgPool};
use tokio::time::{Instant, timeout_at};

pub use self::{
    cancellation::{cancel, cancel_and_seal},
    deletion::{Expiry, drop_unused_snapshots, prepare_deletion, prepare_expiry},
    lease::tend,
    lookup::{find, list},
};
use self::{
    locked::Locked,
    machine::Event,
    progress::{Attempt, Progress},
};
use crate::{
    catalog::run_settings::Profile,
    error::{Error, Result},
    identity::authorization::Action,
    platform::{app::App, changes::Change, objects},
    sessions::{self, access, lifecycle},
};

/// The name in the audit trail of what is done for a run.
const ACTOR: &str = "run";
const REPO: &str = "/workspace/repo";

#[derive(Clone)]
pub struct StoredRun {
    pub id: RunId,
    pub team: TeamId,
    owner: UserId,
    pub name: String,
    pub state: RunState,
    // These are boxed, since every future that waits with a run holds a copy of it.
    plan: Box<Plan>,
    progress: Box<Progress>,
    /// The present one.
    attempt: Box<Attempt>,
    session: Option<SessionId>,
    job_offset: i64,
    /// The number of the lease under which this was read.
    fence: i64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Plan {
    request: StartRun,
    /// As it was when the run was started.
    profile: Option<Profile>,
    /// The one that the agent calls its model with.
    secret: Option<Name>,
    /// Makes the session's template, if that does not exist yet.
    install: Option<Definition>,
    /// The set-up that the run's prepared snapshot has had, for when the work changes a dependency.
    prepared_setup: Option<String>,
}

impl StoredRun {
    pub fn control(&self) -> Action {
        Action::Control { team: self.team, owner: self.owner }
    }

    fn branch(&self) -> String {
        format!("agent/{}", self.name)
    }

    /// Unique even in a session that was restored from another run's snapshot.
    fn job_prefix(&self) -> String {
        format!("run-{}-{}-", &self.id.to_string()[30..], self.attempt.number)
    }

    fn session(&self) -> Result<SessionId> {
        self.session.ok_or_else(|| {
            Error::conflict("not_running", format!("the run {} has no session", self.name))
        })
    }

    /// Fails if the run has moved on since this was read, or its lease has changed hands.
    async fn lock(&self, db: &PgPool) -> Result<Locked> {
        let locked = Locked::take(db, self.id).await?;
        let position = |run: &Self| (run.fence, run.state, run.attempt.number);
        match position(&locked.run) == position(self) {
            true => Ok(locked),
            false => Err(superseded()),
        }
    }

    async fn update(&self, db: &PgPool, change: impl FnOnce(&mut Self)) -> Result<()> {
        let mut locked = self.lock(db).await?;
        change(&mut locked.run);
        locked.commit().await
    }

    /// Stores an event, and removes the objects that the run no longer refers to.
    async fn store(&self, app: &App, event: Event) -> Result<()> {
        let mut locked = self.lock(&app.db).await?;
        let mut unused = locked.run.progress.objects();
        locked.apply(event).await?;
        let used = locked.run.progress.objects();
        locked.commit().await?;
        unused.retain(|object| !used.contains(object));
        for object in unused {
            if let Err(error) = app.objects.remove(&objects::of_run(self.id, &object)).await {
                tracing::warn!(run = %self.id, "cannot remove its old {object}: {error}");
            }
        }
        Ok(())
    }

    /// Puts a file in the object store, and returns its name there. Each name is used once, so a
    /// server that has lost its lease overwrites nothing.
    async fn put_object(&self, app: &App, kind: &str, file: &std::path::Path) -> Result<String> {
        let name = format!("{kind}-{}", uuid::Uuid::new_v4().simple());
        app.objects.put(&objects::of_run(self.id, &name), file).await.map(|()| name)
    }
}

fn superseded() -> Error {
    Error::unavailable("superseded", "the run has just changed. Try again")
}

pub async fn load(db: impl PgExecutor<'_>, id: RunId) -> Result<StoredRun> {
    let row = sqlx::query!(
        "select team_id, owner_id, name, state, plan, r.progress, a.progress as attempt, session_id, job_offset, fence
         from runs r join run_attempts a on a.run_id = r.id where r.id = $1 order by a.number desc limit 1",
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
        attempt: serde_json::from_value(row.attempt)?,
        session: row.session_id.map(SessionId),
        job_offset: row.job_offset,
        fence: row.fence,
    })
}

/// Returns the run once `is_done` says so, or as it is when `limit` has passed.
pub async fn wait(
    app: &App,
    id: RunId,
    limit: Duration,
    is_done: impl Fn(&StoredRun) -> bool,
) -> Result<StoredRun> {
    let mut changes = app.changes.subscribe(move |change| change == Change::Run(id));
    let deadline = Instant::now() + limit;
    loop {
        let run = load(&app.db, id).await?;
        if is_done(&run) || timeout_at(deadline, changes.next()).await.is_err() {
            return Ok(run);
        }
    }
}

/// Waits until the session runs, by every request that has been made of it.
async fn until_running(app: &App, session: SessionId) -> Result<sessions::Stored> {
    access::enforced(app, &[session]).await?;
    lifecycle::settle(app, session, paddock_protocol::api::SessionState::Running).await
}
