//! A team's secrets. A value comes in through [`set`], and leaves only in [`values`], for a host. The key of a
//! secret that has an issuer never leaves: its [`tokens`] do.
//!
//! A secret is the team's or personal. To its owner, a personal secret hides the team's secret of the same name. No
//! other person finds a personal secret by name.

mod declaration;
pub mod env;
pub mod forges;
mod issuers;
pub mod model_keys;
pub mod tokens;

use std::collections::BTreeSet;

use paddock_protocol::{
    Name, TeamId, UserId,
    api::{Issuer, Secret, SetSecret, User},
    event,
    policy::Repo,
    secret::{Binding, Renewal, SecretValues},
};
use sha2::{Digest, Sha256};
use sqlx::{PgConnection, PgExecutor, PgPool};
use uuid::Uuid;

pub use self::declaration::variables;
use super::{
    amendment::{self, Amendment},
    ownership::{self, Existing},
};
use crate::{
    error::{Error, Result, SecretError},
    identity::{
        authorization::Action,
        principal::{Principal, SYSTEM},
        users,
    },
    platform::{
        app::App,
        precondition::{ETag, Precondition},
        vault::Keyring,
    },
    trail,
};

pub struct StoredSecret {
    pub id: Uuid,
    pub secret: Secret,
    owner: UserId,
    pub version: Uuid,
    prefix: String,
    /// The user for whom the secret was listed may grant it.
    pub is_grantable: bool,
}

impl StoredSecret {
    pub fn etag(&self) -> ETag {
        ETag::new(self.version)
    }

    pub fn require_grantable(&self) -> Result<()> {
        match self.is_grantable {
            true => Ok(()),
            false => Err(SecretError::NotGrantable {
                name: self.secret.name.clone(),
                who: paddock_text::grantors(&self.secret),
            }
            .into()),
        }
    }

    pub fn goes_to(&self, url: &str) -> bool {
        let place = url::Url::parse(url)
            .ok()
            .and_then(|url| Some((url.host_str()?.parse().ok()?, url.port_or_known_default()?)));
        place.is_some_and(|(destination, port)| {
            self.secret.to.iter().any(|rule| rule.allows(&destination, port))
        })
    }

    /// The placeholder depends on the secret and on the session's `lineage`, and not on the value.
    /// `repositories` are those that the secret may be used for, the most important first.
    pub fn bind<'a>(self, lineage: Uuid, repositories: impl Iterator<Item = &'a Repo>) -> Binding {
        let unique = Sha256::new().chain_update(lineage).chain_update(self.id).finalize();
        let placeholder = format!("{}{}{}", self.prefix, Binding::MARK, hex::encode(&unique[..12]));
        let Secret { name, to, env, place, issuer, .. } = self.secret;
        let renewal = issuer.map(|issuer| match issuer {
            Issuer::GithubApp { .. } => Renewal {
                repositories: issuers::narrowed_to(&to, repositories),
                ..Renewal::default()
            },
            Issuer::Oauth { .. } => Renewal::default(),
        });
        Binding { name, version: self.version, placeholder, to, place, env, renewal }
    }
}

pub fn missing(name: &Name) -> Error {
    SecretError::NotFound { name: name.to_string() }.into()
}

/// All of a team's secrets, every personal one too.
pub async fn list(db: impl PgExecutor<'_>, team: TeamId) -> Result<Vec<StoredSecret>> {
    list_judged_for(db, team, SYSTEM).await
}

/// The secrets that names mean to this user.
pub async fn list_for(
    db: impl PgExecutor<'_>,
    team: TeamId,
    user: UserId,
) -> Result<Vec<StoredSecret>> {
    let mut found = list_judged_for(db, team, user).await?;
    found.retain(|it| !it.secret.personal || it.owner == user);
    found.dedup_by(|next, kept| next.secret.name == kept.secret.name);
    Ok(found)
}

