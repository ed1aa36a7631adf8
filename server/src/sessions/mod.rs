//! Sessions, as both the API and the SSH gateway see them.
//!
//! Users write intent, in `sessions`. Hosts report fact, in `session_facts`. The state that people
//! see is derived from the two and stored nowhere.

pub mod access;
pub mod adoption;
pub mod archive;
pub mod create;
pub mod draft;
pub mod family;
pub mod forks;
pub mod guest;
pub mod hosts;
pub mod lifecycle;
pub mod lookup;
pub mod overlay;
pub mod placement;
pub mod policy;
pub mod previews;
pub mod reference;
pub mod restored;
pub mod sandboxes;
pub mod snapshots;
pub mod timeline;
pub mod volumes;

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    HostId, SessionId, SnapshotId, TeamId, UserId,
    api::{Session, SessionState, from_wire_name},
    host_link::{Goal, Observed},
    policy::Policy,
    run::{Cutoff, Supervision},
    secret::Binding,
};
use sqlx::PgExecutor;
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use self::access::Access;
pub use self::{
    archive::Phase,
    lookup::{find, list, until_revoked},
};
use crate::{
    catalog::templates::ProcessDefaults,
    error::{Error, Result},
    identity::authorization::Action,
    platform::{app::App, changes::Change, clock, database::resources},
};

/// Hosts enforce their own deadlines. This one is for a host that is not there to do so.
const ABSENT_HOST_LIMIT: TimeDelta = TimeDelta::minutes(2);
/// Hosts coming and going announce nothing, so waiters also look this often.
pub const RECHECK: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Stored {
    pub session: Session,
    pub team: TeamId,
    pub owner: UserId,
    pub host: HostId,
    /// Its disk may hold work.
    pub has_run: bool,
    /// Its host has paused it, and a login does not overrule that.
    pub is_held: bool,
    pub run: Option<Supervision>,
    /// In a fork of a run's session, however distant: that session.
    pub fork_of: Option<SessionId>,
    pub cutoff: Option<Cutoff>,
    pub goal: Goal,
    /// The generation at which someone last asked for it to run.
    pub wake: i64,
    /// Its host has yet to confirm a stop. A later goal waits for that.
    pub is_stop_pending: bool,
    /// It counts against its host's CPUs and memory.
    pub holds_memory: bool,
    pub defaults: ProcessDefaults,
    pub access: Access,
    pub policy: Policy,
    pub bindings: Vec<Binding>,
    /// Its host has heard of every request.
    pub is_current: bool,
    pub checkpoints_kept: u32,
    /// It waits in a warm pool, or was removed from one unused.
    pub is_pooled: bool,
    pub sandbox: Option<Sandbox>,
    pub phase: Phase,
    /// The snapshot that holds its state, while no host does.
    pub archive: Option<SnapshotId>,
}

/// What an E2B SDK has said of a session's timeout.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Sandbox {
    pub timeout_seconds: u32,
    /// When it expires, instead of being deleted.
    pub pauses: bool,
    /// For a command, without being asked to.
    pub resumes: bool,
}

impl Stored {
    /// It went with a host that was fenced.
    pub fn is_lost(&self) -> bool {
        self.phase == Phase::Archived && self.archive.is_none()
    }

    /// It is on its way from one state to another.
    pub fn is_moving(&self) -> bool {
        use SessionState::{Pausing, Starting, Stopping};
        matches!(self.session.state, Starting | Pausing | Stopping)
    }

    pub fn control(&self) -> Action {
        Action::Control { team: self.team, owner: self.owner }
    }
}

/// What a host last said of a session.
struct Fact {
    state: Observed,
    detail: Option<String>,
    /// It had heard of the last request to run.
    knows_wake: bool,
    /// It had heard of every request.
    is_current: bool,
    host_absent_since: Option<DateTime<Utc>>,
}

