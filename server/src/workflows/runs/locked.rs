//! Changing a run. Whoever changes a run holds the lock on its row, so changes take turns.

use chrono::DateTime;
use paddock_protocol::{
    RunId, SessionId,
    api::{RunOutcome, RunState, wire_name},
    event::{Action, Detail},
    host_link::Goal,
    run::Supervision,
};
use sqlx::{PgConnection, PgPool, Postgres, Transaction};

use super::{
    machine::Event,
    progress::Verdict,
    report,
    run::{self, StoredRun},
    store,
};
use crate::{
    error::{ContainmentError, Result},
    platform::{
        app::App,
        changes::{Change, announce},
        database, objects,
    },
    sessions::{forks, intent, lifecycle, store::rows},
    trail::{self, totals, webhooks},
};

/// The name in the audit trail of what is done for a run.
pub const ACTOR: &str = "run";

/// A run that nobody else can change until this value is committed or dropped.
pub struct Locked {
    pub tx: Transaction<'static, Postgres>,
    pub run: StoredRun,
}

impl Locked {
    pub async fn take(db: &PgPool, id: RunId) -> Result<Self> {
        Self::within(database::begin_with_idle_limit(db).await?, id).await
    }

    async fn within(mut tx: Transaction<'static, Postgres>, id: RunId) -> Result<Self> {
        sqlx::query!("select id from runs where id = $1 for no key update", id.0)
            .fetch_optional(&mut *tx)
            .await?;
        let run = run::load(&mut *tx, id).await?;
        Ok(Self { tx, run })
    }

    /// Changes what hosts enforce for the session and for its forks, which may outlive the session.
    pub async fn supervise(
        &mut self,
        session: SessionId,
        goal: Option<Goal>,
        change: impl FnOnce(&mut Supervision),
    ) -> Result<()> {
        let stored = intent::lock(&mut self.tx, session).await?;
        let Some(mut supervision) = stored.run.clone() else { return Ok(()) };
        change(&mut supervision);
        rows::set_supervision(&mut self.tx, session, &supervision).await?;
        forks::follow(&mut self.tx, session, &supervision).await?;
        match goal {
            _ if stored.goal == Goal::Deleted => Ok(()),
            Some(Goal::Running) => {
                lifecycle::wake(&mut self.tx, &stored, stored.session.size).await
            }
            _ => intent::revise(&mut self.tx, &stored, goal.unwrap_or(stored.goal), false).await,
        }
    }

    /// Moves the run on, and does what the end of a run calls for.
    pub async fn apply(&mut self, event: Event) -> Result<()> {
        let had_ended = self.run.state == RunState::Ended;
        self.run.apply(event);
        match &self.run.attempt.verdict {
            Some((outcome, reason)) if !had_ended => {
                let detail = format!("{}: {reason}", wire_name(outcome));
                let outcome = *outcome;
                Box::pin(self.close(outcome, detail)).await
            }
            _ => Ok(()),
        }
    }

    /// Has the host end the agent as it would at the deadline. The first reason stands.
    pub async fn stop(&mut self, verdict: Verdict) -> Result<()> {
        self.apply(Event::StopRequested(verdict)).await?;
        if self.run.state == RunState::Running {
            let session = self.run.session()?;
            self.supervise(session, None, |run| run.deadline = Some(DateTime::UNIX_EPOCH)).await?;
        }
        Ok(())
    }

    /// Seals the session of a run that ends without having been saved. Such a session is still at work.
    async fn seal(&mut self) -> Result<()> {
        let Some(session) = self.run.session else { return Ok(()) };
        let stored = intent::lock(&mut self.tx, session).await?;
        if stored.run.is_none_or(|run| run.deadline.is_none()) {
            return Ok(());
        }
        let goal = (stored.goal == Goal::Running).then_some(Goal::Paused);
        self.supervise(session, goal, |run| {
            run.is_sealed = true;
            run.deadline = None;
        })
        .await
    }

