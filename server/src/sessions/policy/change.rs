//! What a person asks to allow, deny, grant or revoke for one session, and whether the change would work.

use paddock_protocol::{
    Name, SessionId,
    api::{ChangeAccess, Session, User},
    host_link::Goal,
    policy::{Denial, Policy, Rule, Widening},
    text::shell_word,
};
use sqlx::{PgConnection, PgPool};

use super::enforcement;
use crate::{
    catalog::{amendment, hosts, secrets},
    error::{Error, PolicyError, Result, SecretError},
    platform::{app::App, outbound::blocked_rules},
    sessions::{
        access::{Access, DenySource},
        approvals::held_keys,
        intent, lookup,
        overlay::Overlay,
        sharing, stored,
        stored::{StoredSession, not_running},
    },
};

/// Returns the session once its host enforces the change. A session in quarantine can still be narrowed.
pub async fn apply(
    app: &App,
    user: &User,
    reference: &str,
    change: ChangeAccess,
) -> Result<Session> {
    let found = lookup::find_despite_quarantine(&app.db, user, reference, StoredSession::control);
    let found = found.await?;
    // A rule is as good as an answer.
    if found.policy.asks() && !change.undo && !change.widenings().is_empty() {
        held_keys::require_not_held(app, user, &found).await?;
    }
    let id = found.session.id;
    save(&app.db, user, id, change).await?;
    enforcement::enforced(app, &[id]).await?;
    Ok(stored::load(&app.db, id).await?.shown_to(app, user))
}

/// Changes one session's overlay and grants. The session's named policy is never touched.
async fn save(db: &PgPool, user: &User, session: SessionId, change: ChangeAccess) -> Result<()> {
    let mut tx = db.begin().await?;
    amendment::lock_shared_for(&mut tx, session).await?;
    let stored = intent::lock(&mut tx, session).await?;
    if stored.goal == Goal::Deleted {
        return Err(not_running(&stored.session));
    }
    let mut access = stored.access.clone();
    let (undone, widenings): (Vec<_>, Vec<_>) =
        change.widenings().into_iter().partition(|_| change.undo);
    let (lifted, denied): (Vec<_>, Vec<_>) = change.deny.iter().cloned().partition(|_| change.undo);
    if !(widenings.is_empty() && lifted.is_empty() && change.grant.is_empty()) {
        stored.require_not_evidence()?;
    }
    if let Some(absent) = undone.iter().find(|widening| !access.overlay.undo(widening)) {
        return Err(not_added(&stored, &absent.to_string()));
    }
    lifted.iter().try_for_each(|rule| lift(&stored, &mut access, rule))?;
    check_host_understands(&mut tx, &stored, &widenings).await?;
    widenings.iter().for_each(|widening| access.overlay.widen(widening.clone()));
    denied.iter().for_each(|rule| access.overlay.narrow(rule));
    change_secrets(&mut tx, user, &stored, &mut access, &change).await?;
    let policy = access.save(&mut tx, stored.team, session).await?.unwrap_or(stored.policy.clone());
    if !change.grant.is_empty() {
        sharing::follow_secrets(&mut tx, session).await?;
    }
    let policy = Policy { blocked: blocked_rules(&mut *tx).await?, ..policy };
    widenings.iter().try_for_each(|widening| check_has_effect(&stored, &policy, widening))?;
    intent::revise(&mut tx, &stored, stored.goal, false).await?;
    enforcement::share_with_check(&mut tx, session).await?;

    let rules = |rules: &[Rule]| rules.iter().map(Rule::to_string).collect::<Vec<_>>().join(" ");
    let names = |names: &[Name]| names.iter().map(Name::as_str).collect::<Vec<_>>().join(" ");
    let actions = [
        ("allow", widenings.iter().map(describe).collect::<Vec<_>>().join(" ")),
        ("undo_allow", undone.iter().map(describe).collect::<Vec<_>>().join(" ")),
        ("deny", rules(&denied)),
        ("undo_deny", rules(&lifted)),
        ("grant", names(&change.grant)),
        ("revoke", names(&change.revoke)),
    ];
    for (verb, what) in actions.into_iter().filter(|(_, what)| !what.is_empty()) {
        intent::record(&mut tx, &user.name, session, &format!("session.{verb}"), Some(what))
            .await?;
    }
    Ok(tx.commit().await?)
}

/// A session holds one secret of each name, so a grant takes the place of any other of that name.
async fn change_secrets(
    tx: &mut PgConnection,
    user: &User,
    stored: &StoredSession,
    access: &mut Access,
    change: &ChangeAccess,
) -> Result<()> {
    if change.grant.is_empty() && change.revoke.is_empty() {
        return Ok(());
    }
    let granted = secrets::ids(tx, stored.team, user.id, &change.grant).await?;
    let all = secrets::list(tx, stored.team).await?;
    if user.id != stored.owner
        && all.iter().any(|it| it.secret.personal && granted.contains(&it.id))
    {
        return Err(SecretError::Personal(
            "a personal secret goes only to a session of your own".to_owned(),
        )
        .into());
    }
    let named = |name: &Name| {
        Vec::from_iter(all.iter().filter(|it| it.secret.name == name.as_str()).map(|it| it.id))
    };
    for name in &change.grant {
        access.secrets.retain(|id| !named(name).contains(id));
    }
    access.secrets.extend(granted);
    for name in &change.revoke {
        let ids = Some(named(name))
            .filter(|ids| !ids.is_empty())
            .ok_or_else(|| secrets::missing(name))?;
        access.secrets.retain(|id| !ids.contains(id));
        access.setup.secrets.retain(|id| !ids.contains(id));
    }
    Ok(())
}

