//! The `spend` table: what calls to models have cost. A row is raised in the transaction that stores the call's
//! event.

use paddock_protocol::{SessionId, TeamId, event::Detail, run::dollars};
use sqlx::{PgConnection, PgExecutor};

use super::NewEvent;
use crate::error::Result;

/// The caller holds the locks of the events' trails.
pub(super) async fn count_events(tx: &mut PgConnection, events: &[NewEvent]) -> Result<()> {
    let calls = events.iter().filter_map(|event| {
        let Detail::Model(call) = &event.detail else { return None };
        let model = call.answered_by.as_ref().unwrap_or(&call.model).replace('\0', "\u{fffd}");
        let cost = call.cost.map(|cost| i64::try_from(cost).unwrap_or(i64::MAX));
        Some((event.session?.0, event.time, model, cost))
    });
    let (sessions, times, models, costs): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = calls.collect();
    if sessions.is_empty() {
        return Ok(());
    }
    sqlx::query!(
        "insert into spend
         select s.id, date_trunc('minute', time), model, coalesce(s.fork_of, s.id), s.team_id, s.owner_id,
                (select id from runs where session_id = coalesce(s.check_of, s.fork_of, s.id) limit 1),
                least(coalesce(sum(cost), 0), 1e15), count(*), count(*) filter (where cost is null)
         from unnest($1::uuid[], $2::timestamptz[], $3::text[], $4::bigint[]) as call (session, time, model, cost)
         join sessions s on s.id = call.session group by 1, 2, 3
         on conflict (session_id, minute, model) do update
         set cost = least(spend.cost + excluded.cost, 1e15), calls = spend.calls + excluded.calls,
             unpriced_calls = spend.unpriced_calls + excluded.unpriced_calls",
        &sessions,
        &times,
        &models,
        &costs as &[Option<i64>],
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// What the session and its forks have spent, in dollars.
pub async fn of_session(db: impl PgExecutor<'_>, session: SessionId) -> Result<f64> {
    let spent = sqlx::query_scalar!(r#"select spent_from($1) as "spent!""#, session.0);
    Ok(dollars(spent.fetch_one(db).await? as u64))
}

/// In dollars, since the month began in UTC.
pub async fn this_month(db: impl PgExecutor<'_>, team: TeamId) -> Result<f64> {
    let spent = sqlx::query_scalar!(r#"select spent_this_month($1) as "spent!""#, team.0);
    Ok(dollars(spent.fetch_one(db).await? as u64))
}
