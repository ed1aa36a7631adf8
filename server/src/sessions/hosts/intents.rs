//! What a host is told to do, as it follows from the database.

use std::collections::{HashMap, HashSet, hash_map::Entry};

use anyhow::Result;
use paddock_protocol::{
    HostId, SessionId, TeamId,
    api::from_wire_name,
    host_link::{Capabilities, Desired, EventQuota, Goal, Image, Orders, Restore, Revision, Spec},
    run::{Spending, Supervision, prices::Prices},
};
use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

use super::skew;
use crate::{
    catalog::run_settings,
    platform::{app::App, database::resources, outbound::blocked_rules, sql_enum::Sql},
    sessions::{approvals, restored, shares, state::Phase},
    trail::quota::Usage,
};

/// How soon the session of an ended run sleeps again, after a login has woken it.
const SEALED_IDLE_SECONDS: u32 = 30;
const UNREADABLE_ROW: &str =
    "the server cannot read its record in the database. The server's log has the cause";

struct Row {
    id: Uuid,
    name: String,
    cpus: i64,
    memory_mib: i64,
    disk_mib: i64,
    policy: Value,
    goal: Sql<Goal>,
    generation: i64,
    traceparent: Option<String>,
    wake: i64,
    pending_stop: Option<i64>,
    idle_seconds: Option<i64>,
    epoch: i64,
    built_in: Option<String>,
    layer_id: Option<Uuid>,
    is_builder: bool,
    volumes: Value,
    disk_rate: Value,
    bindings: Value,
    run: Option<Value>,
    fault: Option<String>,
    hold: Option<String>,
    is_quarantined: bool,
    is_evidence: bool,
    /// Nobody waits for a helper or a build as for a session.
    may_ask: bool,
    has_asked: bool,
    team: String,
    provenance: Value,
    phase: Sql<Phase>,
    has_run: bool,
    fork_of: Option<Uuid>,
    team_id: Uuid,
    budget: Option<i64>,
    /// `None` unless the team has a monthly cap. 0 if the session has no open share.
    share: Option<i64>,
    is_awake: bool,
    spent: i64,
    spent_elsewhere: i64,
    unavailable: Option<String>,
    restore: Option<Uuid>,
    restored: Option<Uuid>,
    mode: Option<String>,
    snapshots: Value,
}

/// The intents of all sessions that the host may still hold, or of just one, as that host can read them.
pub async fn desired_of(
    app: &App,
    host: HostId,
    capabilities: &Capabilities,
    only: Option<SessionId>,
) -> Result<Vec<Desired>> {
    let mut rows = load(app, host, only).await?;
    let mut prices = HashMap::new();
    for row in rows.iter().filter(|row| row.goal.0 != Goal::Deleted) {
        if let Entry::Vacant(entry) = prices.entry(row.team_id) {
            entry.insert(run_settings::prices(&app.db, TeamId(row.team_id)).await?);
        }
    }
    // A session gets its share before the intent that lets it spend, so its first call does not have to wait.
    let needy =
        rows.iter().filter(|row| prices.get(&row.team_id).is_some_and(|it| row.lacks_share(it)));
    let needy = HashSet::<Uuid>::from_iter(needy.map(|row| row.team_id));
    for team in &needy {
        shares::rebalance(&app.db, TeamId(*team)).await?;
    }
    if !needy.is_empty() {
        let known = HashSet::<Uuid>::from_iter(rows.iter().map(|row| row.id));
        rows = load(app, host, only).await?;
        // A session that has come meanwhile is announced by itself.
        rows.retain(|row| known.contains(&row.id));
    }
    let sessions = Vec::from_iter(rows.iter().map(|row| row.id));
    let usage = Usage::load(&app.db, app.config.audit_quota, &sessions).await?;
    // Read after the rows, so that the generation which a block has started never goes out without that block.
    let blocked = blocked_rules(&app.db).await?;
    let asking = Vec::from_iter(rows.iter().filter(|row| row.has_asked).map(|row| row.id));
    let mut answers = approvals::store::answers_for(&app.db, &asking).await?;
    let intents = rows.into_iter().map(|row| {
        let mut intent = row.intent(usage.for_host(row.id.into())).unwrap_or_else(|error| {
            tracing::error!(session = %row.id, "its row cannot be read: {error:#}");
            row.faulty_intent()
        });
        intent.spec.policy.blocked = blocked.clone();
        intent.spec.answers =
            row.may_ask.then(|| answers.remove(&intent.session).unwrap_or_default());
        if let Some(prices) = prices.get(&row.team_id) {
            intent.spec.spending = row.spending(&intent.spec, prices);
        }
        skew::adapt(intent, capabilities, row.spent_elsewhere as u64)
    });
    Ok(intents.collect())
}

