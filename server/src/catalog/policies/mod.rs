//! Named policies. Every version is kept, and sessions follow the newest version.

pub mod presets;

use chrono::{DateTime, Utc};
use paddock_protocol::{
    Name, TeamId,
    api::{NamedPolicy, User},
    event,
    policy::Policy,
};
use paddock_text::config;
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{
    amendment::{self, Amendment},
    ownership::{self, Existing},
};
use crate::{
    error::{Error, PolicyError, Result},
    identity::{authorization::Action, principal::Principal},
    platform::precondition::{ETag, Precondition},
    trail,
};

fn missing(name: &str) -> Error {
    PolicyError::NotFound { name: name.to_string() }.into()
}

pub fn etag(policy: &NamedPolicy) -> ETag {
    version_etag(policy.version, policy.created_at)
}

/// The time tells apart two policies that had the same name one after the other.
fn version_etag(version: i64, created_at: DateTime<Utc>) -> ETag {
    ETag::new(format!("{version}-{}", created_at.timestamp_micros()))
}

/// The ETag of a team's choice of default or ceiling: the chosen policy's name, or empty for none.
pub fn choice_etag(name: Option<&str>) -> ETag {
    ETag::new(name.unwrap_or_default())
}

/// The newest version of each policy, or with a `name` every version of that policy, newest first.
pub async fn list(db: &PgPool, team: TeamId, name: Option<&Name>) -> Result<Vec<NamedPolicy>> {
    let found = sqlx::query_as!(
        NamedPolicy,
        r#"select p.name, v.version, p.is_default as "default", p.is_ceiling as ceiling, v.source, u.name as author, v.created_at
           from policies p join policy_versions v on v.policy_id = p.id join users u on u.id = v.author_id
           where p.team_id = $1 and (p.name = $2 or ($2 is null and v.version = p.version))
           order by p.name, v.version desc limit 1000"#,
        team.0,
        name.map(Name::as_str),
    );
    match (found.fetch_all(db).await?, name) {
        (found, Some(name)) if found.is_empty() => Err(missing(name.as_str())),
        (found, _) => Ok(found),
    }
}

pub async fn current(tx: &mut PgConnection, team: TeamId, name: &str) -> Result<Policy> {
    let policy = sqlx::query_scalar!(
        "select v.policy from policies p join policy_versions v on (v.policy_id, v.version) = (p.id, p.version)
         where p.team_id = $1 and p.name = $2",
        team.0,
        name
    );
    Ok(serde_json::from_value(policy.fetch_optional(tx).await?.ok_or_else(|| missing(name))?)?)
}

/// The team's ceiling policy, with the destinations of its presets.
pub async fn ceiling(tx: &mut PgConnection, team: TeamId) -> Result<Option<Policy>> {
    match sqlx::query_scalar!("select name from policies where team_id = $1 and is_ceiling", team.0)
        .fetch_optional(&mut *tx)
        .await?
    {
        Some(name) => with_presets(current(tx, team, &name).await?, tx).await.map(Some),
        None => Ok(None),
    }
}

async fn with_presets(mut policy: Policy, tx: &mut PgConnection) -> Result<Policy> {
    policy.grants.presets = presets::expand(tx, &policy.presets).await?;
    Ok(policy)
}

pub async fn set_ceiling(
    db: &PgPool,
    user: &User,
    team: TeamId,
    name: Option<&Name>,
    precondition: &Precondition,
) -> Result<Amendment> {
    let mut tx = db.begin().await?;
    amendment::lock_team(&mut tx, team).await?;
    let unset = sqlx::query_scalar!(
        "update policies set is_ceiling = false where team_id = $1 and is_ceiling returning name",
        team.0
    );
    let former = unset.fetch_optional(&mut *tx).await?;
    precondition.check("the team's choice of ceiling", Some(choice_etag(former.as_deref())))?;
    if let Some(name) = name {
        let set = sqlx::query!(
            "update policies set is_ceiling = true where team_id = $1 and name = $2 returning id",
            team.0,
            name.as_str()
        );
        set.fetch_optional(&mut *tx).await?.ok_or_else(|| missing(name.as_str()))?;
    }
    let action = event::Action::new(&user.name, "policy.ceiling", name.map(Name::to_string));
    Ok(Amendment { tx, team: Some(team), action })
}

/// Says whether the policy exists, and fails unless the user may replace the policy. Only team owners may
/// replace the default and the ceiling.
async fn check_control(
    tx: &mut PgConnection,
    user: &User,
    team: TeamId,
    name: &Name,
    precondition: &Precondition,
) -> Result<bool> {
    let row = sqlx::query!(
        "select p.owner_id, p.is_default, p.is_ceiling, v.version, v.created_at
         from policies p join policy_versions v on (v.policy_id, v.version) = (p.id, p.version)
         where p.team_id = $1 and p.name = $2",
        team.0,
        name.as_str()
    );
    let row = row.fetch_optional(tx).await?;
    let existing = row.as_ref().map(|row| Existing {
        etag: version_etag(row.version, row.created_at),
        control: match row.is_default || row.is_ceiling {
            true => Action::Manage(team),
            false => Action::Control { team, owner: row.owner_id.into() },
        },
    });
    let principal = Principal::Person(user.clone());
    let subject = format!("the policy {name}");
    ownership::require_replaceable(&principal, &subject, existing, precondition, || {
        missing(name.as_str())
    })?;
    Ok(row.is_some())
}

