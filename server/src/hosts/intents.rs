//! What a host is told to do, as it follows from the database.

use anyhow::Result;
use paddock_protocol::{
    HostId, SessionId,
    api::from_wire_name,
    host_link::{Desired, Goal, Image, Orders, Restore, Revision, Spec},
    run::Supervision,
};

use super::resources;
use crate::{App, sessions::Phase};

/// The intents of all sessions that the host may still hold, or of just one.
pub async fn desired_of(app: &App, host: HostId, only: Option<SessionId>) -> Result<Vec<Desired>> {
    let rows = sqlx::query!(
        r#"select s.id, s.name, s.cpus, s.memory_mib, s.disk_mib, s.policy, s.goal,
                  s.generation, s.traceparent, s.wake, s.idle_seconds, installation.epoch,
                  s.built_in, s.layer_id, s.is_builder, s.volumes, s.disk_rate, s.bindings, s.run,
                  f.phase, f.has_run, s.spent_elsewhere, copy.error as "unavailable?",
                  r.id as "restore?", r.snapshot_id as "restored?", r.mode as "mode?",
                  array(select jsonb_build_object('snapshot', id, 'with_memory', with_memory) from snapshots
                        where session_id = s.id and state = 'pending' order by id)
                      as "snapshots!"
           from installation, session_facts f
           join sessions s on s.id = f.session_id
           left join snapshot_needs need on need.session_id = s.id
           left join snapshot_copies copy on (copy.snapshot_id, copy.host_id) = (need.snapshot_id, f.host_id) and not copy.is_leaving
           left join restores r on r.session_id = s.id and r.state = 'pending' and copy.host_id is not null
           left join snapshots source on source.id = r.snapshot_id
           where f.host_id = $1 and f.state <> 'deleted' and ($2::uuid is null or s.id = $2)
             -- A fork waits for its parent's snapshot.
             and (source.state is distinct from 'pending' or s.goal = 'deleted')
             -- One that is new to the host waits until that has what it starts from.
             and (need.snapshot_id is null or copy.host_id is not null or f.has_run or s.goal = 'deleted')
             and f.phase <> 'archived'
           order by s.id"#,
        host.0,
        only.map(|session| session.0),
    );
    let desired = rows.fetch_all(&app.db).await?.into_iter().map(|row| {
        let mut run: Option<Supervision> = row.run.map(serde_json::from_value).transpose()?;
        if let Some(budget) = run.as_mut().and_then(|run| run.budget.as_mut()) {
            *budget = budget.saturating_sub(row.spent_elsewhere as u64);
        }
        let goal = match (from_wire_name(&row.goal)?, from_wire_name(&row.phase)?) {
            (Goal::Running, Phase::Packing) => Goal::Paused,
            (goal, Phase::Leaving) if goal != Goal::Deleted => Goal::Released,
            (goal, _) => goal,
        };
        let (policy, secrets) = match run.as_ref().is_some_and(|run| run.is_sealed) {
            true => Default::default(),
            false => (serde_json::from_value(row.policy)?, serde_json::from_value(row.bindings)?),
        };
        Ok(Desired {
            session: row.id.into(),
            revision: Revision { epoch: row.epoch, generation: row.generation },
            goal,
            spec: Spec {
                name: row.name.parse()?,
                image: match row.layer_id {
                    Some(layer) => Image::Layer(layer.into()),
                    None => Image::BuiltIn(row.built_in.unwrap_or_default().parse()?),
                },
                is_builder: row.is_builder,
                volumes: serde_json::from_value(row.volumes)?,
                disk_rate: serde_json::from_value(row.disk_rate)?,
                size: resources(row.cpus, row.memory_mib, row.disk_mib),
                policy,
                secrets,
                run,
                idle_seconds: row.idle_seconds.map(|seconds| seconds as u32),
            },
            orders: Orders {
                wake: row.wake,
                has_run: row.has_run,
                unavailable: row.unavailable,
                snapshots: serde_json::from_value(row.snapshots.into())?,
                restore: match (row.restore, row.restored, row.mode) {
                    (Some(operation), Some(snapshot), Some(mode)) => Some(Restore {
                        operation,
                        snapshot: snapshot.into(),
                        mode: from_wire_name(&mode)?,
                    }),
                    _ => None,
                },
            },
            traceparent: row.traceparent,
            secret_values: Default::default(),
        })
    });
    desired.collect()
}
