//! What a session was given, and the one place that works out what that adds up to.
//!
//! The result is stored with the session, and goes to its host as part of its intent. So whatever
//! changes one of the parts must work it out again, in the same transaction.

use std::{collections::BTreeSet, fmt};

use paddock_protocol::{
    Name, SessionId, TeamId,
    api::PolicyChoice,
    event,
    host_link::Goal,
    policy::{GitRule, Policy, Repo, Rule, SecretGrant},
    secret::Binding,
};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgExecutor, PgPool, Postgres, Transaction};
use uuid::Uuid;

use super::{Stored, lifecycle, overlay::Overlay};
use crate::{
    catalog::{
        policies::{self, presets},
        secrets,
    },
    error::{Error, Result},
    platform::app::App,
    trail,
};

/// The advisory lock's key: "access" in ASCII.
const PARTS: i64 = 0x6163_6365_7373;
const MAX_SECRETS: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    /// A named policy, which the session follows as that changes.
    pub named: Option<String>,
    /// Its own policy, where there is no named one.
    pub inline: Policy,
    pub overlay: Overlay,
    pub secrets: BTreeSet<Uuid>,
    /// Makes its placeholders its own. Whatever starts from its memory has the same.
    pub lineage: Uuid,
    /// A run's, which its session may fetch.
    pub repository: Option<Repo>,
    /// For a run's check, which pushes nothing whatever the rules say.
    pub never_pushes: bool,
    pub narrowing: Narrowing,
}

/// It can only take away from what all the rest allows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Narrowing {
    pub only: Option<Vec<Rule>>,
    pub deny: Vec<Rule>,
}

/// Where one of a session's `deny` rules was written.
#[derive(Clone, Debug, PartialEq)]
pub enum DenySource {
    /// By `--deny` or `paddock deny`. Only such a rule can be removed from one session.
    Overlay,
    Named(String),
    Inline,
    Narrowing,
}

impl fmt::Display for DenySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overlay => f.write_str("was set for this session"),
            Self::Named(name) => write!(f, "is in the policy {name}"),
            Self::Inline => f.write_str("is in the policy that the session was created with"),
            Self::Narrowing => f.write_str("is in the sandbox's network options"),
        }
    }
}

/// For a transaction that reads the parts. It comes before any other lock.
pub async fn hold(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("select pg_advisory_xact_lock_shared($1)", PARTS).execute(tx).await?;
    Ok(())
}

/// For one that changes a named policy, a preset or a secret.
pub async fn hold_alone(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("select pg_advisory_xact_lock($1)", PARTS).execute(tx).await?;
    Ok(())
}

impl Access {
    pub async fn new(
        db: &PgPool,
        team: TeamId,
        policy: Option<PolicyChoice>,
        overlay: Overlay,
        secrets: &[Name],
    ) -> Result<Self> {
        let mut db = db.acquire().await?;
        let (named, inline) = match policy {
            Some(PolicyChoice::Inline(policy)) => (None, policy),
            Some(PolicyChoice::Named(name)) => (Some(name.to_string()), Policy::default()),
            None => {
                let default = sqlx::query_scalar!(
                    "select name from policies where team_id = $1 and is_default",
                    team.0
                );
                (default.fetch_optional(&mut *db).await?, Policy::default())
            }
        };
        let secrets = secrets::ids(&mut db, team, secrets).await?.into_iter().collect();
        Ok(Self { named, inline, overlay, secrets, lineage: Uuid::new_v4(), ..Self::default() })
    }

    pub async fn effective(
        &self,
        tx: &mut PgConnection,
        team: TeamId,
    ) -> Result<(Policy, Vec<Binding>)> {
        let mut policy = match &self.named {
            Some(name) => policies::current(tx, team, name).await?,
            None => self.inline.clone(),
        };
        policy.check().map_err(Error::invalid)?;
        self.overlay.apply(&mut policy);
        policy.deny.extend(self.narrowing.deny.clone());
        policy.only = self.narrowing.only.clone();
        policy.git.extend(self.repository.clone().map(GitRule::fetching));
        if self.never_pushes {
            let rules = policy.git.iter_mut().chain(&mut policy.grants.git);
            rules.for_each(|rule| *rule = GitRule::fetching(rule.repo.clone()));
        }
        policy.check_size().map_err(Error::invalid)?;
        policy.grants.presets = presets::expand(tx, &policy.presets).await?;

        if self.secrets.len() > MAX_SECRETS {
            return Err(Error::invalid(format!("a session has at most {MAX_SECRETS} secrets")));
        }
        let all = if self.secrets.is_empty() {
            Vec::new()
        } else {
            secrets::list(&mut *tx, team).await?
        };
        let granted = all.into_iter().filter(|stored| self.secrets.contains(&stored.id));
        let bindings: Vec<Binding> = granted.map(|stored| stored.bind(self.lineage)).collect();
        let grant = |it: &Binding| SecretGrant { name: it.name.clone(), to: it.to.clone() };
        policy.grants.secrets = bindings.iter().map(grant).collect();
        if let Some(ceiling) = policies::ceiling(tx, team).await? {
            policy = policy.under(ceiling);
        }
        Ok((policy, bindings))
    }