/// Newest first.
pub async fn load_many(db: impl PgExecutor<'_>, ids: &[Uuid]) -> Result<Vec<Stored>> {
    let rows = sqlx::query!(
        r#"select s.id, s.name, s.team_id, s.owner_id, s.template, s.cpus, s.memory_mib, s.disk_mib,
                  s.policy, s.env, s.labels, s.goal, s.created_at, f.host_id, f.state, f.detail,
                  s.idle_seconds, s.checkpoint_seconds, s.expires_at, f.has_run, s.volumes,
                  s.disk_rate, s.process_defaults, s.checkpoints_kept, s.pool_id, s.access, s.bindings, f.is_held, s.run, s.fork_of, f.cutoff, s.private, f.phase, s.archive_id, s.host_labels, s.sandbox,
                  s.wake, s.pending_stop,
                  coalesce((select gaps = 0 from event_heads where session_id = s.id), true) as "audit_healthy!",
                  f.generation >= s.wake as "knows_wake!", (f.generation >= s.generation or f.phase = 'archived') as "is_current!",
                  holds_memory(s, f) as "holds_memory!", t.name as team, u.name as owner, h.name as host,
                  case when h.online_until <= now() and f.phase <> 'archived' then greatest(h.online_until, s.changed_at) end
                      as absent_since
           from sessions s
           join session_facts f on f.session_id = s.id
           join teams t on t.id = s.team_id
           join users u on u.id = s.owner_id
           join hosts h on h.id = f.host_id
           where s.id = any($1) order by s.id desc"#,
        ids,
    );
    let stored = rows.fetch_all(db).await?.into_iter().map(|row| {
        let goal = from_wire_name(&row.goal)?;
        let fact = Fact {
            state: from_wire_name(&row.state)?,
            detail: row.detail,
            knows_wake: row.knows_wake,
            is_current: row.is_current,
            host_absent_since: row.absent_since,
        };
        let phase = from_wire_name(&row.phase)?;
        let (state, detail) = derive_between_hosts(goal, phase, row.archive_id.is_some(), &fact)
            .unwrap_or_else(|| derive_state(goal, fact));
        let access: Access = serde_json::from_value(row.access)?;
        // These follow from `access`. A session with an unreadable one is held by its host, and must
        // still be listed and deleted.
        let bindings: Vec<Binding> = serde_json::from_value(row.bindings).unwrap_or_default();
        let policy = serde_json::from_value(row.policy.clone()).unwrap_or_default();
        let run: Option<Supervision> = row.run.map(serde_json::from_value).transpose()?;
        let is_sealed =
            state == SessionState::Running && run.as_ref().is_some_and(Supervision::is_over);
        let detail = detail.or_else(|| is_sealed.then(|| seal_notice(&row.name)));
        let session = Session {
            id: row.id.into(),
            name: row.name,
            team: row.team,
            owner: row.owner,
            private: row.private,
            state,
            detail,
            template: row.template,
            size: resources(row.cpus, row.memory_mib, row.disk_mib),
            policy: row.policy,
            policy_name: access.named.clone(),
            secrets: bindings.iter().map(|binding| binding.name.clone()).collect(),
            env: serde_json::from_value(row.env)?,
            labels: serde_json::from_value(row.labels)?,
            volumes: serde_json::from_value(row.volumes)?,
            disk_rate: serde_json::from_value(row.disk_rate)?,
            host: row.host,
            archived: matches!(phase, Phase::Leaving | Phase::Archived) && row.archive_id.is_some(),
            host_labels: serde_json::from_value(row.host_labels)?,
            host_online: row.absent_since.is_none(),
            audit_healthy: row.audit_healthy,
            idle_seconds: row.idle_seconds.map(|seconds| seconds as u32),
            checkpoint_seconds: row.checkpoint_seconds.map(|seconds| seconds as u32),
            expires_at: row.expires_at,
            created_at: row.created_at,
        };
        Ok(Stored {
            session,
            team: row.team_id.into(),
            owner: row.owner_id.into(),
            host: row.host_id.into(),
            has_run: row.has_run || row.archive_id.is_some(),
            phase,
            archive: row.archive_id.map(SnapshotId),
            run,
            fork_of: row.fork_of.map(SessionId),
            cutoff: row.cutoff.as_deref().map(from_wire_name).transpose()?,
            is_held: row.is_held && row.knows_wake,
            goal,
            wake: row.wake,
            is_stop_pending: row.pending_stop.is_some(),
            holds_memory: row.holds_memory,
            access,
            bindings,
            policy,
            is_current: row.is_current,
            defaults: serde_json::from_value(row.process_defaults)?,
            checkpoints_kept: row.checkpoints_kept as u32,
            is_pooled: row.pool_id.is_some(),
            sandbox: row.sandbox.map(serde_json::from_value).transpose()?,
        })
    });
    stored.collect()
}

pub async fn load(db: impl PgExecutor<'_>, id: SessionId) -> Result<Stored> {
    load_many(db, &[id.0]).await?.pop().ok_or_else(|| lookup::missing(&id.to_string()))
}

/// How a job's failure names a session.
pub fn subject(id: &Uuid) -> String {
    format!("session {id}")
}

fn seal_notice(name: &str) -> String {
    format!(
        "its run has ended, so it has no egress and no secrets. `paddock resume {name}` gives them back"
    )
}

