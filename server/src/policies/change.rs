//! What a person asks to allow, deny, grant or revoke for one session, and whether that would work.

use paddock_protocol::{
    Name, SessionId,
    api::{ChangeAccess, User},
    host_link::Goal,
    policy::{Denial, Policy, Rule, Widening},
};
use sqlx::{PgConnection, PgPool};

use super::access::{self, Overlay};
use crate::{
    error::{Error, Result},
    hosts, secrets,
    sessions::{Stored, lifecycle, not_running},
};

/// Changes one session's overlay and grants. Its named policy is never touched.
pub async fn apply(
    db: &PgPool,
    user: &User,
    session: SessionId,
    change: ChangeAccess,
) -> Result<()> {
    let mut tx = db.begin().await?;
    access::hold(&mut tx).await?;
    let stored = lifecycle::lock(&mut tx, session).await?;
    if stored.goal == Goal::Deleted {
        return Err(not_running(&stored.session));
    }
    let mut access = stored.access.clone();
    let (undone, widenings): (Vec<_>, Vec<_>) =
        change.widenings().into_iter().partition(|_| change.undo);
    if let Some(absent) = undone.iter().find(|widening| !access.overlay.undo(widening)) {
        let name = &stored.session.name;
        let detail =
            format!("{absent} was not added to {name}. `paddock show {name}` lists what was");
        return Err(Error::conflict("no_effect", detail));
    }
    check_host_understands(&mut tx, &stored, &widenings).await?;
    widenings.iter().for_each(|widening| access.overlay.widen(widening.clone()));
    change.deny.iter().for_each(|rule| access.overlay.narrow(rule));
    access.secrets.extend(secrets::ids(&mut tx, stored.team, &change.grant).await?);
    for id in secrets::ids(&mut tx, stored.team, &change.revoke).await? {
        access.secrets.remove(&id);
    }
    let policy = access.save(&mut tx, stored.team, session).await?.unwrap_or(stored.policy.clone());
    widenings.iter().try_for_each(|widening| check_has_effect(&policy, widening))?;
    lifecycle::revise(&mut tx, &stored, stored.goal, false).await?;
    access::share_with_check(&mut tx, session).await?;

    let rules = |rules: &[Rule]| rules.iter().map(Rule::to_string).collect::<Vec<_>>().join(" ");
    let names = |names: &[Name]| names.iter().map(Name::as_str).collect::<Vec<_>>().join(" ");
    let deeds = [
        ("allow", widenings.iter().map(describe).collect::<Vec<_>>().join(" ")),
        ("undo_allow", undone.iter().map(describe).collect::<Vec<_>>().join(" ")),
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

/// A host of the first release knows only whole destinations.
async fn check_host_understands(
    tx: &mut PgConnection,
    stored: &Stored,
    widenings: &[Widening],
) -> Result<()> {
    let is_newer =
        |widening: &&Widening| !matches!(widening, Widening::Allow(_) | Widening::Passthrough(_));
    let Some(widening) = widenings.iter().find(is_newer) else { return Ok(()) };
    let hosts = hosts::list(tx).await?;
    match hosts.iter().find(|host| host.id == stored.host && host.needs_upgrade) {
        Some(host) if !stored.session.archived => Err(Error::conflict(
            "no_effect",
            format!("the host {} cannot enforce {widening} until an admin upgrades it", host.name),
        )),
        _ => Ok(()),
    }
}

fn describe(widening: &Widening) -> String {
    match widening {
        Widening::Allow(rule) => rule.to_string(),
        _ => widening.to_string(),
    }
}

/// For what a new session asks for by name. The host enforces the ceiling whatever passes here.
pub fn check_new(policy: &Policy, overlay: &Overlay) -> Result<()> {
    // A named policy is shared, so what a ceiling does not list there is just intercepted.
    let own = Policy { ceiling: None, ..policy.clone() };
    for rule in &own.passthrough {
        own.check_passthrough(rule).map_err(|fault| Error::conflict("no_effect", fault))?;
    }
    for widening in overlay.asked_for() {
        match (policy.check_effect(&widening), &widening) {
            (Err(denial @ Denial::Ceiling(_)), _) | (Err(denial), Widening::Passthrough(_)) => {
                return Err(no_effect(&widening, &denial));
            }
            (Ok(()) | Err(Denial::Rule(_) | Denial::Unlisted(_) | Denial::Limited { .. }), _) => {}
        }
    }
    Ok(())
}

/// Nobody is told that something is allowed when it is not.
fn check_has_effect(policy: &Policy, widening: &Widening) -> Result<()> {
    policy.check_effect(widening).map_err(|denial| no_effect(widening, &denial))?;
    match widening {
        Widening::Allow(rule) if policy.restricts(&rule.example().0) => Err(Error::conflict(
            "no_effect",
            format!(
                "allowing {rule} would change nothing, as only what its [[http]] and [[git]] rules \
                 match can reach it. Add `--method` and `--path`, or use `--fetch`"
            ),
        )),
        _ => Ok(()),
    }
}

fn no_effect(widening: &Widening, denial: &Denial) -> Error {
    let asked = describe(widening);
    match denial {
        Denial::Ceiling(cause) => Error::conflict(
            "above_ceiling",
            format!(
                "the team's ceiling policy does not allow {asked}, as {cause}. Ask a team owner"
            ),
        ),
        Denial::Rule(_) | Denial::Unlisted(_) | Denial::Limited { .. } => Error::conflict(
            "no_effect",
            format!("allowing {asked} would change nothing, as {denial}"),
        ),
    }
}
