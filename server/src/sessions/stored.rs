//! A session as the database has it, put together from its tables.

use std::time::Duration;

use chrono::{DateTime, Utc};
use paddock_protocol::{
    HostId, Mebibytes, Resources, SessionId, SnapshotId, TeamId, TokenId, UserId,
    api::{Session, SessionState, from_wire_name},
    host_link::{Goal, Observed},
    policy::Policy,
    run::{Cutoff, Supervision, dollars},
    secret::Binding,
    text::quoted,
};
use sqlx::PgExecutor;
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use super::{
    access::Access,
    state::{Fact, Phase, derive_between_hosts, derive_state, seal_notice},
};
use crate::{
    catalog::templates::{Origin, ProcessDefaults},
    error::{ContainmentError, Error, Result, SessionError},
    identity::authorization::Action,
    platform::{app::App, changes::Change, clock, database::resources, sql_enum::Sql},
};

/// Hosts coming and going announce nothing, so waiters also look this often.
pub const RECHECK: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct StoredSession {
    pub session: Session,
    pub team: TeamId,
    pub owner: UserId,
    /// The API key that made the session.
    pub key: Option<TokenId>,
    /// Whoever enters the session acts as its owner.
    pub has_personal_secret: bool,
    pub host: HostId,
    /// The session's disk may hold work.
    pub has_run: bool,
    /// The host has paused the session, and a login does not overrule that pause.
    pub is_held: bool,
    /// When the host paused the session's run to wait for an answer, unless someone has woken the session since.
    pub asleep_since: Option<DateTime<Utc>>,
    /// After a restore, the session has no egress until an admin adopts it.
    pub awaits_adoption: bool,
    /// The notice of a quarantine that covers the session.
    pub quarantine: Option<String>,
    pub run: Option<Supervision>,
    /// The session's team has a monthly cap.
    pub is_capped: bool,
    /// In a fork of a session that has a run or a budget, however distant: that session.
    pub fork_of: Option<SessionId>,
    pub cutoff: Option<Cutoff>,
    pub goal: Goal,
    /// The generation at which someone last asked for the session to run.
    pub wake: i64,
    /// The host has yet to confirm a stop. A later goal waits for the confirmation.
    pub is_stop_pending: bool,
    /// The session counts against its host's CPUs and memory.
    pub holds_memory: bool,
    /// The part of its disk that an ended run's session gives back while it rests.
    pub released_disk: Mebibytes,
    pub defaults: ProcessDefaults,
    pub access: Access,
    pub policy: Policy,
    pub bindings: Vec<Binding>,
    /// The host has heard of every request.
    pub is_current: bool,
    pub checkpoints_kept: u32,
    /// The session waits in a warm pool, or was removed from one unused.
    pub is_pooled: bool,
    pub sandbox: Option<Sandbox>,
    pub phase: Phase,
    /// The snapshot that holds the session's state, while no host does.
    pub archive: Option<SnapshotId>,
}

/// What an E2B SDK has said of a session's timeout.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Sandbox {
    pub timeout_seconds: u32,
    /// The session is paused when it expires, instead of being deleted.
    pub pauses: bool,
    /// The session wakes for a command, without being asked to.
    pub resumes: bool,
}

impl StoredSession {
    /// Whether the session was lost with a host that was fenced.
    pub fn is_lost(&self) -> bool {
        self.phase == Phase::Archived && self.archive.is_none()
    }

    /// The run's deadline, which moves on for as long as the run sleeps.
    pub fn deadline(&self) -> Option<DateTime<Utc>> {
        self.run.as_ref()?.deadline_at(clock::now(), self.asleep_since)
    }

    /// Whether the session is on its way from one state to another.
    pub fn is_moving(&self) -> bool {
        use SessionState::{Pausing, Starting, Stopping};
        matches!(self.session.state, Starting | Pausing | Stopping)
    }

    /// The origin of a new session whose disk will come from a snapshot of this session.
    pub fn origin_at(&self, snapshot: SnapshotId) -> Result<Origin> {
        Ok(Origin {
            template: self.session.template.clone(),
            snapshot: Some(snapshot),
            defaults: self.defaults.clone(),
            ..Origin::built_in(paddock_protocol::template::BASE)?
        })
    }

    /// What the session takes back, of its host and of its team's quota, when it wakes to work.
    pub fn room_to_wake(&self) -> Resources {
        Resources { disk: self.released_disk, ..self.session.size }
    }

    pub fn require_not_quarantined(&self) -> Result<()> {
        ContainmentError::unless_free(self.quarantine.as_deref())
            .map_err(|error| error.concerning(self.session.id))
    }

    /// Refuses a session in quarantine, and an investigator's copy of such a session.
    pub fn require_not_evidence(&self) -> Result<()> {
        match self.session.evidence_of {
            Some(_) => {
                Err(Error::from(ContainmentError::Evidence { name: self.session.name.clone() })
                    .concerning(self.session.id))
            }
            None => self.require_not_quarantined(),
        }
    }

    pub fn control(&self) -> Action {
        Action::Control { team: self.team, owner: self.owner }
    }
}

