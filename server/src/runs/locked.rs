//! Changing a run. Whoever does holds its row, so changes take turns.

use chrono::DateTime;
use paddock_protocol::{
    RunId, SessionId,
    api::{RunState, wire_name},
    host_link::Goal,
    run::Supervision,
};
use sqlx::{PgConnection, PgPool, Postgres, Transaction};

use super::{ACTOR, StoredRun, Verdict, load, report};
use crate::{
    changes::{Change, announce},
    error::Result,
    events,
    sessions::{forks, lifecycle},
    webhooks,
};

/// A run that nobody else can change until this is committed or dropped.
pub struct Locked {
    pub tx: Transaction<'static, Postgres>,
    pub run: StoredRun,
    pub state_before: RunState,
}

impl Locked {
    pub async fn take(db: &PgPool, id: RunId) -> Result<Self> {
        let mut tx = db.begin().await?;
        sqlx::query!("select id from runs where id = $1 for no key update", id.0)
            .fetch_one(&mut *tx)
            .await?;
        let run = load(&mut *tx, id).await?;
        Ok(Self { tx, state_before: run.state, run })
    }

    /// Changes what hosts enforce for the session and for its forks, which may outlive it.
    pub async fn supervise(
        &mut self,
        session: SessionId,
        goal: Option<Goal>,
        change: impl FnOnce(&mut Supervision),
    ) -> Result<()> {
        let stored = lifecycle::lock(&mut self.tx, session).await?;
        let Some(mut supervision) = stored.run.clone() else { return Ok(()) };
        change(&mut supervision);
        lifecycle::set_supervision(&mut self.tx, session, &supervision).await?;
        forks::follow(&mut self.tx, session, &supervision).await?;
        match goal {
            _ if stored.goal == Goal::Deleted => Ok(()),
            Some(Goal::Running) => {
                lifecycle::wake(&mut self.tx, &stored, stored.session.size).await
            }
            _ => lifecycle::revise(&mut self.tx, &stored, goal.unwrap_or(stored.goal), false).await,
        }
    }

    /// Has the host end the agent as it would at the deadline. The first reason stands.
    pub async fn stop(&mut self, verdict: Verdict) -> Result<()> {
        let verdict = self.run.progress.attempt.stop.get_or_insert(verdict).clone();
        match self.run.state {
            RunState::Installing | RunState::Queued => self.end(verdict).await,
            RunState::Running => {
                self.supervise(self.run.session()?, None, |run| {
                    run.deadline = Some(DateTime::UNIX_EPOCH)
                })
                .await
            }
            _ => Ok(()),
        }
    }

    /// For a run that ends without having been saved, whose session is therefore still at work.
    async fn seal(&mut self) -> Result<()> {
        let Some(session) = self.run.session else { return Ok(()) };
        let stored = lifecycle::lock(&mut self.tx, session).await?;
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

    pub async fn end(&mut self, verdict: Verdict) -> Result<()> {
        self.seal().await?;
        let detail = format!("{}: {}", wire_name(&verdict.0), verdict.1);
        (self.run.state, self.run.progress.attempt.verdict) = (RunState::Ended, Some(verdict));
        self.run.progress.cost_usd = report::describe(&mut self.tx, &self.run).await?.cost_usd;
        self.save().await?;
        self.notify(webhooks::ENDED, None).await?;
        self.record(ACTOR, "run.end", detail).await
    }

    pub async fn notify(&mut self, event: &str, note: Option<&str>) -> Result<()> {
        let run = report::describe(&mut self.tx, &self.run).await?;
        webhooks::queue(&mut self.tx, self.run.team, event, &run, note).await
    }

    pub async fn record(&mut self, actor: &str, action: &str, detail: String) -> Result<()> {
        record(&mut self.tx, &self.run, actor, action, detail).await
    }

    pub async fn save(&mut self) -> Result<()> {
        let Self { tx, run, state_before } = self;
        let has_moved = std::mem::replace(state_before, run.state) != run.state;
        // Saving reads the rest of what the agent printed.
        let has_new_job = has_moved && run.state != RunState::Saving;
        if has_moved {
            (run.progress.attempt.has_job, run.progress.attempt.waiting_for) = (false, None);
        }
        sqlx::query!(
            "update runs set state = $2, progress = $3, session_id = $4, job_offset = case when $5 then 0 else job_offset end,
                 ended_at = case when $2 = 'ended' then coalesce(ended_at, now()) end,
                 queued_at = case when $2 = 'queued' and state <> $2 then now() else queued_at end
             where id = $1",
            run.id.0, wire_name(&run.state), events::without_nul(&run.progress)?, run.session.map(|session| session.0), has_new_job,
        ).execute(&mut **tx).await?;
        Ok(())
    }

    pub async fn commit(mut self) -> Result<()> {
        self.save().await?;
        announce(&mut self.tx, Change::Run(self.run.id)).await?;
        Ok(self.tx.commit().await?)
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
        Some(session) => lifecycle::record(tx, actor, session, action, Some(detail)).await,
        None => {
            let action = paddock_protocol::event::Action::new(
                actor,
                action,
                Some(format!("{}, {detail}", run.name)),
            );
            events::administration(tx, Some(run.team), action).await
        }
    }
}