/// The text of one version.
pub async fn source(db: &PgPool, team: TeamId, name: &Name, version: i64) -> Result<String> {
    let source = sqlx::query_scalar!(
        r#"select v.source as "source?" from policies p left join policy_versions v on (v.policy_id, v.version) = (p.id, $3)
           where p.team_id = $1 and p.name = $2"#,
        team.0,
        name.as_str(),
        version,
    );
    source.fetch_optional(db).await?.ok_or_else(|| missing(name.as_str()))?.ok_or_else(|| {
        Error::from(PolicyError::VersionNotFound {
            name: name.to_string(),
            version: version.to_string(),
        })
    })
}

/// Saves a new version of a policy, and returns that version.
pub async fn set(
    db: &PgPool,
    user: &User,
    team: TeamId,
    name: &Name,
    source: &str,
    precondition: &Precondition,
) -> Result<(NamedPolicy, Amendment)> {
    let policy: Policy =
        config::parse(source.as_bytes()).map_err(|error| Error::invalid(error.to_string()))?;
    policy.check().map_err(Error::invalid)?;
    let json = serde_json::to_value(&policy)?;
    let mut tx = db.begin().await?;
    amendment::lock_team(&mut tx, team).await?;
    check_control(&mut tx, user, team, name, precondition).await?;
    let granted = with_presets(policy, &mut tx).await?;
    let mut passed = granted.passthrough.iter();
    passed.try_for_each(|rule| granted.check_passthrough(rule)).map_err(Error::invalid)?;
    let row = sqlx::query!(
        r#"with policy as (
             insert into policies (id, team_id, owner_id, name, version) values ($1, $2, $3, $4, 1)
             on conflict (team_id, name) do update set version = policies.version + 1 returning *
           ), saved as (
             insert into policy_versions select id, version, $5, $6, $3 from policy returning created_at
           )
           select version as "version!", is_default as "default!", is_ceiling as "ceiling!", created_at as "created_at!"
           from policy, saved"#,
        Uuid::now_v7(),
        team.0,
        user.id.0,
        name.as_str(),
        source,
        json,
    )
    .fetch_one(&mut *tx)
    .await?;
    let saved = NamedPolicy {
        name: name.to_string(),
        version: row.version,
        default: row.default,
        ceiling: row.ceiling,
        source: source.to_owned(),
        author: user.name.clone(),
        created_at: row.created_at,
    };
    let detail = format!("{name}, version {}", saved.version);
    let action = event::Action::new(&user.name, "policy.set", Some(detail));
    Ok((saved, Amendment { tx, team: Some(team), action }))
}

/// Chooses the policy of new sessions. Existing sessions keep the policy that they have.
pub async fn set_default(
    db: &PgPool,
    user: &User,
    team: TeamId,
    name: Option<&Name>,
    precondition: &Precondition,
) -> Result<()> {
    let mut tx = db.begin().await?;
    amendment::lock_team(&mut tx, team).await?;
    let unset = sqlx::query_scalar!(
        "update policies set is_default = false where team_id = $1 and is_default returning name",
        team.0
    );
    let former = unset.fetch_optional(&mut *tx).await?;
    precondition.check("the team's choice of default", Some(choice_etag(former.as_deref())))?;
    if let Some(name) = name {
        let set = sqlx::query!(
            "update policies set is_default = true where team_id = $1 and name = $2",
            team.0,
            name.as_str()
        );
        if set.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(missing(name.as_str()));
        }
    }
    let action = event::Action::new(&user.name, "policy.default", name.map(Name::to_string));
    trail::administration(&mut tx, Some(team), action).await?;
    Ok(tx.commit().await?)
}

pub async fn delete(
    db: &PgPool,
    user: &User,
    team: TeamId,
    name: &Name,
    precondition: &Precondition,
) -> Result<()> {
    let mut tx = db.begin().await?;
    amendment::lock_team(&mut tx, team).await?;
    if !check_control(&mut tx, user, team, name, precondition).await? {
        return Err(missing(name.as_str()));
    }
    let follower = sqlx::query_scalar!(
        "select name from sessions join session_access on session_id = id
         where team_id = $1 and goal <> 'deleted' and access ->> 'named' = $2 limit 1",
        team.0,
        name.as_str()
    );
    if let Some(session) = follower.fetch_optional(&mut *tx).await? {
        return Err(
            PolicyError::Followed { session: session.to_string(), name: name.to_string() }.into()
        );
    }
    let deleted = sqlx::query_scalar!(
        "delete from policies where team_id = $1 and name = $2 returning is_ceiling",
        team.0,
        name.as_str()
    );
    if deleted.fetch_one(&mut *tx).await? {
        return Err(PolicyError::IsCeiling { name: name.to_string() }.into());
    }
    trail::administration(
        &mut tx,
        Some(team),
        event::Action::new(&user.name, "policy.delete", Some(name.to_string())),
    )
    .await?;
    Ok(tx.commit().await?)
}