/// By name, and a personal secret before the team's.
async fn list_judged_for(
    db: impl PgExecutor<'_>,
    team: TeamId,
    user: UserId,
) -> Result<Vec<StoredSecret>> {
    let rows = sqlx::query!(
        r#"select s.id, s.name, owner_id, version, prefix, destinations, env, place, updated_at, is_personal, issuer,
                  (select failure from secret_tokens where secret_version = s.version and failure is not null
                   and renew_at > now() - interval '1 day' order by renew_at desc limit 1) as renewal_error,
                  (select name from users where id = owner_id) as "creator!",
                  case when grantors is not null then array(
                      select name from users where id = any(grantors) and removed_at is null order by name) end as grantors,
                  case when is_personal then owner_id = $2
                       else grantors is null or $2 = any(grantors || $3::uuid) or (select admin from users where id = $2)
                           or exists (select from memberships where (team_id, user_id, role) = ($1, $2, 'owner'))
                  end as "is_grantable!"
           from secrets s where team_id = $1 order by s.name, is_personal desc"#,
        team.0,
        user.0,
        SYSTEM.0,
    );
    let stored = rows.fetch_all(db).await?.into_iter().map(|row| {
        let to = serde_json::from_value(row.destinations)?;
        let place = serde_json::from_value(row.place)?;
        let secret = Secret {
            name: row.name,
            to,
            env: row.env,
            place,
            updated_at: row.updated_at,
            creator: row.creator,
            personal: row.is_personal,
            grantors: row.grantors,
            issuer: row.issuer.map(serde_json::from_value).transpose()?,
            renewal_error: row.renewal_error,
        };
        Ok(StoredSecret {
            id: row.id,
            secret,
            owner: row.owner_id.into(),
            version: row.version,
            prefix: row.prefix,
            is_grantable: row.is_grantable,
        })
    });
    let mut stored = stored.collect::<Result<Vec<_>>>()?;
    model_keys::add_newer_variables(stored.iter_mut().map(|it| &mut it.secret).collect());
    Ok(stored)
}

pub async fn find(
    db: impl PgExecutor<'_>,
    team: TeamId,
    user: UserId,
    name: &Name,
    personal: Option<bool>,
) -> Result<StoredSecret> {
    find_either(db, team, user, name, personal).await?.ok_or_else(|| missing(name))
}

/// With `personal`, finds only the user's own secret or only the team's.
async fn find_either(
    db: impl PgExecutor<'_>,
    team: TeamId,
    user: UserId,
    name: &Name,
    personal: Option<bool>,
) -> Result<Option<StoredSecret>> {
    let mut all = list_judged_for(db, team, user).await?.into_iter();
    Ok(all.find(|it| {
        it.secret.name == name.as_str()
            && (!it.secret.personal || it.owner == user)
            && personal.is_none_or(|wanted| wanted == it.secret.personal)
    }))
}

/// Returns the secret, if it exists. Fails unless the user may replace the secret.
async fn find_replaceable(
    tx: &mut PgConnection,
    user: &User,
    team: TeamId,
    name: &Name,
    personal: Option<bool>,
    precondition: &Precondition,
) -> Result<Option<StoredSecret>> {
    let found = find_either(tx, team, user.id, name, personal).await?;
    let existing = found.as_ref().map(|stored| Existing {
        etag: stored.etag(),
        control: Action::Control { team, owner: stored.owner },
    });
    let principal = Principal::Person(user.clone());
    let subject = format!("the secret {name}");
    ownership::require_replaceable(&principal, &subject, existing, precondition, || missing(name))?;
    Ok(found)
}

