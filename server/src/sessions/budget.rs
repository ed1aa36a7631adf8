//! The budget of a session that is no run's. The session's forks spend from the same budget.

use paddock_protocol::{SessionId, api::RunLimits, run::millionths};
use paddock_text::money;
use sqlx::PgPool;

use super::{intent, store::rows};
use crate::error::{Error, Result};

/// Returns the sessions whose budget has changed.
pub async fn set(db: &PgPool, actor: &str, id: SessionId, usd: f64) -> Result<Vec<SessionId>> {
    RunLimits::check_budget(Some(usd)).map_err(Error::invalid)?;
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, id).await?;
    if stored.run.is_some() {
        return Err(Error::invalid(format!(
            "{} spends from a run's budget. `paddock continue --budget` changes that",
            stored.session.name
        )));
    }
    let changed = rows::set_budget(&mut tx, stored.fork_of.unwrap_or(id), millionths(usd)).await?;
    intent::revise_all(&mut tx, &changed, &[]).await?;
    intent::record(&mut tx, actor, id, "session.budget", Some(money(usd))).await?;
    tx.commit().await?;
    Ok(changed.into_iter().map(SessionId).collect())
}
