//! The `session_facts` table: where a session is, and what its host last saw. A session is always locked
//! before its facts.

use paddock_protocol::{HostId, SessionId, api::wire_name, host_link::Report, text::printable};
use sqlx::PgConnection;

use crate::{error::Result, platform::sql_enum::Sql, sessions::state::Phase};

pub async fn set_phase(tx: &mut PgConnection, session: SessionId, phase: Phase) -> Result<()> {
    sqlx::query!(
        "update session_facts set phase = $2 where session_id = $1",
        session.0,
        Sql(phase) as _
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn insert(tx: &mut PgConnection, session: SessionId, host: HostId) -> Result<()> {
    sqlx::query!(
        "insert into session_facts (session_id, host_id) values ($1, $2)",
        session.0,
        host.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// With no host to report, the session has at once what its goal asks for.
pub async fn mark_archived(
    tx: &mut PgConnection,
    session: SessionId,
    detail: Option<&str>,
) -> Result<()> {
    sqlx::query!(
        "update session_facts f set phase = 'archived', detail = $2, generation = s.generation,
             state = case when s.goal = 'deleted' then 'deleted' else 'paused' end::observed_state
         from sessions s where s.id = $1 and session_id = $1",
        session.0,
        detail,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Puts an archived session on a host.
pub async fn move_to(tx: &mut PgConnection, session: SessionId, host: HostId) -> Result<()> {
    sqlx::query!(
        "update session_facts set past_hosts = array_remove(past_hosts, host_id) || host_id, host_id = $2,
                   phase = 'here', state = 'starting', detail = 'fetching its state', has_run = false, is_held = false, seq = 0, awaited = '{}'
               where session_id = $1",
        session.0,
        host.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Returns false for a report that is late, repeated, or about another host's session.
pub async fn save_report(tx: &mut PgConnection, host: HostId, report: &Report) -> Result<bool> {
    let waiting = report.approvals.iter().flat_map(|logbook| &logbook.waiting);
    let awaited = Vec::from_iter(waiting.map(|question| question.fingerprint.clone()));
    let changed = sqlx::query!(
        "update session_facts
         set state_since = case when state = $3 then state_since else now() end,
             state = $3, detail = $4, has_run = $8, is_held = $9, cutoff = $10, epoch = $5, generation = $6, seq = $7,
             disk_used_mib = $11, awaited = $12, asleep_since = $13
         where session_id = $1 and host_id = $2 and state <> 'deleted' and phase <> 'archived'
           and (epoch, generation, seq) < ($5, $6, $7)",
        report.session.0,
        host.0,
        Sql(report.state) as _,
        report.detail.as_deref().map(printable),
        report.revision.epoch,
        report.revision.generation,
        report.seq,
        report.has_run,
        report.is_held,
        report.cutoff.map(|cutoff| wire_name(&cutoff)),
report.disk_used.map(|size| i64::from(size.0)),
        &awaited,
        report.asleep_since,
    );
    Ok(changed.execute(tx).await?.rows_affected() > 0)
}

/// Records that a session has turned out to be on this host, whatever a restored database says.
pub async fn found_on(tx: &mut PgConnection, host: HostId, report: &Report) -> Result<()> {
    sqlx::query!(
        "insert into session_facts (session_id, host_id, has_run) values ($1, $2, $3)
         on conflict (session_id) do update set host_id = $2, has_run = $3, phase = 'here'",
        report.session.0,
        host.0,
        report.has_run,
    )
    .execute(tx)
    .await?;
    Ok(())
}