/// `None` where its host's word counts.
fn derive_between_hosts(
    goal: Goal,
    phase: Phase,
    has_archive: bool,
    fact: &Fact,
) -> Option<(SessionState, Option<String>)> {
    let detail = fact.detail.clone();
    Some(match (goal, phase) {
        (Goal::Deleted, _) | (_, Phase::Here) => return None,
        (_, Phase::Archived) if !has_archive => (SessionState::Failed, detail),
        (Goal::Running, _) => {
            (SessionState::Starting, detail.or(Some("moving to another host".to_owned())))
        }
        (_, Phase::Packing) => return None,
        (Goal::Stopped, _) => (SessionState::Stopped, detail),
        _ => (SessionState::Paused, detail),
    })
}

fn derive_state(goal: Goal, fact: Fact) -> (SessionState, Option<String>) {
    use SessionState as State;
    let Fact { detail, host_absent_since, .. } = fact;
    let waiting = host_absent_since.map(|_| "waiting for its host, which is offline".to_owned());
    let is_overdue =
        host_absent_since.is_some_and(|since| clock::now() - since > ABSENT_HOST_LIMIT);
    // A report from before the last request to run says nothing of how that went.
    let observed = (fact.knows_wake || fact.state == Observed::Deleted).then_some(fact.state);
    match (goal, observed) {
        (_, Some(Observed::Deleted)) => (State::Deleted, None),
        (Goal::Deleted, _) => (State::Deleting, waiting),
        (Goal::Stopped, Some(Observed::Stopped)) => (State::Stopped, None),
        (Goal::Stopped, _) => (State::Stopping, waiting),
        (_, Some(Observed::Failed)) => (State::Failed, detail),
        (_, Some(Observed::Paused)) => (State::Paused, detail),
        // The host could not pause it, and says why.
        (Goal::Paused, Some(Observed::Running)) if fact.is_current => (State::Running, detail),
        (Goal::Paused, _) | (_, Some(Observed::Pausing)) => (State::Pausing, waiting),
        (_, Some(Observed::Running)) => (State::Running, None),
        _ if is_overdue => {
            (State::Failed, Some("its host went offline before it had started".to_owned()))
        }
        _ => (State::Starting, waiting.or(detail.filter(|_| fact.knows_wake))),
    }
}

/// Returns the session once `is_done` says so, or as it is when `limit` has passed.
pub async fn wait(
    app: &App,
    id: SessionId,
    limit: Duration,
    is_done: impl Fn(&Stored) -> bool,
) -> Result<Stored> {
    let is_ours = move |change| matches!(change, Change::Intent { session, .. } | Change::Fact { session } if session == id);
    let (mut changes, deadline) = (app.changes.subscribe(is_ours), Instant::now() + limit);
    loop {
        let stored = load(&app.db, id).await?;
        if is_done(&stored) || Instant::now() >= deadline {
            return Ok(stored);
        }

        tokio::select! {
            _ = changes.next() => {}
            () = sleep_until(deadline.min(Instant::now() + RECHECK)) => {}
        }
    }
}

/// Why commands cannot run in a session that is not running.
pub fn not_running(session: &Session) -> Error {
    let (name, reason) =
        (&session.name, session.detail.as_deref().unwrap_or("no reason was given"));
    let detail = match session.state {
        SessionState::Failed => {
            format!(
                "{name} has failed: {reason}. `paddock start {name}` tries again, and `paddock rescue {name}` gets at its files"
            )
        }
        SessionState::Stopping | SessionState::Stopped => {
            let why = session
                .detail
                .as_ref()
                .map_or(String::new(), |detail| format!(", because {detail}"));
            format!("{name} is stopped{why}. Run `paddock start {name}`")
        }
        SessionState::Pausing | SessionState::Paused => {
            let why = session
                .detail
                .as_ref()
                .map_or(String::new(), |detail| format!(", because {detail}"));
            format!("{name} is paused{why}. Run `paddock resume {name}`")
        }
        SessionState::Deleting | SessionState::Deleted => {
            format!("{name} has been deleted. Make a new one with `paddock create {name}`")
        }
        SessionState::Starting | SessionState::Running => {
            format!("{name} is still starting. Try again")
        }
    };
    Error::conflict("not_running", detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_host_fails_a_start_but_not_a_running_session() {
        let state = |observed, minutes| {
            let since = Some(Utc::now() - TimeDelta::minutes(minutes));
            let fact = Fact {
                state: observed,
                detail: None,
                knows_wake: true,
                is_current: true,
                host_absent_since: since,
            };
            derive_state(Goal::Running, fact).0
        };
        assert_eq!(state(Observed::Starting, 1), SessionState::Starting);
        assert_eq!(state(Observed::Starting, 3), SessionState::Failed);
        assert_eq!(state(Observed::Running, 999), SessionState::Running);
    }
}