/// Creates or replaces a secret. A secret's destinations change only together with its value, so nobody can
/// send a secret somewhere new without knowing the value.
pub async fn set(
    app: &App,
    user: &User,
    team: TeamId,
    name: &Name,
    request: SetSecret,
    precondition: &Precondition,
) -> Result<(StoredSecret, Amendment)> {
    let mut tx = app.db.begin().await?;
    amendment::lock_team(&mut tx, team).await?;
    let old = find_replaceable(&mut tx, user, team, name, request.personal, precondition).await?;
    let is_personal =
        request.personal.unwrap_or(old.as_ref().is_some_and(|old| old.secret.personal));
    let version = Uuid::now_v7();
    let id = old.as_ref().map_or(version, |old| old.id);
    let (secret, value) =
        declaration::complete(name, request, old.map(|old| old.secret)).map_err(Error::invalid)?;
    let sealed = app
        .vault
        .keyring()
        .and_then(|ring| ring.seal(team, name.as_str(), &value))
        .map_err(Error::internal)?;
    sqlx::query!(
        "insert into secrets (id, team_id, owner_id, name, version, sealed, prefix, destinations, env, place, is_personal, issuer)
         values ($10, $2, $3, $4, $1, $5, $6, $7, $8, $9, $11, $12)
         on conflict (id) do update
         set version = $1, sealed = $5, destinations = $7, env = $8, place = $9, issuer = $12, updated_at = now()",
        version, team.0,
        user.id.0,
        name.as_str(),
        sealed,
                declaration::prefix_of(&secret, &value),
        serde_json::to_value(&secret.to)?,
        &secret.env,
        serde_json::to_value(&secret.place)?, id,         is_personal,
        secret.issuer.as_ref().map(serde_json::to_value).transpose()?,
    )
    .execute(&mut *tx)
    .await?;
    tokens::forget(&mut tx, Some(id)).await?;
    let to: Vec<String> = secret.to.iter().map(ToString::to_string).collect();
    let action = event::Action::new(
        &user.name,
        "secret.set",
        Some(format!(
            "{name}, to {} in {}{}",
            to.join(" "),
            secret.place,
            if is_personal { ", personal" } else { "" }
        )),
    );
    let saved = find_either(&mut *tx, team, user.id, name, Some(is_personal))
        .await?
        .ok_or_else(|| missing(name))?;
    Ok((saved, Amendment { tx, team: Some(team), action }))
}

pub async fn delete(
    db: &PgPool,
    user: &User,
    team: TeamId,
    name: &Name,
    personal: Option<bool>,
    precondition: &Precondition,
) -> Result<Amendment> {
    let mut tx = db.begin().await?;
    amendment::lock_team(&mut tx, team).await?;
    let stored = find_replaceable(&mut tx, user, team, name, personal, precondition).await?;
    let stored = stored.ok_or_else(|| missing(name))?;
    sqlx::query!("delete from secrets where id = $1", stored.id).execute(&mut *tx).await?;
    let action = event::Action::new(&user.name, "secret.delete", Some(name.to_string()));
    Ok(Amendment { tx, team: Some(team), action })
}

/// Deletes a user's personal secrets in the teams that the user is no longer in. `None` if there are no such secrets.
pub async fn delete_left_behind(
    db: &PgPool,
    actor: &str,
    user: &User,
) -> Result<Option<Amendment>> {
    if user.admin {
        return Ok(None);
    }
    let mut tx = db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    let deleted = sqlx::query_scalar!(
        "delete from secrets s where is_personal and owner_id = $1
           and not exists (select from memberships where (team_id, user_id) = (s.team_id, $1))
         returning name",
        user.id.0,
    );
    let deleted = deleted.fetch_all(&mut *tx).await?;
    let detail = format!("{}, which {} has left behind", deleted.join(" "), user.name);
    let action = event::Action::new(actor, "secret.delete", Some(detail));
    Ok((!deleted.is_empty()).then_some(Amendment { tx, team: None, action }))
}

