//! What a session was given, and the one place that works out what that adds up to.
//!
//! The result is stored with the session, and goes to its host as part of its intent. So whatever
//! changes one of the parts must work it out again, in the same transaction.

use std::collections::{BTreeSet, HashSet};

use paddock_protocol::{
    Name, SessionId, TeamId,
    api::{ChangeAccess, PolicyChoice, User},
    event,
    host_link::Goal,
    policy::{Destination, GitRule, Policy, Preset, Rule, Verdict},
    secret::Binding,
};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool, Postgres, Transaction};
use uuid::Uuid;

use super::presets;
use crate::{
    App,
    error::{Error, Result},
    events, secrets,
    sessions::{self, Stored, lifecycle, not_running},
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
    /// For a run: these replace every permission to push.
    pub only_pushes: Option<Vec<GitRule>>,
    pub narrowing: Narrowing,
}

/// It can only take away from what all the rest allows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Narrowing {
    pub only: Option<Vec<Rule>>,
    pub deny: Vec<Rule>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Overlay {
    pub presets: Vec<Preset>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub reverse_forwarding: bool,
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
            Some(name) => super::current(tx, team, name).await?,
            None => self.inline.clone(),
        };
        let Overlay { presets, allow, deny, reverse_forwarding } = self.overlay.clone();
        policy.presets.extend(presets);
        policy.allow.extend(allow);
        policy.deny.extend(deny.into_iter().chain(self.narrowing.deny.clone()));
        policy.reverse_forwarding |= reverse_forwarding;
        if let Some(rules) = &self.only_pushes {
            policy.git.iter_mut().for_each(|rule| rule.push.clear());
            policy.git.extend(rules.clone());
        }
        policy.check().map_err(Error::invalid)?;
        policy.allow.extend(presets::expand(tx, &policy.presets).await?);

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
        policy.allow.extend(bindings.iter().flat_map(|binding| binding.to.clone()));
        let mut seen = HashSet::new();
        policy.allow.retain(|rule| seen.insert(rule.clone()));
        if let Some(mut ceiling) = super::ceiling(tx, team).await? {
            ceiling.allow.extend(presets::expand(tx, &ceiling.presets).await?);
            policy = policy.under(ceiling);
        }
        if let Some(allow) = self.narrowing.only.clone() {
            let Policy { reverse_forwarding, foreign_credentials, .. } = policy;
            let only = Policy {
                allow,
                reverse_forwarding,
                foreign_credentials,
                ceiling: policy.ceiling.take(),
                ..Policy::default()
            };
            policy = policy.under(only);
        }
        Ok((policy, bindings))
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
    events::administration(&mut tx, team, action).await?;
    tx.commit().await?;
    Ok(changed)
}

/// Changes one session's overlay and grants. Its named policy is never touched.
pub async fn change(
    db: &PgPool,
    user: &User,
    session: SessionId,
    change: ChangeAccess,
) -> Result<()> {
    let mut tx = db.begin().await?;
    hold(&mut tx).await?;
    let stored = lifecycle::lock(&mut tx, session).await?;
    if stored.goal == Goal::Deleted {
        return Err(not_running(&stored.session));
    }
    let mut access = stored.access.clone();
    for rules in [&mut access.overlay.allow, &mut access.overlay.deny] {
        rules.retain(|rule| !change.allow.contains(rule) && !change.deny.contains(rule));
    }
    access.overlay.allow.extend(change.allow.clone());
    access.overlay.deny.extend(change.deny.clone());
    access.secrets.extend(secrets::ids(&mut tx, stored.team, &change.grant).await?);
    for id in secrets::ids(&mut tx, stored.team, &change.revoke).await? {
        access.secrets.remove(&id);
    }
    let policy = access.save(&mut tx, stored.team, session).await?.unwrap_or(stored.policy.clone());
    change.allow.iter().try_for_each(|rule| check_has_effect(&policy, rule))?;
    lifecycle::revise(&mut tx, &stored, stored.goal, false).await?;

    let rules = |rules: &[Rule]| rules.iter().map(Rule::to_string).collect::<Vec<_>>().join(" ");
    let names = |names: &[Name]| names.iter().map(Name::as_str).collect::<Vec<_>>().join(" ");
    let deeds = [
        ("allow", rules(&change.allow)),
        ("deny", rules(&change.deny)),
        ("grant", names(&change.grant)),
        ("revoke", names(&change.revoke)),
    ];
    for (verb, what) in deeds.into_iter().filter(|(_, what)| !what.is_empty()) {
        lifecycle::record(&mut tx, &user.name, session, &format!("session.{verb}"), Some(what))
            .await?;
    }
    Ok(tx.commit().await?)
}

/// For what someone asks for by name. The host enforces the ceiling whatever passes here.
pub fn check_under_ceiling(policy: &Policy, rule: &Rule) -> Result<()> {
    let Some((ceiling, destination)) =
        policy.ceiling.as_ref().zip(example_of(&rule.to_string().replace('*', "any")))
    else {
        return Ok(());
    };
    match ceiling.decide(&destination, Some(rule.port().unwrap_or(443))).verdict {
        Verdict::Denied => Err(Error::conflict(
            "above_ceiling",
            format!("the team's ceiling policy does not allow {rule}. Ask a team owner"),
        )),
        _ => Ok(()),
    }
}

pub fn example_of(rule: &str) -> Option<Destination> {
    rule.split(':').next()?.parse().ok()
}

/// Nobody is told that a destination is allowed when it is not.
fn check_has_effect(policy: &Policy, rule: &Rule) -> Result<()> {
    check_under_ceiling(policy, rule)?;
    let Some(destination) = example_of(&rule.to_string()) else { return Ok(()) };
    let decision = policy.decide(&destination, Some(rule.port().unwrap_or(443)));
    let cause = match decision.rule {
        Some(denial) if decision.verdict == Verdict::Denied => {
            format!("the rule deny = {denial} beats it")
        }
        _ if Policy { ceiling: None, ..policy.clone() }.restricts(&destination) => {
            "only what its [[http]] and [[git]] rules match can reach it".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Error::conflict("no_effect", format!("allowing {rule} would change nothing, as {cause}")))
}

/// Waits until their hosts enforce all that has been asked.
pub async fn enforced(app: &App, sessions: &[SessionId]) -> Result<()> {
    let mut away = None;
    for session in sessions {
        let is_settled = |stored: &Stored| stored.is_current || !stored.session.host_online;
        let stored = sessions::wait(app, *session, lifecycle::SETTLE_LIMIT, is_settled).await?;
        away = away.or((!stored.is_current).then(|| lifecycle::host_is_away(&stored)));
    }
    away.map_or(Ok(()), Err)
}
