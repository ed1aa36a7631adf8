//! Changing a run. Whoever does holds its row, so changes take turns.

use chrono::DateTime;
use paddock_protocol::{
    RunId, SessionId,
    api::{RunState, wire_name},
    host_link::Goal,
    run::Supervision,
};
use sqlx::{PgConnection, PgPool, Postgres, Transaction};

use super::{ACTOR, StoredRun, load, machine::Event, progress::Verdict, report};
use crate::{
    error::Result,
    platform::{
        changes::{Change, announce},
        database,
    },
    sessions::{forks, lifecycle},
    trail::{self, webhooks},
};

/// A run that nobody else can change until this is committed or dropped.
pub struct Locked {
    pub tx: Transaction<'static, Postgres>,
    pub run: StoredRun,
}

/// Postgres ends this transaction if its server is suspended, so the run's row is free for another.
pub async fn begin(db: &PgPool) -> Result<Transaction<'static, Postgres>> {
    Ok(db.begin_with("begin; set local idle_in_transaction_session_timeout = '30s'").await?)
}

impl Locked {
    pub async fn take(db: &PgPool, id: RunId) -> Result<Self> {
        let mut tx = begin(db).await?;
        sqlx::query!("select id from runs where id = $1 for no key update", id.0)
            .fetch_one(&mut *tx)
            .await?;
        let run = load(&mut *tx, id).await?;
        Ok(Self { tx, run })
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

    /// Moves the run on, and does what the end of a run calls for.
    pub async fn apply(&mut self, event: Event) -> Result<()> {
        let had_ended = self.run.state == RunState::Ended;
        self.run.apply(event);
        match &self.run.attempt.verdict {
            Some((outcome, reason)) if !had_ended => {
                let detail = format!("{}: {reason}", wire_name(outcome));
                Box::pin(self.close(detail)).await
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

    async fn close(&mut self, detail: String) -> Result<()> {
        self.seal().await?;
        if let Some(helper) = self.run.attempt.helper.take() {
            lifecycle::halt_within(&mut self.tx, ACTOR, helper, Goal::Deleted).await?;
        }
        self.run.progress.cost_usd = report::describe(&mut self.tx, &self.run).await?.cost_usd;
        self.save().await?;
        if self.run.is_as_it_ended() {
            return Ok(());
        }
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

    async fn save(&mut self) -> Result<()> {
        let Self { tx, run } = self;
        // An attempt that is saved again keeps the time of its end.
        sqlx::query!(
            "with attempt as (
                 insert into run_attempts values ($1, $6, $7) on conflict (run_id, number) do update set progress = $7
             )
             update runs set state = $2, progress = $3, session_id = $4, job_offset = $5,
                 ended_at = case when $2 = 'ended' then coalesce(ended_at, now()) when $2 <> 'queued' then ended_at end,
                 queued_at = case when $2 = 'queued' and state <> $2 then now() else queued_at end
             where id = $1",
            run.id.0,
            wire_name(&run.state),
            database::without_nul(&run.progress)?,
            run.session.map(|session| session.0),
            run.job_offset,
            run.attempt.number,
            database::without_nul(&run.attempt)?,
        )
        .execute(&mut **tx)
        .await?;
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
            trail::administration(tx, Some(run.team), action).await
        }
    }
}