async fn load(app: &App, host: HostId, only: Option<SessionId>) -> Result<Vec<Row>> {
    let rows = sqlx::query_as!(
        Row,
        r#"select s.id, s.name, s.cpus, s.memory_mib, s.disk_mib, a.policy, s.goal as "goal: Sql<Goal>",
                  s.generation, s.traceparent, s.wake, s.pending_stop, s.idle_seconds, installation.epoch,
                  s.built_in, s.layer_id, s.is_builder, s.volumes, s.disk_rate, a.bindings, s.run, s.fault,
                  restored.hold,
                  quarantine_of(s.id) is not null as "is_quarantined!", s.evidence_of is not null as "is_evidence!",
                  not s.is_builder and s.check_of is null as "may_ask!",
                  exists (select from approvals where session_id = s.id) as "has_asked!",
                  (select name from teams where id = s.team_id) as "team!",
                  jsonb_build_object(
                      'team', s.team_id, 'owner', s.owner_id, 'private', s.private, 'template', s.template,
                      'process_defaults', s.process_defaults, 'access', a.access, 'deny', coalesce(a.policy -> 'deny', '[]'),
                      'secrets', jsonb_path_query_array(a.bindings, '$[*].name')
                  ) as "provenance!",
                  f.phase as "phase: Sql<Phase>", f.has_run, s.fork_of, s.spent_elsewhere,
                  -- A session whose snapshot could not be restored must not start from its template instead.
                  coalesce(copy.error, case when not f.has_run and r.id is null and s.born_of is not null then (
                      select error from restores where session_id = s.id and state = 'failed' order by id desc limit 1
                  ) end) as "unavailable?",
                  spent_from(coalesce(s.fork_of, s.id)) as "spent!", s.team_id, s.budget,
                  case when monthly_cap(s.team_id) is not null then
                      coalesce((select ledger_limit from shares where account = coalesce(s.fork_of, s.id)), 0)
                  end as share,
                  s.goal = 'running' and holds_memory(s, f) and s.pool_id is null
                      and s.run -> 'is_sealed' is distinct from 'true' as "is_awake!",
                  r.id as "restore?", r.snapshot_id as "restored?", r.mode as "mode?",
                  to_jsonb(array(select jsonb_build_object('snapshot', id, 'with_memory', with_memory) from snapshots
                                 where session_id = s.id and state = 'pending'
                                   -- The state that a restore replaces is kept at the last moment.
                                   and (r.id is not null or not exists (
                                       select from restores where session_id = s.id and state = 'pending' and kept_id = snapshots.id
                                   ))
                                 order by id))
                      as "snapshots!"
           from installation, session_facts f
           join sessions s on s.id = f.session_id
           join session_access a on a.session_id = s.id
           left join snapshot_needs need on need.session_id = s.id
           left join snapshot_copies copy on (copy.snapshot_id, copy.host_id) = (need.snapshot_id, f.host_id) and not copy.is_leaving
           left join restores r on r.session_id = s.id and r.state = 'pending' and copy.host_id is not null
           left join snapshots source on source.id = r.snapshot_id
           left join restored_sessions restored on restored.session_id = s.id
           where f.host_id = $1 and f.state <> 'deleted'
             and s.id = any(array(select $2::uuid union all
                                  select session_id from session_facts where $2 is null and host_id = $1 and state <> 'deleted'))
             -- A fork waits for its parent's snapshot.
             and (source.state is distinct from 'pending' or s.goal = 'deleted')
             -- One that is new to the host waits until that has what it starts from.
             and (need.snapshot_id is null or copy.host_id is not null or f.has_run or s.goal = 'deleted')
             and f.phase <> 'archived'
             -- After a restore, its host must first say what it knows.
             and (restored.session_id is null or restored.hold is not null or s.goal = 'deleted')
           order by s.id"#,
        host.0,
        only.map(|session| session.0),
    );
    Ok(rows.fetch_all(&app.db).await?)
}

impl Row {
    fn lacks_share(&self, prices: &Prices) -> bool {
        self.is_awake
            && self.share == Some(0)
            && shares::can_spend_as_stored(&self.policy, &self.bindings, prices)
    }

