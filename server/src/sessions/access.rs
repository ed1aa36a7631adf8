//! The `session_access` table: the rules and secrets that a session was given, and their effective policy.
//!
//! The effective policy is worked out only here. It is stored with the session, and goes to its host as part
//! of its intent. So whatever changes one of the parts must work the policy out again, in the same
//! transaction.

use std::{collections::BTreeSet, fmt};

use paddock_protocol::{
    Name, SessionId, TeamId, UserId,
    api::PolicyChoice,
    policy::{GitRule, Policy, Preset, Repo, Rule, SecretGrant},
    secret::Binding,
};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::overlay::Overlay;
use crate::{
    catalog::{
        policies::{self, presets},
        secrets,
    },
    error::{Error, Result},
};

const MAX_SECRETS: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    /// A named policy, which the session follows through every change to that policy.
    pub named: Option<String>,
    /// The session's own policy, where there is no named one.
    pub inline: Policy,
    pub overlay: Overlay,
    pub secrets: BTreeSet<Uuid>,
    /// Makes the placeholders of the session's secrets its own. A session that starts from this session's
    /// memory has the same lineage.
    pub lineage: Uuid,
    /// A run's repository, which the run's session may fetch.
    pub repository: Option<Repo>,
    /// The submodules of a run that its starter has named, which are fetched as its repository is.
    pub private_submodules: Vec<Repo>,
    /// The other submodules of a run, which are fetched without a secret.
    pub public_submodules: Vec<Repo>,
    /// Set for a run's check, which pushes nothing whatever the rules say.
    pub never_pushes: bool,
    pub narrowing: Narrowing,
    /// The repository that a run works on, also if its commits were uploaded. A GitHub App's token is narrowed to it.
    pub origin: Option<Repo>,
    pub setup: SetupAccess,
}

/// What a run's session has only until its agent starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SetupAccess {
    pub allow: Vec<Rule>,
    pub presets: Vec<Preset>,
    pub secrets: BTreeSet<Uuid>,
}

/// Rules that can only take away from what the rest of a session's [`Access`] allows.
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

impl Access {
    pub async fn new(
        db: &PgPool,
        team: TeamId,
        grantor: UserId,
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
        let secrets = secrets::ids(&mut db, team, grantor, secrets).await?.into_iter().collect();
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
        policy.allow.extend(self.setup.allow.clone());
        policy.presets.extend(self.setup.presets.clone());
        policy.deny.extend(self.narrowing.deny.clone());
        policy.only = self.narrowing.only.clone();
        let own = self.repository.iter().chain(&self.private_submodules);
        policy.grants.run_git = own.cloned().map(GitRule::fetching).collect();
        policy.grants.anonymous_git =
            self.public_submodules.iter().cloned().map(GitRule::fetching).collect();
        if self.never_pushes {
            let rules = policy.git.iter_mut().chain(&mut policy.grants.git);
            rules.for_each(|rule| *rule = rule.without_changes());
        }
        policy.check_size().map_err(Error::invalid)?;
        policy.grants.presets = presets::expand(tx, &policy.presets).await?;

        let held = self.all_secrets();
        if held.len() > MAX_SECRETS {
            return Err(Error::invalid(format!("a session has at most {MAX_SECRETS} secrets")));
        }
        let all = if held.is_empty() { Vec::new() } else { secrets::list(&mut *tx, team).await? };
        let granted = all.into_iter().filter(|stored| held.contains(&stored.id));
        let repositories = || self.origin.iter().chain(policy.git_rules().map(|rule| &rule.repo));
        let bindings: Vec<Binding> =
            granted.map(|stored| stored.bind(self.lineage, repositories())).collect();
        let grant = |it: &Binding| SecretGrant { name: it.name.clone(), to: it.to.clone() };
        policy.grants.secrets = bindings.iter().map(grant).collect();
        if let Some(ceiling) = policies::ceiling(tx, team).await? {
            policy = policy.under(ceiling);
        }
        Ok((policy, bindings))
    }

    pub fn all_secrets(&self) -> BTreeSet<Uuid> {
        &self.secrets | &self.setup.secrets
    }

    /// Where a `deny` rule of `effective` was written. If the overlay and another part both have the rule,
    /// names the other part.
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

    /// Stores this access with its effective policy and bindings. Returns the policy if any of the three has
    /// changed.
    pub async fn save(
        &self,
        tx: &mut PgConnection,
        team: TeamId,
        session: SessionId,
    ) -> Result<Option<Policy>> {
        let (policy, bindings) = self.effective(tx, team).await?;
        let changed = sqlx::query!(
            "insert into session_access as old (session_id, access, policy, bindings) values ($1, $2, $3, $4)
             on conflict (session_id) do update set access = $2, policy = $3, bindings = $4
             where (old.access, old.policy, old.bindings) <> ($2, $3, $4)",
            session.0,
            serde_json::to_value(self)?,
            serde_json::to_value(&policy)?,
            serde_json::to_value(&bindings)?,
        );
        Ok((changed.execute(tx).await?.rows_affected() > 0).then_some(policy))
    }
}

/// Gives the session a policy that allows nothing.
pub async fn close(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    sqlx::query!(
        "insert into session_access (session_id) values ($1) on conflict (session_id) do update set policy = '{}'",
        session.0,
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn mark_current(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    sqlx::query!("update session_access set is_outdated = false where session_id = $1", session.0)
        .execute(tx)
        .await?;
    Ok(())
}
