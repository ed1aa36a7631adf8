//! An E2B SDK's network options, which can only take away from what a session's policy allows.

use paddock_protocol::{
    SessionId, TeamId,
    policy::{MAX_RULES, Rule},
};
use sqlx::{PgConnection, PgPool};

use super::enforcement;
use crate::{
    catalog::amendment,
    error::{Error, PolicyError, Result},
    sessions::{
        access::{Access, Narrowing},
        intent,
    },
};

/// A rule of `wanted` that cannot be had is an error, since the caller counts on the rule.
pub async fn check(
    db: &mut PgConnection,
    team: TeamId,
    access: &Access,
    wanted: &[Rule],
) -> Result<()> {
    if wanted.len() > MAX_RULES {
        return Err(Error::invalid(format!("there are more than {MAX_RULES} rules")));
    }
    let (policy, _) =
        Access { narrowing: Narrowing::default(), ..access.clone() }.effective(db, team).await?;
    let is_allowed = |rule: &&Rule| {
        let (destination, port) = rule.example();
        policy.decide(&destination, Some(port)).enforce().is_ok()
    };
    if let Some(rule) = wanted.iter().find(|rule| !is_allowed(rule)) {
        return Err(PolicyError::CannotWiden { rule: rule.to_string() }.into());
    }
    Ok(())
}

/// Replaces a session's narrowing. `detail` is for the trail.
pub async fn replace(
    db: &PgPool,
    actor: &str,
    id: SessionId,
    wanted: &[Rule],
    narrowing: Narrowing,
    detail: String,
) -> Result<()> {
    let mut tx = db.begin().await?;
    amendment::lock_shared_for(&mut tx, id).await?;
    let stored = intent::lock(&mut tx, id).await?;
    check(&mut tx, stored.team, &stored.access, wanted).await?;
    Access { narrowing, ..stored.access.clone() }.save(&mut tx, stored.team, id).await?;
    intent::revise(&mut tx, &stored, stored.goal, false).await?;
    enforcement::share_with_check(&mut tx, id).await?;
    intent::record(&mut tx, actor, id, "session.narrow", Some(detail)).await?;
    Ok(tx.commit().await?)
}