    /// A price table is large, so a session that cannot spend is sent none.
    fn spending(&self, spec: &Spec, prices: &Prices) -> Spending {
        let budget = self.budget.map(|budget| budget as u64);
        // A host takes a limit of 0 for a budget that has been used up.
        let share = self.share.map(|share| share.max(1) as u64);
        let has_prices = spec.prices().is_some_and(|own| !own.destinations.is_empty());
        let is_metered =
            budget.or(share).is_some() || shares::can_spend(&spec.policy, &spec.secrets, prices);
        Spending { prices: (is_metered && !has_prices).then(|| prices.clone()), budget, share }
    }

    fn intent(&self, event_quota: EventQuota) -> Result<Desired> {
        Ok(Desired {
            session: self.id.into(),
            revision: self.revision(),
            goal: self.goal(),
            spec: self.spec(event_quota)?,
            orders: self.orders()?,
            traceparent: self.traceparent.clone(),
            secret_values: Default::default(),
            fault: self.fault(),
            provenance: Some(self.provenance.clone()),
        })
    }

    fn faulty_intent(&self) -> Desired {
        let goal = self.goal();
        Desired {
            orders: self.orders().unwrap_or(Orders { wake: self.wake, ..Orders::default() }),
            ..Desired::faulty(self.id.into(), self.revision(), goal, UNREADABLE_ROW.to_owned())
        }
    }

    fn fault(&self) -> Option<String> {
        let hold = self.hold.as_ref().map(|reason| restored::explain(self.id.into(), reason));
        hold.or(self.fault.clone())
    }

    fn revision(&self) -> Revision {
        Revision { epoch: self.epoch, generation: self.generation }
    }

    fn goal(&self) -> Goal {
        match (self.goal.0, self.phase.0) {
            (Goal::Deleted, _) => Goal::Deleted,
            (_, Phase::Leaving) => Goal::Released,
            _ if self.pending_stop.is_some() => Goal::Stopped,
            (Goal::Running, Phase::Packing) => Goal::Paused,
            (Goal::Running, _) if self.hold.is_some() || self.is_quarantined => Goal::Paused,
            (goal, _) => goal,
        }
    }

    fn spec(&self, event_quota: EventQuota) -> Result<Spec> {
        let run = self.run.as_ref().map(Supervision::deserialize).transpose()?;
        let mut spec = Spec {
            name: self.name.parse()?,
            image: match self.layer_id {
                Some(layer) => Image::Layer(layer.into()),
                None => Image::BuiltIn(self.built_in.as_deref().unwrap_or_default().parse()?),
            },
            is_builder: self.is_builder,
            volumes: Deserialize::deserialize(&self.volumes)?,
            disk_rate: Deserialize::deserialize(&self.disk_rate)?,
            size: resources(self.cpus, self.memory_mib, self.disk_mib),
            policy: Deserialize::deserialize(&self.policy)?,
            secrets: Deserialize::deserialize(&self.bindings)?,
            run,
            spending: Spending::default(),
            fork_of: self.fork_of.map(SessionId),
            event_quota: Some(event_quota),
            team: Some(self.team.parse()?),
            answers: None,
            idle_seconds: self.idle_seconds.map(|seconds| seconds as u32),
        };
        let is_sealed = spec.run.as_ref().is_some_and(|run| run.is_sealed);
        if self.fault().is_some() || is_sealed || self.is_quarantined || self.is_evidence {
            spec.close();
        }
        if spec.run.as_ref().is_some_and(Supervision::is_over) {
            let own = spec.idle_seconds.unwrap_or(u32::MAX);
            spec.idle_seconds = Some(own.min(SEALED_IDLE_SECONDS));
        }
        // A run's own session waits for its helpers, and only the run's limits end its work.
        if self.fork_of.is_none() && spec.run.as_ref().is_some_and(|run| run.deadline.is_some()) {
            spec.idle_seconds = None;
        }
        Ok(spec)
    }

    fn orders(&self) -> Result<Orders> {
        let restore = match (self.restore, self.restored, &self.mode) {
            (Some(operation), Some(snapshot), Some(mode)) => {
                Some(Restore { operation, snapshot: snapshot.into(), mode: from_wire_name(mode)? })
            }
            _ => None,
        };
        Ok(Orders {
            wake: self.wake,
            has_run: self.has_run,
            unavailable: self.unavailable.clone(),
            snapshots: Deserialize::deserialize(&self.snapshots)?,
            restore,
            spent: self.spent as u64,
        })
    }
}
