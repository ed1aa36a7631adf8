//! A run as the database has it.

use std::{pin::pin, time::Duration};

use paddock_protocol::{
    Name, RunId, SessionId, TeamId, TokenId, UserId,
    api::{RunState, StartRun},
    policy::Repo,
    run::Supervision,
    template::Definition,
};
use serde::{Deserialize, Serialize};
use sqlx::{PgExecutor, PgPool, Postgres, Transaction};
use uuid::Uuid;

use super::{
    dependencies::Recipe,
    progress::{Attempt, Progress, PullRequestResult},
};
use crate::{
    catalog::run_settings::Profile,
    error::{Error, Result, RunError},
    identity::authorization::Action,
    platform::{
        app::App,
        changes::Change,
        clock, database,
        leases::Fence,
        sql_enum::{Sql, SqlEnum},
    },
    workflows::builds::environments,
};

pub const REPO: &str = "/workspace/repo";

#[derive(Clone)]
pub struct StoredRun {
    pub id: RunId,
    pub team: TeamId,
    pub(super) owner: UserId,
    /// The API key that started the run.
    pub(super) key: Option<TokenId>,
    pub name: String,
    pub state: RunState,
    // The large fields are boxed, since every future that waits with a run holds a copy of the run.
    pub(super) plan: Box<Plan>,
    pub(super) progress: Box<Progress>,
    /// The present attempt.
    pub(super) attempt: Box<Attempt>,
    pub(super) session: Option<SessionId>,
    pub(super) job_offset: i64,
    /// Why the run takes no step: the notice of a quarantine, or the wait for a wake after one.
    pub(super) hold: Option<String>,
    /// Set for the driver, whose every write checks its lease.
    pub(super) fence: Option<Fence>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    pub(super) request: StartRun,
    /// The agent's profile, as it was when the run was started.
    pub(super) profile: Option<Profile>,
    /// The secret that the agent calls its model with.
    pub(super) secret: Option<Name>,
    /// Makes the session's template, if the template does not exist yet.
    pub(super) install: Option<Definition>,
    /// Makes the session's template of the project's own files, with the agent in it.
    pub(super) environment: Option<environments::Recipe>,
    /// The set-up that the run's prepared snapshot has had, for when the work changes a dependency.
    pub(super) prepared_setup: Option<String>,
    /// Likewise, the install that the prepared snapshot has had.
    pub(super) prepared_install: Option<Recipe>,
}

