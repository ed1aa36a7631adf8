//! The `sessions` table: what a session is, and what is wanted of it. A caller has locked the session, unless
//! a function says otherwise.

use paddock_protocol::{
    HostId, Resources, SessionId, SnapshotId, TeamId, UserId,
    host_link::{Desired, Goal, Revision, Spec},
    run::Supervision,
};
use paddock_telemetry::trace;
use serde_json::Value;
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use crate::{
    catalog::templates::ProcessDefaults,
    error::{Result, SessionError, TemplateError, if_taken},
    platform::{database, sql_enum::Sql},
    sessions::{
        draft::{Draft, SessionKind},
        names,
    },
};

/// Sets the limits that a host enforces for a run's session. The host hears of them with the next revision.
pub async fn set_supervision(
    tx: &mut PgConnection,
    id: SessionId,
    run: &Supervision,
) -> Result<()> {
    sqlx::query!("update sessions set run = $2 where id = $1", id.0, serde_json::to_value(run)?)
        .execute(tx)
        .await?;
    Ok(())
}

/// Sets the budget of a session and its forks, and locks them. Returns those that are not deleted.
pub async fn set_budget(
    tx: &mut PgConnection,
    origin: SessionId,
    budget: u64,
) -> Result<Vec<Uuid>> {
    let changed = sqlx::query_scalar!(
        "update sessions set budget = $2 where (id = $1 or fork_of = $1) and goal <> 'deleted' returning id",
        origin.0,
        budget as i64,
    );
    Ok(changed.fetch_all(tx).await?)
}

/// Writes a new session. A layer that is being deleted cannot gain a session, and waits for its existing
/// sessions to start.
pub async fn insert(tx: &mut PgConnection, id: SessionId, draft: &Draft) -> Result<()> {
    let (built_in, layer) = draft.image();
    let inserted = sqlx::query!(
        "insert into sessions (id, team_id, owner_id, name, goal, request_hash, env, labels, template,
                               built_in, layer_id, process_defaults, cpus, memory_mib, disk_mib, is_builder)
         select $1, $2, $3, $1::uuid::text, 'running', '', '{}', '{}', $4, $5, $6, $7, $8, $9, $10, $11
         where $6::uuid is null or exists (select from snapshots where id = $6 and not is_garbage for share)",
        id.0,
        draft.team.0,
        draft.owner.0,
        draft.origin.template,
        built_in,
        layer,
        serde_json::to_value(&draft.origin.defaults)?,
        i64::from(draft.size.cpus),
        i64::from(draft.size.memory.0),
        i64::from(draft.size.disk.0),
        draft.kind == SessionKind::Builder,
    );
    match inserted.execute(tx).await?.rows_affected() {
        0 => Err(TemplateError::JustReplaced.into()),
        _ => Ok(()),
    }
}

/// Gives a new session, or a pool's member, all the settings that can be given to a VM which is already
/// running.
pub async fn configure(tx: &mut PgConnection, id: SessionId, draft: &Draft) -> Result<()> {
    let Draft { name, settings, .. } = draft;
    let (key, hash) = settings.request.clone().unzip();
    sqlx::query!(
        "update sessions set owner_id = $2, name = $3, pool_id = $4, env = $5, labels = $6, disk_rate = $7,
             volumes = $8, traceparent = $9, idempotency_key = $10, request_hash = $11, idle_seconds = $12,
             run = $13, private = $14, host_labels = $15, fork_of = $16, check_of = $17, evidence_of = $18, key_id = $19,
             budget = $20, created_at = clock_timestamp()
         where id = $1",
        id.0,
        draft.owner.0,
        name,
        if let SessionKind::Pooled(pool) = draft.kind { Some(pool) } else { None },
        serde_json::to_value(&settings.env)?,
        serde_json::to_value(&settings.labels)?,
        serde_json::to_value(settings.disk_rate)?,
        serde_json::to_value(&settings.volumes)?,
        trace::current(),
        key,
        hash.unwrap_or_default(),
        settings.idle_seconds.map(i64::from),
        settings.run.as_ref().map(serde_json::to_value).transpose()?,
        settings.private,
        serde_json::to_value(&settings.host_labels)?,
        settings.fork_of.map(|origin| origin.0),
        settings.check_of.map(|checked| checked.0),
        settings.evidence_of.map(|original| original.0),
        settings.key.map(|key| key.0),
        settings.budget.map(|budget| budget as i64),
    )
    .execute(tx)
    .await
    .map_err(if_taken(SessionError::NameTaken { name: name.to_string() }))?;
    Ok(())
}

