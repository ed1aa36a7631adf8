//! The `secret_tokens` table: the short-lived tokens of the secrets that have an issuer.
//!
//! A token is renewed when half of its life has passed, which leaves the other half for further tries, and for a
//! server that is away.

use chrono::TimeDelta;
use paddock_protocol::{
    TeamId,
    api::Issuer,
    secret::{Binding, Renewal, SecretValue, SecretValues},
};
use serde_json::json;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{StoredSecret, issuers};
use crate::{
    error::{Error, Result, SecretError},
    platform::{
        app::App,
        changes::{Change, announce},
        clock,
        outbound::Guard,
    },
};

/// Among a row's repositories, marks a token that only the server uses. No repository has such a name.
const FOR_SERVER: &str = "(server)";
const SHORTEST_RETRY: TimeDelta = TimeDelta::seconds(2);
const LONGEST_RETRY: TimeDelta = TimeDelta::seconds(15);

/// No secret can have such a name, so a token never opens as a key.
fn sealed_name(secret: &str) -> String {
    format!("token/{secret}")
}

fn repositories(binding: &Binding) -> &[String] {
    binding.renewal.as_ref().map_or(&[], |renewal| &renewal.repositories)
}

/// Points a binding at its secret's present token, as a host needs the binding. Returns whether a renewal is due.
async fn attach(app: &App, binding: &mut Binding) -> Result<bool> {
    let Some(renewal) = &mut binding.renewal else { return Ok(false) };
    let row = sqlx::query!(
        r#"select version, expires_at, failure, renew_at <= now() as "is_due!" from secret_tokens
           where secret_version = $1 and repositories = $2"#,
        binding.version,
        json!(renewal.repositories),
    );
    let Some(row) = row.fetch_optional(&app.db).await? else { return Ok(true) };
    binding.version = row.version.unwrap_or(binding.version);
    // A session that wakes must wait for the next try, and not be refused for an old one.
    let failure = row.failure.filter(|_| !row.is_due);
    *renewal = Renewal { expires_at: row.expires_at, failure, ..renewal.clone() };
    Ok(row.is_due)
}

/// For an intent. A token that is missing or due follows in a later intent, since an issuer may be slow.
pub async fn attach_all(app: &App, bindings: &mut [Binding]) -> Result<()> {
    for binding in bindings {
        if attach(app, binding).await? {
            announce(&mut *app.db.acquire().await?, Change::Tokens).await?;
        }
    }
    Ok(())
}

/// For the server's own use of a secret: the binding of a token with at least half of its life left. That token is
/// kept apart from the sessions' tokens, whose renewal must be passed on to hosts.
pub async fn refreshed(app: &App, mut binding: Binding) -> Result<Binding> {
    if let Some(renewal) = &mut binding.renewal {
        renewal.repositories.push(FOR_SERVER.to_owned());
    }
    let mut attached = binding.clone();
    let is_due = attach(app, &mut attached).await?;
    if is_due || attached.renewal.as_ref().is_some_and(|it| it.failure.is_some()) {
        renew(app, &binding).await?;
        return attach(app, &mut binding).await.map(|_| binding);
    }
    Ok(attached)
}

/// A secret's long-lived key.
struct Key {
    id: Uuid,
    team: TeamId,
    name: String,
    issuer: Issuer,
    value: SecretValue,
}

/// `None` if the secret has no issuer, or has just been replaced or deleted.
async fn load_key(app: &App, version: Uuid) -> Result<Option<Key>> {
    let secret = sqlx::query!(
        r#"select id, team_id, name, sealed, issuer as "issuer!" from secrets where version = $1 and issuer is not null"#,
        version
    );
    let Some(secret) = secret.fetch_optional(&app.db).await? else { return Ok(None) };
    let team = secret.team_id.into();
    let ring = app.vault.keyring().map_err(Error::internal)?;
    let value =
        ring.unseal(team, &secret.name, &secret.sealed).map_err(|_| SecretError::Unreadable)?;
    Ok(Some(Key {
        id: secret.id,
        team,
        name: secret.name,
        issuer: serde_json::from_value(secret.issuer)?,
        value,
    }))
}

/// Returns why the issuer does not take a secret's key. A wrong key should show when it is set, and not at night.
pub async fn try_key(app: &App, stored: &StoredSecret) -> Result<Option<String>> {
    let Some(key) = load_key(app, stored.version).await? else { return Ok(None) };
    let guard = Guard::for_team(app, key.team).await?;
    Ok(issuers::try_key(&guard, &key.issuer, &key.value, &stored.secret.to).await.err())
}

/// Gets a new token for a binding as it is stored. A failure is stored too, beside any token that is still valid.
pub async fn renew(app: &App, binding: &Binding) -> Result<()> {
    let Some(Key { id, team, name, issuer, value: key }) = load_key(app, binding.version).await?
    else {
        return Ok(());
    };
    let ring = app.vault.keyring().map_err(Error::internal)?;
    let wanted =
        Vec::from_iter(repositories(binding).iter().filter(|it| *it != FOR_SERVER).cloned());
    let now = clock::now();
    let issued =
        issuers::issue(&Guard::for_team(app, team).await?, &issuer, &key, &binding.to, &wanted)
            .await;
    let token = issued.as_ref().ok();
    let sealed = token.map(|token| ring.seal(team, &sealed_name(&name), &token.value));
    sqlx::query!(
        "insert into secret_tokens as old
         select id, version, $3, $4, $5, $6, coalesce($7, now() + $10 * interval '1 s'), $8
         from secrets where (id, version) = ($1, $2) for share
         on conflict (secret_version, repositories) do update set
             version = coalesce($4, old.version), sealed = coalesce($5, old.sealed),
             expires_at = coalesce($6, old.expires_at), failure = $8,
             renew_at = coalesce($7, now() + case when old.expires_at > now()
                 then least($10 * interval '1 s', greatest($9 * interval '1 s', (old.expires_at - now()) / 4))
                 else $10 * interval '1 s' end)",
        id, binding.version,
        json!(repositories(binding)),
        token.map(|_| Uuid::now_v7()),
        sealed.transpose().map_err(Error::internal)?,
        token.map(|token| now + token.lifetime),
        token.map(|token| now + token.lifetime / 2),
        issued.as_ref().err(),
        SHORTEST_RETRY.as_seconds_f64(),
        LONGEST_RETRY.as_seconds_f64(),
    )
    .execute(&app.db)
    .await?;
    issued.map(drop).map_err(|cause| SecretError::RenewalFailed { name, cause }.into())
}

/// The tokens that have these versions.
pub(super) async fn values(app: &App, versions: &[Uuid]) -> Result<SecretValues> {
    let rows = sqlx::query!(
        r#"select t.version as "version!", t.sealed as "sealed!", s.team_id, s.name
           from secret_tokens t join secrets s on s.id = t.secret_id where t.version = any($1)"#,
        versions
    );
    let opened = rows.fetch_all(&app.db).await?.into_iter().filter_map(|row| {
        let value = app
            .vault
            .keyring()
            .and_then(|ring| ring.unseal(row.team_id.into(), &sealed_name(&row.name), &row.sealed));
        Some((row.version, value.inspect_err(|error| tracing::error!("{error:#}")).ok()?))
    });
    Ok(opened.collect())
}

/// Forgets the tokens of one secret, or of all. Sessions that are awake get new ones.
pub(super) async fn forget(tx: &mut PgConnection, secret: Option<Uuid>) -> Result<()> {
    sqlx::query!("delete from secret_tokens where $1::uuid is null or secret_id = $1", secret)
        .execute(tx)
        .await?;
    Ok(())
}