/// Limits who may grant one of the team's secrets. The sessions that hold the secret keep it.
pub async fn set_grantors(
    db: &PgPool,
    owner: &User,
    team: TeamId,
    name: &Name,
    grantors: Option<Vec<Name>>,
) -> Result<Secret> {
    let mut ids = Vec::new();
    for grantor in grantors.iter().flatten() {
        ids.push(users::find(db, grantor).await?.0);
    }
    let mut tx = db.begin().await?;
    amendment::lock_team(&mut tx, team).await?;
    sqlx::query!(
        "update secrets set grantors = $3 where team_id = $1 and name = $2 and not is_personal",
        team.0,
        name.as_str(),
        grantors.is_some().then_some(&ids[..]),
    )
    .execute(&mut *tx)
    .await?;
    let saved = find_either(&mut *tx, team, owner.id, name, Some(false))
        .await?
        .ok_or_else(|| missing(name))?
        .secret;
    let action = event::Action::new(
        &owner.name,
        "secret.limit",
        Some(format!("{name}, to {}", paddock_text::grantors(&saved))),
    );
    trail::administration(&mut tx, Some(team), action).await?;
    tx.commit().await?;
    Ok(saved)
}

/// The secrets that these names mean to `grantor`, who must be allowed to grant each.
pub async fn ids(
    tx: &mut PgConnection,
    team: TeamId,
    grantor: UserId,
    names: &[Name],
) -> Result<Vec<Uuid>> {
    let all = if names.is_empty() { Vec::new() } else { list_for(tx, team, grantor).await? };
    let id = |name: &Name| {
        let found = all
            .iter()
            .find(|stored| stored.secret.name == name.as_str())
            .ok_or_else(|| missing(name))?;
        found.require_grantable().map(|()| found.id)
    };
    names.iter().map(id).collect()
}

/// For whoever is about to put another person's grants to a use of their own, as by a fork.
pub async fn require_grantable(
    db: impl PgExecutor<'_>,
    team: TeamId,
    user: UserId,
    ids: &BTreeSet<Uuid>,
) -> Result<()> {
    let all = list_judged_for(db, team, user).await?;
    all.iter().filter(|it| ids.contains(&it.id)).try_for_each(StoredSecret::require_grantable)
}

pub async fn any_personal(db: impl PgExecutor<'_>, ids: &BTreeSet<Uuid>) -> Result<bool> {
    let found = sqlx::query_scalar!(
        "select id from secrets where is_personal and id = any($1) limit 1",
        &Vec::from_iter(ids.iter().copied())
    );
    Ok(!ids.is_empty() && found.fetch_optional(db).await?.is_some())
}

/// Decrypts the values of `bindings`. A secret that cannot be opened is left out, and requests that use
/// that secret are refused with a reason.
pub async fn values(app: &App, bindings: &[Binding]) -> Result<SecretValues> {
    if bindings.is_empty() {
        return Ok(SecretValues::new());
    }
    let versions: Vec<Uuid> = bindings.iter().map(|binding| binding.version).collect();
    let rows = sqlx::query!(
        "select version, team_id, name, sealed from secrets where version = any($1) and issuer is null",
        &versions
    );
    let opened = rows.fetch_all(&app.db).await?.into_iter().filter_map(|row| {
        let value = app
            .vault
            .keyring()
            .and_then(|ring| ring.unseal(row.team_id.into(), &row.name, &row.sealed));
        Some((row.version, value.inspect_err(|error| tracing::error!("{error:#}")).ok()?))
    });
    let mut values: SecretValues = opened.collect();
    if bindings.iter().any(|binding| binding.renewal.is_some()) {
        values.extend(tokens::values(app, &versions).await?);
    }
    Ok(values)
}

/// Encrypts every secret under the newest key, and returns how many secrets there are.
pub async fn reseal_all(tx: &mut PgConnection, ring: &Keyring) -> Result<usize> {
    let rows =
        sqlx::query!("select id, team_id, name, sealed from secrets").fetch_all(&mut *tx).await?;
    for row in &rows {
        let team = row.team_id.into();
        let name = &row.name;
        let sealed =
            ring.unseal(team, name, &row.sealed).and_then(|value| ring.seal(team, name, &value));
        let sealed =
            sealed.map_err(|error| Error::from(SecretError::CannotReseal(error.to_string())))?;
        sqlx::query!("update secrets set sealed = $2 where id = $1", row.id, sealed)
            .execute(&mut *tx)
            .await?;
    }
    tokens::forget(tx, None).await?;
    Ok(rows.len())
}