fn not_added(stored: &StoredSession, what: &str) -> Error {
    let name = &stored.session.name;
    PolicyError::NotAdded { what: what.to_string(), name: name.to_string() }.into()
}

/// Removes a `deny` rule, unless another part of the session's access would go on enforcing the rule.
fn lift(stored: &StoredSession, access: &mut Access, rule: &Rule) -> Result<()> {
    if !stored.policy.deny.contains(rule) {
        return Err(not_added(stored, &format!("the rule deny = {rule}")));
    }
    if stored.access.deny_source(&stored.policy, rule) != DenySource::Overlay {
        return Err(PolicyError::CannotLift {
            rule: rule.to_string(),
            remedy: how_to_lift(stored, rule),
        }
        .into());
    }
    access.overlay.undo_narrow(rule);
    Ok(())
}

fn how_to_lift(stored: &StoredSession, rule: &Rule) -> String {
    let Session { name, team, .. } = &stored.session;
    let source = stored.access.deny_source(&stored.policy, rule);
    let step = match &source {
        DenySource::Overlay => format!(
            "To remove it, run: paddock deny {name}.{team} {} --undo",
            shell_word(&rule.to_string())
        ),
        DenySource::Named(policy) => format!(
            "Take it out of that policy, which `paddock policy show {policy} --team {team}` prints"
        ),
        DenySource::Inline => "Create a session whose policy does not have it".to_owned(),
        DenySource::Narrowing => "Change those with the SDK's `update_network`".to_owned(),
    };
    format!("That rule {source}. {step}")
}

/// A host of the first release knows only whole destinations.
async fn check_host_understands(
    tx: &mut PgConnection,
    stored: &StoredSession,
    widenings: &[Widening],
) -> Result<()> {
    let is_newer =
        |widening: &&Widening| !matches!(widening, Widening::Allow(_) | Widening::Passthrough(_));
    let Some(widening) = widenings.iter().find(is_newer) else { return Ok(()) };
    let hosts = hosts::list(tx).await?;
    match hosts.iter().find(|host| host.id == stored.host && host.needs_upgrade) {
        Some(host) if !stored.session.archived => Err(PolicyError::HostOutdated {
            name: host.name.to_string(),
            widening: widening.to_string(),
        }
        .into()),
        _ => Ok(()),
    }
}

fn describe(widening: &Widening) -> String {
    match widening {
        Widening::Allow(rule) => rule.to_string(),
        _ => widening.to_string(),
    }
}

/// Checks that the rules which a new session asks for by name would have an effect. The host enforces the
/// ceiling whatever passes here.
pub fn check_new(policy: &Policy, overlay: &Overlay) -> Result<()> {
    // A named policy is shared, so what a ceiling does not list there is just intercepted.
    let own = Policy { ceiling: None, ..policy.clone() };
    for rule in &own.passthrough {
        own.check_passthrough(rule).map_err(|fault| Error::from(PolicyError::NoEffect(fault)))?;
    }
    check_within_ceiling(policy, overlay.asked_for())
}

pub fn check_within_ceiling(
    policy: &Policy,
    widenings: impl Iterator<Item = Widening>,
) -> Result<()> {
    for widening in widenings {
        match (policy.check_effect(&widening), &widening) {
            (Err(denial @ (Denial::Ceiling(_) | Denial::Blocked(_))), _)
            | (Err(denial), Widening::Passthrough(_)) => {
                return Err(no_effect(&widening, &denial));
            }
            (Ok(()) | Err(Denial::Rule(_) | Denial::Unlisted(_) | Denial::Limited { .. }), _) => {}
        }
    }
    Ok(())
}

/// Refuses a widening that has no effect, so that nobody is told that something is allowed when it is not.
fn check_has_effect(stored: &StoredSession, policy: &Policy, widening: &Widening) -> Result<()> {
    policy.check_effect(widening).map_err(|denial| {
        let refusal = no_effect(widening, &denial);
        match &denial {
            Denial::Rule(rule) if stored.policy.deny.contains(rule) => Error::from(
                PolicyError::NoEffect(format!("{refusal}. {}", how_to_lift(stored, rule))),
            ),
            _ => refusal,
        }
    })?;
    match widening {
        Widening::Allow(rule) if policy.has_own_rules(&rule.example().0) => {
            Err(PolicyError::Restricted { rule: rule.to_string() }.into())
        }
        _ => Ok(()),
    }
}

fn no_effect(widening: &Widening, denial: &Denial) -> Error {
    let asked = describe(widening);
    match denial {
        Denial::Ceiling(cause) => {
            PolicyError::AboveCeiling { asked: asked.to_string(), cause: cause.to_string() }.into()
        }
        Denial::Blocked(_) | Denial::Rule(_) | Denial::Unlisted(_) | Denial::Limited { .. } => {
            PolicyError::Denied { asked: asked.to_string(), denial: denial.to_string() }.into()
        }
    }
}
