//! Ending a run early.

use paddock_protocol::{
    RunId,
    api::{RunOutcome, RunState, wire_name},
};
use sqlx::PgPool;

use super::{locked::Locked, machine::Event};
use crate::{error::Result, trail};

/// The agent of a run in quarantine gets no last seconds when the quarantine is lifted.
pub async fn cancel(db: &PgPool, actor: &str, id: RunId) -> Result<()> {
    let mut locked = Locked::take(db, id).await?;
    if locked.run.hold.is_some() {
        return seal_and_stop(locked, actor).await;
    }
    ask_to_stop(&mut locked, actor).await?;
    locked.commit().await
}

/// Cancels a run, and gives the agent no last seconds: its session loses egress and secrets at once, and is
/// then saved.
pub async fn cancel_and_seal(db: &PgPool, actor: &str, id: RunId) -> Result<()> {
    seal_and_stop(Locked::take(db, id).await?, actor).await
}

async fn seal_and_stop(mut locked: Locked, actor: &str) -> Result<()> {
    if let Some(session) = locked.run.session.filter(|_| locked.run.state != RunState::Ended) {
        locked.supervise(session, None, |run| run.is_sealed = true).await?;
    }
    ask_to_stop(&mut locked, actor).await?;
    if let (RunState::Running, Some(stop)) = (locked.run.state, locked.run.attempt.stop.clone()) {
        locked.apply(Event::AgentExited(Err(stop))).await?;
    }
    locked.commit().await
}

async fn ask_to_stop(locked: &mut Locked, actor: &str) -> Result<()> {
    let state = locked.run.state;
    if state == RunState::Ended || locked.run.attempt.stop.is_some() {
        return Ok(());
    }
    let why = match actor {
        trail::TIMER => "its session reached its `--ttl`".to_owned(),
        _ => format!("{actor} cancelled it"),
    };
    locked.stop((RunOutcome::Cancelled, why)).await?;
    locked.record(actor, "run.cancel", wire_name(&state)).await
}
