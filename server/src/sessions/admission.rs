//! Writing and placing a new session. Every way to make a session ends here.

use paddock_protocol::{
    HostId, SessionId,
    host_link::{Capabilities, Goal},
};
use sqlx::PgConnection;

use super::{
    draft::{Draft, SessionKind},
    forks, intent,
    placement::{self, PlacementRequest},
    sharing,
    store::{facts, rows, timers},
    volumes,
};
use crate::{
    catalog::{amendment, quotas},
    error::{ContainmentError, Result, Retry},
    platform::changes::{Change, announce},
};

pub async fn admit(tx: &mut PgConnection, draft: &Draft) -> Result<SessionId> {
    amendment::lock_shared(tx, draft.team).await?;
    if let Some(id) = take_from_pool(tx, draft).await? {
        configure(tx, id, draft).await?;
        let stored = intent::lock(tx, id).await?;
        intent::revise(tx, &stored, Goal::Running, true).await?;
        return Ok(id);
    }
    let id = SessionId::generate();
    placement::lock(tx).await?;
    rows::insert(tx, id, draft).await?;
    configure(tx, id, draft).await?;
    // The quota and the room are checked only now, because a name that is taken is a more useful error than a
    // lack of room.
    if draft.settings.is_from_queue {
        placement::check_quota_from_queue(tx, draft.team, 1, draft.size).await?;
    } else if !draft.settings.is_ephemeral && draft.settings.evidence_of.is_none() {
        quotas::check(tx, draft.team, 1, draft.size).await?;
    }
    let host = choose_host(tx, id, draft).await?;
    volumes::claim(tx, id, &draft.settings.volumes).await?;
    facts::insert(tx, id, host).await?;
    announce(tx, Change::Intent { session: id, host }).await?;
    Ok(id)
}

async fn configure(tx: &mut PgConnection, id: SessionId, draft: &Draft) -> Result<()> {
    rows::configure(tx, id, draft).await?;
    let quarantine = sqlx::query_scalar!("select quarantine_of($1)", id.0);
    ContainmentError::unless_free(quarantine.fetch_one(&mut *tx).await?.as_deref())?;
    timers::save(tx, id, &draft.settings).await?;
    draft.settings.access.save(tx, draft.team, id).await?;
    if draft.settings.access.secrets.is_empty() {
        Ok(())
    } else {
        sharing::follow_secrets(tx, id).await
    }
}

/// A session that shares a budget goes beside whichever session is spending from that budget.
async fn choose_host(tx: &mut PgConnection, id: SessionId, draft: &Draft) -> Result<HostId> {
    let Some(spender) = forks::other_spender(tx, id).await? else {
        return placement::choose(tx, &draft.placement()).await;
    };
    let beside = PlacementRequest { only: Some(spender.host), ..draft.placement() };
    match placement::choose(tx, &beside).await {
        Err(error) if error.retry() == Retry::WhenHostIsBack => Err(spender.refusal()),
        host => host,
    }
}

/// Takes a member of a warm pool that matches the draft. A member that is still starting is taken too, as it
/// will be ready before a new session would.
async fn take_from_pool(tx: &mut PgConnection, draft: &Draft) -> Result<Option<SessionId>> {
    if draft.kind != SessionKind::Ordinary || !draft.settings.volumes.is_empty() {
        return Ok(None);
    }
    let (built_in, layer) = draft.image();
    let waiting = sqlx::query_scalar!(
        "select s.id from sessions s
         join session_facts f on f.session_id = s.id join hosts h on h.id = f.host_id
         where s.pool_id is not null and s.goal = 'running' and s.team_id = $1 and s.template = $2
           and (s.built_in = $3 or s.layer_id = $4) and (s.cpus, s.memory_mib, s.disk_mib) = ($5, $6, $7)
           and f.state in ('running', 'starting') and h.online_until > now() and not h.draining and h.labels @> $8
           and h.capabilities @> $9 and not exists (select from restored_sessions where session_id = s.id)
         order by f.state = 'running' desc, s.id limit 1 for no key update of s skip locked",
        draft.team.0,
        draft.origin.template,
        built_in,
        layer,
        i64::from(draft.size.cpus),
        i64::from(draft.size.memory.0),
        i64::from(draft.size.disk.0),
        serde_json::to_value(&draft.settings.host_labels)?,
        serde_json::to_value(Capabilities::current())?,
    );
    Ok(waiting.fetch_optional(tx).await?.map(SessionId))
}
