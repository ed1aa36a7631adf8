//! How much of the hosts one team may take.

use paddock_protocol::{
    Resources, TeamId,
    api::{Quota, TeamDetails, User},
    event::Action,
};
use paddock_text::QuotaText;
use sqlx::{PgConnection, PgPool};

use super::lifetimes;
use crate::{
    error::{Error, QuotaError, Result},
    identity::{authorization, members, teams},
    platform::{
        database::resources,
        precondition::{ETag, Precondition},
    },
    trail,
};

/// Returns the team's quota, and what it uses now.
pub async fn load(db: &mut PgConnection, team: TeamId) -> Result<(Quota, Quota)> {
    let row = sqlx::query!(
        r#"select (select quota from teams where id = $1) as "quota!", coalesce(sum(sessions), 0)::bigint as "sessions!",
                  coalesce(sum(cpus), 0)::bigint as "cpus!", coalesce(sum(memory_mib), 0)::bigint as "memory!",
                  (coalesce(sum(disk_mib), 0) + (select coalesce(sum(size_mib), 0) from volumes where team_id = $1))::bigint as "disk!"
           from usage where team_id = $1"#,
        team.0
    )
    .fetch_one(db)
    .await?;
    Ok((
        serde_json::from_value(row.quota)?,
        amount(row.sessions as u32, resources(row.cpus, row.memory, row.disk)),
    ))
}

pub fn amount(sessions: u32, size: Resources) -> Quota {
    Quota {
        sessions: Some(sessions),
        cpus: Some(size.cpus),
        memory_mib: Some(size.memory),
        disk_mib: Some(size.disk),
        monthly_spend_usd: None,
    }
}

/// Fails if the team's quota has no room for `more`. Call this under the placement lock, which keeps two
/// requests from both taking the last room.
pub async fn check(
    tx: &mut PgConnection,
    team: TeamId,
    sessions: u32,
    more: Resources,
) -> Result<()> {
    let (quota, used) = load(tx, team).await?;
    fits(quota, used, amount(sessions, more))
}

/// Whether a session of this size could ever be made.
pub async fn check_size(db: &PgPool, team: TeamId, size: Resources) -> Result<()> {
    fits(load(&mut *db.acquire().await?, team).await?.0, Quota::default(), amount(1, size))
}

/// Fails if the team has spent its monthly cap.
pub async fn require_money_left(db: &mut PgConnection, team: TeamId) -> Result<()> {
    let Some(cap) = load(db, team).await?.0.monthly_spend_usd else {
        return Ok(());
    };
    match trail::spend::this_month(db, team).await? < cap {
        true => Ok(()),
        false => Err(QuotaError::CapSpent { cap: paddock_text::money(cap) }.into()),
    }
}

/// A team that is over one limit can still do what takes none of the limited resource.
pub fn fits(quota: Quota, used: Quota, more: Quota) -> Result<()> {
    for (((what, limit), (_, used)), (_, more)) in
        quota.amounts().into_iter().zip(used.amounts()).zip(more.amounts())
    {
        let (used, _) = used.unwrap_or_default();
        let (more, asked) = more.unwrap_or_default();
        if let Some((_, limit)) =
            limit.filter(|(limit, _)| more > 0 && used.saturating_add(more) > *limit)
        {
            return Err(QuotaError::Exceeded {
                what: what.to_string(),
                limit: limit.to_string(),
                asked: asked.to_string(),
            }
            .into());
        }
    }
    Ok(())
}

pub fn etag(quota: &Quota) -> ETag {
    let limits = quota.amounts().map(|(_, limit)| limit.map(|(count, _)| count.to_string()));
    let cap = quota.monthly_spend_usd.map(|usd| format!("-{usd}")).unwrap_or_default();
    ETag::new(limits.map(Option::unwrap_or_default).join("-") + &cap)
}

/// Sets a team's quota. Running sessions stay, even if the team is now over the quota.
pub async fn set(
    db: &PgPool,
    user: &User,
    team: TeamId,
    quota: Quota,
    precondition: &Precondition,
) -> Result<()> {
    if quota.monthly_spend_usd.is_some_and(|usd| !(0.0..=1e9).contains(&usd)) {
        return Err(Error::invalid("a monthly cap goes from $0 to $1,000,000,000"));
    }
    let json = serde_json::to_value(quota)?;
    let mut tx = db.begin().await?;
    let former =
        sqlx::query_scalar!("select quota from teams where id = $1 for no key update", team.0);
    let former = serde_json::from_value(former.fetch_one(&mut *tx).await?)?;
    precondition.check("the team's quota", Some(etag(&former)))?;
    teams::save_quota(&mut tx, team, quota).await?;
    trail::administration(
        &mut tx,
        Some(team),
        Action::new(&user.name, "team.quota", Some(json.to_string())),
    )
    .await?;
    Ok(tx.commit().await?)
}

/// A team's members, its quota, and what it uses of the quota.
pub async fn describe_team(db: &PgPool, user: &User, name: &str) -> Result<TeamDetails> {
    let id = teams::find(db, user, name, authorization::Action::View).await?;
    let (quota, used) = load(&mut *db.acquire().await?, id).await?;
    let used = Quota { monthly_spend_usd: Some(trail::spend::this_month(db, id).await?), ..used };
    Ok(TeamDetails {
        id,
        name: name.to_owned(),
        quota,
        used,
        lifetimes: lifetimes::load(db, id).await?,
        members: members::list(db, id).await?,
    })
}
