//! The forks of a run's session. The forks share the run's deadline and budget, and are cut off with the run.
//!
//! A budget is enforced from one ledger on one host. So the sessions that can spend from a budget are
//! never awake on two hosts at once, and a host's ledger first takes in what was spent elsewhere.

use std::collections::BTreeMap;

use paddock_protocol::{HostId, SessionId, host_link::Goal, run::Supervision};
use sqlx::PgConnection;

use super::{
    draft::limits_from,
    intent, placement,
    store::rows,
    stored::{self, StoredSession},
};
use crate::error::{Error, PlacementError, Result};

/// A session that is awake, and can spend from its run's budget.
pub struct Spender {
    name: String,
    pub host: HostId,
    pub is_draining: bool,
}

impl Spender {
    pub fn refusal(&self) -> Error {
        let name = &self.name;
        PlacementError::BudgetElsewhere { name: name.to_string() }.into()
    }
}

/// Passes a change of a run's limits on to its forks. `origin` is locked.
pub async fn follow(tx: &mut PgConnection, origin: SessionId, run: &Supervision) -> Result<()> {
    for fork in lock_all(tx, origin).await?.values().filter(|fork| fork.goal != Goal::Deleted) {
        let was_over = fork.run.as_ref().is_some_and(Supervision::is_over);
        let is_sealed = run.is_sealed || was_over;
        let limits = limits_from(&Supervision { is_sealed, ..run.clone() });
        let is_cut_off = is_sealed && !was_over && fork.goal == Goal::Running;
        rows::set_supervision(tx, fork.session.id, &limits).await?;
        intent::revise(tx, fork, if is_cut_off { Goal::Paused } else { fork.goal }, false).await?;
    }
    Ok(())
}

/// A fork may be forked while this function waits for the fork's lock, so the search repeats until it finds
/// no more forks.
async fn lock_all(
    tx: &mut PgConnection,
    origin: SessionId,
) -> Result<BTreeMap<SessionId, StoredSession>> {
    let mut locked = BTreeMap::new();
    loop {
        let live = sqlx::query_scalar!(
            "select id from sessions where fork_of = $1 and goal <> 'deleted' order by id",
            origin.0
        );
        let mut found: Vec<_> =
            live.fetch_all(&mut *tx).await?.into_iter().map(SessionId).collect();
        found.retain(|id| !locked.contains_key(id));
        if found.is_empty() {
            return Ok(locked);
        }
        for id in found {
            locked.insert(id, intent::lock(tx, id).await?);
        }
    }
}

/// What is enforced once a person has resumed a session whose run was over. If the run has been
/// continued since, a fork has that attempt's deadline.
pub async fn unsealed(
    tx: &mut PgConnection,
    run: &Supervision,
    fork_of: Option<SessionId>,
) -> Result<Supervision> {
    let mut deadline = None;
    if let Some(origin) = fork_of {
        deadline = match stored::load(tx, origin).await {
            Err(error) if error.is_not_found() => None,
            origin => origin?.run.and_then(|run| run.deadline),
        };
    }
    Ok(Supervision { is_sealed: false, deadline, ..run.clone() })
}

/// Another session that spends from the same budget as `session` would. No session is placed or woken
/// from here until `tx` ends.
pub async fn other_spender(tx: &mut PgConnection, session: SessionId) -> Result<Option<Spender>> {
    let origin = sqlx::query_scalar!(
        r#"select coalesce(fork_of, id) as "origin!" from sessions
           where id = $1 and run -> 'is_sealed' is distinct from 'true'
             and (budget is not null or run ->> 'budget' is not null or run is not null and monthly_cap(team_id) is not null)"#,
        session.0
    );
    let Some(origin) = origin.fetch_optional(&mut *tx).await? else { return Ok(None) };
    placement::lock(tx).await?;
    let spender = sqlx::query!(
        "select s.name, h.id, h.draining
         from sessions s join session_facts f on f.session_id = s.id join hosts h on h.id = f.host_id
         where (s.id = $1 or s.fork_of = $1) and s.id <> $2 and s.run -> 'is_sealed' is distinct from 'true'
           and f.phase in ('here', 'packing') and f.state <> 'deleted' and holds_memory(s, f) limit 1",
        origin,
        session.0,
    );
    let spender = spender.fetch_optional(tx).await?;
    Ok(spender.map(|it| Spender { name: it.name, host: it.id.into(), is_draining: it.draining }))
}

/// Refuses to have a session awake on `host` while a session on another host spends from the same budget.
pub async fn check_one_ledger(
    tx: &mut PgConnection,
    session: SessionId,
    host: HostId,
) -> Result<()> {
    match other_spender(tx, session).await? {
        Some(spender) if spender.host != host => Err(spender.refusal()),
        _ => Ok(()),
    }
}
