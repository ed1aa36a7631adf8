//! A team's secrets. A value comes in through [`set`], and leaves only in [`values`], for a host.

mod declaration;
pub mod env;
pub mod forges;
pub mod model_keys;

use paddock_protocol::{
    Name, TeamId, UserId,
    api::{Secret, SetSecret, User},
    event,
    secret::{Binding, SecretValues},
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
    identity::{authorization::Action, principal::Principal},
    platform::{
        app::App,
        precondition::{ETag, Precondition},
        vault::Keyring,
    },
};

pub struct StoredSecret {
    pub id: Uuid,
    pub secret: Secret,
    owner: UserId,
    pub version: Uuid,
    prefix: String,
}

impl StoredSecret {
    pub fn etag(&self) -> ETag {
        ETag::new(self.version)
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
    pub fn bind(self, lineage: Uuid) -> Binding {
        let unique = Sha256::new().chain_update(lineage).chain_update(self.id).finalize();
        let placeholder = format!("{}{}{}", self.prefix, Binding::MARK, hex::encode(&unique[..12]));
        let Secret { name, to, env, place, .. } = self.secret;
        Binding { name, version: self.version, placeholder, to, place, env }
    }
}

pub fn missing(name: &Name) -> Error {
    SecretError::NotFound { name: name.to_string() }.into()
}

pub async fn list(db: impl PgExecutor<'_>, team: TeamId) -> Result<Vec<StoredSecret>> {
    let rows = sqlx::query!(
        "select id, name, owner_id, version, prefix, destinations, env, place, updated_at from secrets
         where team_id = $1 order by name",
        team.0
    );
    let stored = rows.fetch_all(db).await?.into_iter().map(|row| {
        let to = serde_json::from_value(row.destinations)?;
        let place = serde_json::from_value(row.place)?;
        let secret = Secret { name: row.name, to, env: row.env, place, updated_at: row.updated_at };
        Ok(StoredSecret {
            id: row.id,
            secret,
            owner: row.owner_id.into(),
            version: row.version,
            prefix: row.prefix,
        })
    });
    let mut stored = stored.collect::<Result<Vec<_>>>()?;
    model_keys::add_newer_variables(stored.iter_mut().map(|it| &mut it.secret).collect());
    Ok(stored)
}

pub async fn find(db: impl PgExecutor<'_>, team: TeamId, name: &Name) -> Result<StoredSecret> {
    list(db, team)
        .await?
        .into_iter()
        .find(|stored| stored.secret.name == name.as_str())
        .ok_or_else(|| missing(name))
}

/// Returns the secret, if it exists. Fails unless the user may replace the secret.
async fn find_replaceable(
    tx: &mut PgConnection,
    user: &User,
    team: TeamId,
    name: &Name,
    precondition: &Precondition,
) -> Result<Option<StoredSecret>> {
    let found = list(tx, team).await?.into_iter().find(|it| it.secret.name == name.as_str());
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
    amendment::lock_exclusive(&mut tx).await?;
    let old =
        find_replaceable(&mut tx, user, team, name, precondition).await?.map(|old| old.secret);
    let (secret, value) = declaration::complete(name, request, old).map_err(Error::invalid)?;
    let sealed = app
        .vault
        .keyring()
        .and_then(|ring| ring.seal(team, name.as_str(), &value))
        .map_err(Error::internal)?;
    sqlx::query!(
        "insert into secrets (id, team_id, owner_id, name, version, sealed, prefix, destinations, env, place)
         values ($1, $2, $3, $4, $1, $5, $6, $7, $8, $9)
         on conflict (team_id, name) do update
         set version = $1, sealed = $5, destinations = $7, env = $8, place = $9, updated_at = now()",
        Uuid::now_v7(),
        team.0,
        user.id.0,
        name.as_str(),
        sealed,
        declaration::prefix_of(&value),
        serde_json::to_value(&secret.to)?,
        &secret.env,
        serde_json::to_value(&secret.place)?,
    )
    .execute(&mut *tx)
    .await?;
    let to: Vec<String> = secret.to.iter().map(ToString::to_string).collect();
    let action = event::Action::new(
        &user.name,
        "secret.set",
        Some(format!("{name}, to {} in {}", to.join(" "), secret.place)),
    );
    let saved = find(&mut *tx, team, name).await?;
    Ok((saved, Amendment { tx, team: Some(team), action }))
}

pub async fn delete(
    db: &PgPool,
    user: &User,
    team: TeamId,
    name: &Name,
    precondition: &Precondition,
) -> Result<Amendment> {
    let mut tx = db.begin().await?;
    amendment::lock_exclusive(&mut tx).await?;
    let stored = find_replaceable(&mut tx, user, team, name, precondition).await?;
    let stored = stored.ok_or_else(|| missing(name))?;
    sqlx::query!("delete from secrets where id = $1", stored.id).execute(&mut *tx).await?;
    let action = event::Action::new(&user.name, "secret.delete", Some(name.to_string()));
    Ok(Amendment { tx, team: Some(team), action })
}

pub async fn ids(tx: &mut PgConnection, team: TeamId, names: &[Name]) -> Result<Vec<Uuid>> {
    let all = if names.is_empty() { Vec::new() } else { list(tx, team).await? };
    let id = |name: &Name| {
        all.iter()
            .find(|stored| stored.secret.name == name.as_str())
            .map(|stored| stored.id)
            .ok_or_else(|| missing(name))
    };
    names.iter().map(id).collect()
}

/// Decrypts the values of `bindings`. A secret that cannot be opened is left out, and requests that use
/// that secret are refused with a reason.
pub async fn values(app: &App, bindings: &[Binding]) -> Result<SecretValues> {
    if bindings.is_empty() {
        return Ok(SecretValues::new());
    }
    let versions: Vec<Uuid> = bindings.iter().map(|binding| binding.version).collect();
    let rows = sqlx::query!(
        "select version, team_id, name, sealed from secrets where version = any($1)",
        &versions
    );
    let opened = rows.fetch_all(&app.db).await?.into_iter().filter_map(|row| {
        let value = app
            .vault
            .keyring()
            .and_then(|ring| ring.unseal(row.team_id.into(), &row.name, &row.sealed));
        Some((row.version, value.inspect_err(|error| tracing::error!("{error:#}")).ok()?))
    });
    Ok(opened.collect())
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
    Ok(rows.len())
}