/// Starts a new generation. With `wake`, that generation is a request to run.
pub async fn revise(tx: &mut PgConnection, id: SessionId, goal: Goal, wake: bool) -> Result<()> {
    sqlx::query!(
        "update sessions
         set goal = $2, generation = generation + 1, traceparent = $4, changed_at = now(),
             wake = case when $3 then generation + 1 else wake end
         where id = $1",
        id.0,
        Sql(goal) as _,
        wake,
        trace::current(),
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Starts a new generation of many sessions, in which those of `to_pause` are to be paused. Returns their hosts.
pub async fn revise_all(
    tx: &mut PgConnection,
    ids: &[Uuid],
    to_pause: &[Uuid],
) -> Result<Vec<HostId>> {
    let hosts = sqlx::query_scalar!(
        "with revised as (
             update sessions set generation = generation + 1, traceparent = $3, changed_at = now(),
                 goal = case when id in (select unnest($2::uuid[])) then 'paused' else goal end
             where id = any($1) returning id
         )
         select distinct host_id from revised join session_facts on session_id = id",
        ids,
        to_pause,
        trace::current(),
    );
    Ok(hosts.fetch_all(tx).await?.into_iter().map(HostId).collect())
}

/// Sets the size at which the session is to run, and clears any fault.
pub async fn prepare_wake(tx: &mut PgConnection, id: SessionId, size: Resources) -> Result<()> {
    sqlx::query!(
        "update sessions set cpus = $2, memory_mib = $3, disk_mib = $4, fault = null where id = $1",
        id.0,
        i64::from(size.cpus),
        i64::from(size.memory.0),
        i64::from(size.disk.0),
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Needs no lock. Returns false if the session is another host's, or has a fault already.
pub async fn set_fault(
    tx: &mut PgConnection,
    id: SessionId,
    host: HostId,
    fault: &str,
) -> Result<bool> {
    let changed = sqlx::query!(
        "update sessions s set fault = $3, generation = s.generation + 1, changed_at = now()
         from session_facts f where s.id = $1 and (f.session_id, f.host_id) = ($1, $2) and fault is null",
        id.0,
        host.0,
        fault,
    );
    Ok(changed.execute(tx).await?.rows_affected() > 0)
}

/// Holds back later goals until the host has confirmed the present generation, which is a stop.
pub async fn await_stop(tx: &mut PgConnection, id: SessionId) -> Result<()> {
    sqlx::query!("update sessions set pending_stop = generation where id = $1", id.0)
        .execute(tx)
        .await?;
    Ok(())
}

/// Returns whether a stop was waiting for this generation.
pub async fn confirm_stop(tx: &mut PgConnection, id: SessionId, generation: i64) -> Result<bool> {
    let changed = sqlx::query!(
        "update sessions set pending_stop = null where id = $1 and pending_stop <= $2",
        id.0,
        generation,
    );
    Ok(changed.execute(tx).await?.rows_affected() > 0)
}

pub async fn set_private(tx: &mut PgConnection, id: SessionId, private: bool) -> Result<()> {
    sqlx::query!("update sessions set private = $2 where id = $1", id.0, private)
        .execute(tx)
        .await?;
    Ok(())
}

/// Needs no lock, and does nothing if the variables are no longer `old`.
pub async fn replace_env(db: &PgPool, id: SessionId, old: &Value, new: &Value) -> Result<()> {
    sqlx::query!("update sessions set env = $3 where id = $1 and env = $2", id.0, old, new)
        .execute(db)
        .await?;
    Ok(())
}

/// Notes the snapshot that a new session starts from. Does nothing for a session that has run.
pub async fn set_birth(tx: &mut PgConnection, id: SessionId, snapshot: SnapshotId) -> Result<()> {
    sqlx::query!(
        "update sessions set born_of = $2 from session_facts
         where id = $1 and session_id = $1 and not has_run and archive_id is null",
        id.0,
        snapshot.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Returns false if the session has been deleted, or is still owed a snapshot.
pub async fn set_archive(
    tx: &mut PgConnection,
    id: SessionId,
    archive: SnapshotId,
) -> Result<bool> {
    let changed = sqlx::query!(
        "update sessions set archive_id = $2 where id = $1 and goal <> 'deleted'
             and not exists (select from snapshots where session_id = $1 and state = 'pending')",
        id.0,
        archive.0,
    );
    Ok(changed.execute(tx).await?.rows_affected() > 0)
}

/// Drops the archive of a session that has arrived on a host, which has the session's state from here on.
pub async fn clear_archive(tx: &mut PgConnection, id: SessionId) -> Result<()> {
    sqlx::query!(
        "update sessions set archive_id = null from session_facts
         where id = $1 and session_id = $1 and phase = 'here' and archive_id is not null",
        id.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Drops the archives of deleted sessions. Needs no lock.
pub async fn clear_archives_of_deleted(db: &PgPool) -> Result<()> {
    sqlx::query!(
        "update sessions set archive_id = null where id in (
             select id from sessions where archive_id is not null and goal = 'deleted' for no key update skip locked)",
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Gives an archive to a session whose host is lost. The session's volumes become the copies that the archive
/// has.
pub async fn fall_back_to(tx: &mut PgConnection, id: SessionId, archive: SnapshotId) -> Result<()> {
    sqlx::query!(
        r#"update sessions set archive_id = $2, volumes = (
               select coalesce(jsonb_agg(mount || '{"volume": null}'), '[]') from jsonb_array_elements(volumes) as mount
           ) where id = $1"#,
        id.0,
        archive.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Hands sessions to another user. A key of the former owner has no more claim to them.
pub async fn transfer(tx: &mut PgConnection, ids: &[Uuid], to: UserId) -> Result<()> {
    sqlx::query!(
        "update sessions s set owner_id = $2, key_id = null, idempotency_key = (
             select s.idempotency_key
             where not exists (select from sessions where (owner_id, idempotency_key) = ($2, s.idempotency_key)))
         where id = any($1)",
ids, to.0,
).execute(tx).await?;
    Ok(())
}

pub async fn move_to_team(tx: &mut PgConnection, session: SessionId, team: TeamId) -> Result<()> {
    sqlx::query!("update sessions set team_id = $2 where id = $1", session.0, team.0)
        .execute(tx)
        .await
        .map_err(if_taken(SessionError::NameTakenInTeam))?;
    Ok(())
}

/// Catches up with a host that has a later intent than a restored database has.
pub async fn follow_host(
    tx: &mut PgConnection,
    id: SessionId,
    revision: Revision,
    intent: Option<&Desired>,
    is_private: bool,
) -> Result<()> {
    let size = intent.map(|intent| intent.spec.size);
    let goal = intent.map(|intent| intent.goal).filter(|goal| !goal.is_removal());
    sqlx::query!(
        "update sessions
         set generation = greatest(generation, $2) + 1, archive_id = null, changed_at = now(),
             goal = case when goal = 'deleted' then goal else coalesce($3, goal) end, private = private or $4,
             cpus = coalesce($5, cpus), memory_mib = coalesce($6, memory_mib), disk_mib = coalesce($7, disk_mib)
         where id = $1",
        id.0,
        revision.generation,
        goal.map(Sql) as _,
        is_private,
        size.map(|size| i64::from(size.cpus)),
        size.map(|size| i64::from(size.memory.0)),
        size.map(|size| i64::from(size.disk.0)),
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Writes a session that a host has and a restored database lacks. Any run that the session had is over.
pub async fn insert_found(
    tx: &mut PgConnection,
    id: SessionId,
    (team, owner): (TeamId, UserId),
    spec: &Spec,
    template: Option<String>,
    defaults: &ProcessDefaults,
) -> Result<()> {
    let run = spec.run.clone().map(|run| Supervision { is_sealed: true, deadline: None, ..run });
    sqlx::query!(
        "insert into sessions (id, team_id, owner_id, name, template, process_defaults, volumes, run, idle_seconds,
                               cpus, memory_mib, disk_mib, budget, goal, request_hash, env, labels)
         values ($1, $2, $3,
             case when exists (select from sessions where team_id = $2 and name = $4 and goal <> 'deleted') then $5 else $4 end,
             coalesce($6, 'base'), $7, $8, $9, $10, $11, $12, $13, $14, 'paused', '', '{}', '{}')
         on conflict (id) do update set pool_id = null, team_id = $2, owner_id = $3, name = excluded.name,
             run = $9, idle_seconds = $10, budget = $14",
        id.0,
        team.0,
        owner.0,
        spec.name.as_str(),
        names::generate_name(&format!("{:.50}", spec.name.as_str())),
        template,
        database::without_nul(defaults)?,
        database::without_nul(&spec.volumes)?,
        run.as_ref().map(database::without_nul).transpose()?,
        spec.idle_seconds.map(i64::from),
        i64::from(spec.size.cpus),
        i64::from(spec.size.memory.0),
        i64::from(spec.size.disk.0),
        spec.spending.budget.map(|budget| budget as i64),
    )
    .execute(tx)
    .await?;
    Ok(())
}