impl StoredRun {
    /// Begins a transaction in which to change the run.
    pub(super) async fn begin(&self, db: &PgPool) -> Result<Transaction<'static, Postgres>> {
        match self.fence {
            Some(fence) => fence.begin(db).await,
            None => Ok(database::begin_with_idle_limit(db).await?),
        }
    }

    /// The run as it is stored now, under the same lease. Fails if the run has moved on.
    pub(super) async fn refreshed(&self, db: &PgPool) -> Result<Self> {
        let now = Self { fence: self.fence, ..load(db, self.id).await? };
        let position = |run: &Self| (run.state, run.attempt.number);
        if position(&now) == position(self) { Ok(now) } else { Err(superseded()) }
    }

    pub fn is_held(&self) -> bool {
        self.hold.is_some()
    }

    pub fn control(&self) -> Action {
        Action::Control { team: self.team, owner: self.owner }
    }

    /// A repository that was uploaded needs no way to its origin.
    pub(super) fn cloned_repo(&self) -> Option<Repo> {
        let repo = self.plan.request.repo.as_ref().filter(|_| self.plan.request.upload.is_none());
        repo?.parse().ok()
    }

    pub(super) fn profile(&self) -> Option<&Profile> {
        self.plan.profile.as_ref()
    }

    /// Whether the run has an agent that can carry on its conversation.
    pub(super) fn can_resume(&self) -> bool {
        self.profile().is_some_and(|profile| profile.resume.is_some())
    }

    pub(super) fn named_model(&self) -> Option<&str> {
        self.plan.request.model.as_deref().or(self.profile()?.model.as_deref())
    }

    /// The branch that the clone checks out. `None` for the repository's default.
    pub(super) fn starting_branch(&self) -> Option<&str> {
        self.plan.request.branch.as_deref().or(self.plan.request.base.as_deref())
    }

    /// Whether the present attempt has changed any file of the result.
    pub(super) fn has_changed_result(&self) -> bool {
        self.progress.result() != self.attempt.result_before.as_ref()
    }

    /// Whether the pull request has the run's present result.
    pub(super) fn is_proposed(&self) -> bool {
        let proposed = self.progress.publication.proposed.as_ref();
        proposed.is_some() && proposed == self.progress.head_commit()
    }

    /// Why the pull request that was asked for lacks the run's result.
    pub(super) fn pull_request_obstacle(&self) -> Option<&PullRequestResult> {
        let result = self.attempt.pull_request.as_ref().filter(|_| !self.is_proposed());
        result.filter(|it| **it != PullRequestResult::Opened)
    }

    pub(super) fn note_under_way(&mut self) {
        self.attempt.is_under_way = true;
        self.progress.has_history = true;
    }

    /// The run's branch in its workspace.
    pub(super) fn branch(&self) -> String {
        format!("agent/{}", self.name)
    }

    /// The run's branch at the forge and in a person's checkout, where an earlier run may have the usual name.
    pub(super) fn published_branch(&self) -> String {
        self.progress.publication.branch.clone().unwrap_or_else(|| self.branch())
    }

    /// The start of the names of this attempt's jobs. Unique even in a session that was restored from another
    /// run's snapshot.
    pub(super) fn job_prefix(&self) -> String {
        format!("run-{}-{}-", &self.id.to_string()[30..], self.attempt.number)
    }

    pub(super) fn session(&self) -> Result<SessionId> {
        self.session.ok_or_else(|| Error::from(RunError::NoSession { name: self.name.to_string() }))
    }
}

impl SqlEnum for RunState {
    const SQL_TYPE: &str = "run_state";
}

pub fn superseded() -> Error {
    RunError::Changed.into()
}

pub async fn load(db: impl PgExecutor<'_>, id: RunId) -> Result<StoredRun> {
    let row = sqlx::query!(
        r#"select team_id, owner_id, key_id, name, state as "state: Sql<RunState>", plan, r.progress, a.progress as attempt, session_id, job_offset, hold_of_run(r) as hold,
                  (select run from sessions where id = r.session_id) as supervision,
                  (select asleep_since from session_facts f join sessions s on s.id = f.session_id
                   where s.id = r.session_id and f.generation >= s.wake) as asleep_since
           from runs r join run_attempts a on a.run_id = r.id where r.id = $1 order by a.number desc limit 1"#,
        id.0
    );
    let row = row.fetch_optional(db).await?.ok_or(RunError::Purged)?;
    let mut attempt: Box<Attempt> = serde_json::from_value(row.attempt)?;
    // Sleep moves the deadline of the run's session, and the attempt's follows.
    let supervision: Option<Supervision> =
        row.supervision.map(serde_json::from_value).transpose()?;
    if let Some(supervision) =
        supervision.filter(|it| !it.is_sealed && row.state.0 != RunState::Ended)
    {
        let moved = supervision.deadline_at(clock::now(), row.asleep_since);
        attempt.deadline = attempt.deadline.and(attempt.deadline.max(moved));
    }
    Ok(StoredRun {
        id,
        team: row.team_id.into(),
        owner: row.owner_id.into(),
        key: row.key_id.map(TokenId),
        name: row.name,
        state: row.state.0,
        plan: serde_json::from_value(row.plan)?,
        progress: serde_json::from_value(row.progress)?,
        attempt,
        session: row.session_id.map(SessionId),
        job_offset: row.job_offset,
        hold: row.hold,
        fence: None,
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
    let mut deadline = pin!(clock::sleep(limit));
    loop {
        let run = load(&app.db, id).await?;
        if is_done(&run) {
            return Ok(run);
        }
        tokio::select! {
            _ = changes.next() => {}
            () = &mut deadline => return Ok(run),
        }
    }
}

/// Names a run, in a job's failure and as the lease of its driver.
pub fn subject(id: &Uuid) -> String {
    format!("run {id}")
}