    async fn close(&mut self, outcome: RunOutcome, detail: String) -> Result<()> {
        self.seal().await?;
        if let Some(helper) = self.run.attempt.helper.take() {
            lifecycle::halt_within(&mut self.tx, ACTOR, helper, Goal::Deleted).await?;
        }
        self.run.progress.cost_usd = report::describe(&mut self.tx, &self.run).await?.cost_usd;
        if self.run.progress.base_commit.is_some() && !self.run.is_as_it_ended() {
            self.run.progress.confinement =
                Some(report::confinement(&mut self.tx, &self.run).await?);
        }
        store::save(&mut self.tx, &self.run).await?;
        if self.run.is_as_it_ended() {
            return Ok(());
        }
        self.notify(webhooks::ENDED, None).await?;
        totals::count_outcome(&mut self.tx, self.run.team, outcome).await?;
        self.record(ACTOR, "run.end", detail).await
    }

    pub async fn notify(&mut self, event: &str, note: Option<&str>) -> Result<()> {
        let run = report::describe(&mut self.tx, &self.run).await?;
        webhooks::queue(&mut self.tx, self.run.team, event, &run, note).await
    }

    pub async fn record(&mut self, actor: &str, action: &str, detail: String) -> Result<()> {
        record(&mut self.tx, &self.run, actor, action, detail).await
    }

    /// Like [`Self::record`], for what the server does with one of the team's secrets.
    pub async fn record_use(&mut self, action: Action, secret: &str) -> Result<()> {
        let action = Action { secrets: vec![secret.to_owned()], ..action };
        trail::record(&mut self.tx, self.run.session()?, Detail::Api(action)).await
    }

    pub async fn commit(mut self) -> Result<()> {
        store::save(&mut self.tx, &self.run).await?;
        announce(&mut self.tx, Change::Run(self.run.id)).await?;
        Ok(self.tx.commit().await?)
    }
}

impl StoredRun {
    /// Fails if the run has moved on since `self` was read, or its lease has changed hands.
    pub(super) async fn lock(&self, db: &PgPool) -> Result<Locked> {
        let mut locked = Locked::within(self.begin(db).await?, self.id).await?;
        locked.run.fence = self.fence;
        // The driver may not have heard of a quarantine yet, and must not judge the run by what that has done.
        ContainmentError::unless_free(self.fence.and(locked.run.hold.as_deref()))?;
        let position = |run: &Self| (run.state, run.attempt.number);
        match position(&locked.run) == position(self) {
            true => Ok(locked),
            false => Err(run::superseded()),
        }
    }

    pub(super) async fn update(&self, db: &PgPool, change: impl FnOnce(&mut Self)) -> Result<()> {
        let mut locked = self.lock(db).await?;
        change(&mut locked.run);
        locked.commit().await
    }

    /// Says what the run waits for.
    pub(super) async fn note_wait(&self, db: &PgPool, reason: String) -> Result<()> {
        match self.attempt.waiting_for.as_ref() == Some(&reason) {
            true => Ok(()),
            false => self.update(db, |run| run.attempt.waiting_for = Some(reason)).await,
        }
    }

    /// Stores an event, and removes the objects that the run no longer refers to.
    pub(super) async fn store(&self, app: &App, event: Event) -> Result<()> {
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
    pub(super) async fn put_object(
        &self,
        app: &App,
        kind: &str,
        file: &std::path::Path,
    ) -> Result<String> {
        let name = format!("{kind}-{}", uuid::Uuid::new_v4().simple());
        app.objects.put(&objects::of_run(self.id, &name), file).await.map(|()| name)
    }
}

pub async fn record(
    tx: &mut PgConnection,
    run: &StoredRun,
    actor: &str,
    action: &str,
    detail: String,
) -> Result<()> {
    match run.session {
        Some(session) => intent::record(tx, actor, session, action, Some(detail)).await,
        None => {
            let action = paddock_protocol::event::Action::new(
                actor,
                action,
                Some(format!("{}, {detail}", run.name)),
            );
            trail::administration(tx, Some(run.team), action).await
        }
    }
}