    /// For a rule of `effective`. If the overlay and another part both have it, names the other part.
    pub fn deny_source(&self, effective: &Policy, rule: &Rule) -> DenySource {
        let count = |rules: &[Rule]| rules.iter().filter(|listed| *listed == rule).count();
        if count(&effective.deny) == count(&self.overlay.deny) {
            DenySource::Overlay
        } else if self.narrowing.deny.contains(rule) {
            DenySource::Narrowing
        } else {
            self.named.clone().map_or(DenySource::Inline, DenySource::Named)
        }
    }

    /// Returns the policy, if it or the bindings are not as they were.
    pub async fn save(
        &self,
        tx: &mut PgConnection,
        team: TeamId,
        session: SessionId,
    ) -> Result<Option<Policy>> {
        let (policy, bindings) = self.effective(tx, team).await?;
        let changed = sqlx::query!(
            "update sessions set access = $2, policy = $3, bindings = $4
             where id = $1 and (access, policy, bindings) <> ($2, $3, $4)",
            session.0,
            serde_json::to_value(self)?,
            serde_json::to_value(&policy)?,
            serde_json::to_value(&bindings)?,
        );
        Ok((changed.execute(tx).await?.rows_affected() > 0).then_some(policy))
    }
}

/// Ends a change to the parts of one team, or of all. Returns the sessions that it has changed.
pub async fn commit_for_all(
    mut tx: Transaction<'_, Postgres>,
    team: Option<TeamId>,
    action: event::Action,
) -> Result<Vec<SessionId>> {
    let live = sqlx::query_scalar!(
        "select id from sessions where goal <> 'deleted' and ($1::uuid is null or team_id = $1)
           and (access ->> 'named' is not null or access -> 'secrets' <> '[]' or policy -> 'presets' <> '[]'
                or policy ? 'ceiling' or team_id in (select team_id from policies where is_ceiling))
         order by id",
        team.map(|team| team.0)
    );
    let mut changed = Vec::new();
    for id in live.fetch_all(&mut *tx).await? {
        let stored = lifecycle::lock(&mut tx, id.into()).await?;
        let saved = stored.access.save(&mut tx, stored.team, stored.session.id).await;
        if saved.map_err(|error| error.about(&stored.session.name))?.is_some() {
            lifecycle::revise(&mut tx, &stored, stored.goal, false).await?;
            changed.push(stored.session.id);
        }
    }
    for session in &changed {
        lifecycle::record(&mut tx, &action.actor, *session, &action.action, action.detail.clone())
            .await?;
    }
    trail::administration(&mut tx, team, action).await?;
    tx.commit().await?;
    Ok(changed)
}

/// Gives the sessions that an earlier release stored the present defaults. It must end before any host
/// connects, since each host is then sent all of its intents.
pub async fn update_outdated(db: &PgPool) -> Result<()> {
    let outdated = sqlx::query_scalar!("select id from sessions where policy_is_outdated");
    for id in outdated.fetch_all(db).await? {
        let mut tx = db.begin().await?;
        hold(&mut tx).await?;
        let stored = lifecycle::lock(&mut tx, id.into()).await?;
        match stored.access.save(&mut tx, stored.team, id.into()).await {
            Err(error) if error.is_refusal() => {
                tracing::error!(session = %id, "it reaches nothing until its policy is mended: {error}");
                let closed = sqlx::query!("update sessions set policy = '{}' where id = $1", id);
                closed.execute(&mut *tx).await?;
            }
            saved => drop(saved?),
        }
        let done = sqlx::query!("update sessions set policy_is_outdated = false where id = $1", id);
        done.execute(&mut *tx).await?;
        tx.commit().await?;
    }
    Ok(())
}

/// Gives the session that is checking a run the rules that the run's own session has now. Each of the
/// two follows a named policy and a ceiling by itself.
pub async fn share_with_check(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    let Access { overlay, narrowing, .. } = lifecycle::lock(tx, session).await?.access;
    let Some(checker) = checkers(&mut *tx, &[session]).await?.pop() else { return Ok(()) };
    let stored = lifecycle::lock(tx, checker).await?;
    let shared = Access { overlay, narrowing, ..stored.access.clone() };
    if stored.goal != Goal::Deleted && shared.save(tx, stored.team, checker).await?.is_some() {
        lifecycle::revise(tx, &stored, stored.goal, false).await?;
    }
    Ok(())
}

/// The sessions that are checking these sessions' runs.
async fn checkers(db: impl PgExecutor<'_>, sessions: &[SessionId]) -> Result<Vec<SessionId>> {
    let ids: Vec<Uuid> = sessions.iter().map(|session| session.0).collect();
    let checkers = sqlx::query_scalar!(
        "select (a.progress ->> 'helper')::uuid from runs r join run_attempts a on a.run_id = r.id
         where r.session_id = any($1) and r.state = 'checking' and a.progress ->> 'final_save' <> 'needs_rescue'",
        &ids
    );
    Ok(checkers.fetch_all(db).await?.into_iter().flatten().map(SessionId).collect())
}

/// Waits until their hosts enforce all that has been asked, also of their runs' checks.
pub async fn enforced(app: &App, sessions: &[SessionId]) -> Result<()> {
    let mut away = None;
    let checkers = checkers(&app.db, sessions).await?;
    for session in sessions.iter().chain(&checkers) {
        let is_settled = |stored: &Stored| stored.is_current || !stored.session.host_online;
        let stored = super::wait(app, *session, lifecycle::SETTLE_LIMIT, is_settled).await?;
        away = away.or((!stored.is_current).then(|| lifecycle::host_is_away(&stored)));
    }
    away.map_or(Ok(()), Err)
}
