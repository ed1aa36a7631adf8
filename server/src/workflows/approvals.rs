//! What happens to questions without a person: they lapse, and their answers wake the runs that sleep.

use paddock_protocol::{SessionId, host_link::Goal};
use sqlx::PgPool;
use uuid::Uuid;

use crate::{
    error::{Result, Retry},
    platform::runner::Round,
    sessions::{self, approvals::answer, intent, lifecycle},
    workflows::runs::ACTOR,
};

pub async fn settle_overtaken(round: Round) -> Result<()> {
    let db = &round.app.db;
    let asking =
        sqlx::query_scalar!("select distinct session_id from approvals where state = 'pending'");
    round
        .each(asking.fetch_all(db).await?, sessions::subject, |id| {
            answer::settle_overtaken(db, id.into())
        })
        .await
}

/// A host goes by its own clock and may sleep on a question that has just been answered. So a wake follows from
/// what the host still awaits, and not from the moment of an answer.
pub async fn wake_answered(round: Round) -> Result<()> {
    let db = &round.app.db;
    let answered = sqlx::query_scalar!(
        "select s.id from session_facts f join sessions s on s.id = f.session_id
         where f.asleep_since is not null and f.generation >= s.wake and s.goal = 'running'
           and (f.awaited = '{}' or not f.awaited <@ array(
               select fingerprint from approvals where session_id = s.id and state = 'pending'))"
    );
    let try_to_wake = |id: Uuid| async move {
        match wake(db, id.into()).await {
            Err(error) if matches!(error.retry(), Retry::WhenUnblocked | Retry::WhenHostIsBack) => {
                Ok(())
            }
            woken => woken,
        }
    };
    round.each(answered.fetch_all(db).await?, sessions::subject, try_to_wake).await
}

async fn wake(db: &PgPool, session: SessionId) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, session).await?;
    if stored.goal == Goal::Running && stored.asleep_since.is_some() {
        lifecycle::wake(&mut tx, &stored, stored.session.size).await?;
        let detail = "its question has an answer".to_owned();
        intent::record(&mut tx, ACTOR, session, "session.resume", Some(detail)).await?;
    }
    Ok(tx.commit().await?)
}