/// Returns the sessions newest first.
pub async fn load_many(db: impl PgExecutor<'_>, ids: &[Uuid]) -> Result<Vec<StoredSession>> {
    let rows = sqlx::query!(
        r#"select s.id, s.name, s.team_id, s.owner_id, s.template, s.cpus, s.memory_mib, s.disk_mib,
                  a.policy, s.env, s.labels, s.goal as "goal: Sql<Goal>", s.created_at, f.host_id, f.state as "state: Sql<Observed>",
               f.detail,
                  s.idle_seconds, m.checkpoint_seconds, m.expires_at, f.has_run, s.volumes,
                  s.disk_rate, s.process_defaults, m.checkpoints_kept, s.pool_id, a.access, a.bindings, f.is_held, f.asleep_since, s.run, s.fork_of, f.cutoff, s.private, f.phase as "phase: Sql<Phase>",
               s.archive_id, s.host_labels, m.sandbox,
                  s.wake, s.pending_stop, s.budget, t.quota ? 'monthly_spend_usd' as "is_capped!",
                  coalesce((select gaps = 0 from event_heads where session_id = s.id), true) as "audit_healthy!",
                  f.generation >= s.wake as "knows_wake!", (f.generation >= s.generation or f.phase = 'archived') as "is_current!",
                  holds_memory(s, f) as "holds_memory!", s.disk_mib - holds_disk(s, f) as "released_disk!",
               exists (select from restored_sessions where session_id = s.id and hold is not null) as "awaits_adoption!", quarantine_of(s.id) as quarantine, s.evidence_of, s.key_id,
                  s.private and exists (select from secrets where is_personal and a.access -> 'secrets' ? id::text) as "has_personal_secret!",
                  t.name as team, u.name as owner, h.name as host,
                  case when h.online_until <= now() and f.phase <> 'archived' then greatest(h.online_until, s.changed_at) end
                      as absent_since
           from sessions s
           join session_facts f on f.session_id = s.id
           join session_access a on a.session_id = s.id join session_timers m on m.session_id = s.id
           join teams t on t.id = s.team_id
           join users u on u.id = s.owner_id
           join hosts h on h.id = f.host_id
           where s.id = any((select $1::uuid[])::uuid[]) order by s.id desc"#,
        ids,
    );
    let stored = rows.fetch_all(db).await?.into_iter().map(|row| {
        let goal = row.goal.0;
        let fact = Fact {
            state: row.state.0,
            detail: row.detail,
            knows_wake: row.knows_wake,
            is_current: row.is_current,
            host_absent_since: row.absent_since,
        };
        let phase = row.phase.0;
        let (state, detail) = derive_between_hosts(goal, phase, row.archive_id.is_some(), &fact)
            .unwrap_or_else(|| derive_state(goal, fact));
        let access: Access = serde_json::from_value(row.access)?;
        // The bindings and the policy follow from `access`. A session in which either is unreadable is held
        // by its host, and must still be listed and deleted.
        let bindings: Vec<Binding> = serde_json::from_value(row.bindings).unwrap_or_default();
        let policy = serde_json::from_value(row.policy.clone()).unwrap_or_default();
        let run: Option<Supervision> = row.run.map(serde_json::from_value).transpose()?;
        let is_sealed =
            state == SessionState::Running && run.as_ref().is_some_and(Supervision::is_over);
        let detail = detail.or_else(|| is_sealed.then(|| seal_notice(&row.name)));
        let detail = row.quarantine.clone().or(detail);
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
            quarantined: row.quarantine.is_some(),
            evidence_of: row.evidence_of.map(SessionId),
            budget_usd: row.budget.map(|budget| dollars(budget as u64)),
            idle_seconds: row.idle_seconds.map(|seconds| seconds as u32),
            checkpoint_seconds: row.checkpoint_seconds.map(|seconds| seconds as u32),
            expires_at: row.expires_at,
            created_at: row.created_at,
        };
        Ok(StoredSession {
            session,
            team: row.team_id.into(),
            owner: row.owner_id.into(),
            key: row.key_id.map(TokenId),
            has_personal_secret: row.has_personal_secret,
            host: row.host_id.into(),
            has_run: row.has_run || row.archive_id.is_some(),
            phase,
            archive: row.archive_id.map(SnapshotId),
            run,
            is_capped: row.is_capped,
            fork_of: row.fork_of.map(SessionId),
            cutoff: row.cutoff.as_deref().map(from_wire_name).transpose()?,
            is_held: row.is_held && row.knows_wake,
            awaits_adoption: row.awaits_adoption,
            asleep_since: row.asleep_since.filter(|_| row.knows_wake),
            quarantine: row.quarantine,
            goal,
            wake: row.wake,
            is_stop_pending: row.pending_stop.is_some(),
            holds_memory: row.holds_memory,
            released_disk: resources(0, 0, row.released_disk).disk,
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

pub async fn load(db: impl PgExecutor<'_>, id: SessionId) -> Result<StoredSession> {
    load_many(db, &[id.0]).await?.pop().ok_or_else(|| missing(&id.to_string()))
}

/// How a job's failure names a session.
pub fn subject(id: &Uuid) -> String {
    format!("session {id}")
}

/// Returns the session once `is_done` says so, or as it is when `limit` has passed.
pub async fn wait(
    app: &App,
    id: SessionId,
    limit: Duration,
    is_done: impl Fn(&StoredSession) -> bool,
) -> Result<StoredSession> {
    let is_ours = move |change| matches!(change, Change::Intent { session, .. } | Change::Fact { session } if session == id);
    let mut changes = app.changes.subscribe(is_ours);
    let deadline = Instant::now() + limit;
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
    let name = &session.name;
    let reason = session.detail.as_deref().unwrap_or("no reason was given");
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
    SessionError::NotRunning(detail).into()
}

/// The same words whether the session does not exist or belongs to another team.
pub fn missing(reference: &str) -> Error {
    SessionError::NotFound { reference: quoted(reference) }.into()
}
