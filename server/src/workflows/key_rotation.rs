//! Rotating the server's keys, and encrypting secrets and variables under a new key. The `servers` table says which
//! key for secrets each server has.

use paddock_protocol::{
    TeamId,
    api::{RotatedKey, ServerKey, User, wire_name},
    event,
};
use serde::Deserialize;
use sqlx::{PgConnection, PgExecutor, PgPool};
use uuid::Uuid;

use super::{runs::store, schedules};
use crate::{
    catalog::{
        amendment,
        secrets::{
            self,
            env::{Env, MARK, marked, open_with, seal_with},
        },
    },
    error::{Error, Result, SecretError},
    identity::authorization,
    platform::{
        app::App,
        vault::{self, Keyring, Vault},
    },
    sessions::store::rows,
    trail,
};

const STALE_VALUE_PATH: &str = "$.* ? (!(@ starts with $header))";
const BATCH: i64 = 200;

/// Which values [`reseal`] encrypts.
#[derive(Clone, Copy)]
pub enum Reseal {
    Clear,
    NotUnderNewestKey,
}

struct Row {
    id: Uuid,
    team_id: Uuid,
    env: serde_json::Value,
}

/// The next sessions, runs and schedules that have a value which does not start with `header`.
async fn stale(db: impl PgExecutor<'_>, header: &str, after: Uuid) -> Result<Vec<Row>> {
    let rows = sqlx::query_as!(
        Row,
        r#"select id as "id!", team_id as "team_id!", env as "env!"
           from (select id, team_id, env from sessions union all select id, team_id, plan #> '{request,session,env}' from runs
                 union all select id, team_id, request #> '{session,env}' from schedules) held
           where id > $1 and jsonb_path_exists(env, $2::text::jsonpath, jsonb_build_object('header', $3::text))
           order by id limit $4"#,
        after,
        STALE_VALUE_PATH,
        header,
        BATCH,
    );
    Ok(rows.fetch_all(db).await?)
}

pub async fn any_under_older_key(db: impl PgExecutor<'_>, ring: &Keyring) -> Result<bool> {
    Ok(!stale(db, &marked(&ring.newest_header()), Uuid::nil()).await?.is_empty())
}

/// Encrypts values under the newest key. A row that changes meanwhile is left as it then is.
pub async fn reseal(db: &PgPool, vault: &Vault, which: Reseal) -> Result<()> {
    let ring = vault.keyring().map_err(Error::internal)?;
    let header = match which {
        Reseal::Clear => MARK.to_owned(),
        Reseal::NotUnderNewestKey => marked(&ring.newest_header()),
    };
    let mut after = Uuid::nil();
    loop {
        let rows = stale(db, &header, after).await?;
        let Some(last) = rows.last() else { return Ok(()) };
        after = last.id;
        for Row { id, team_id, env } in rows {
            let team = TeamId(team_id);
            let clear = open_with(&ring, team, &Env::deserialize(&env)?);
            let Ok(sealed) = clear.and_then(|clear| seal_with(&ring, team, clear)) else {
                tracing::warn!(%id, "no key in secrets.keys opens its variables");
                continue;
            };
            let sealed = serde_json::to_value(sealed)?;
            rows::replace_env(db, id.into(), &env, &sealed).await?;
            store::replace_env(db, id.into(), &env, &sealed).await?;
            schedules::store::replace_env(db, id, &env, &sealed).await?;
        }
    }
}

fn server_name(app: &App) -> Result<String> {
    let machine = std::fs::read_to_string("/proc/sys/kernel/hostname")?;
    Ok(format!("{} {}", machine.trim(), app.config.state_dir.display()))
}

/// Says that this server is there, and which key it seals with.
pub async fn announce_key(app: &App) -> Result<()> {
    sqlx::query!(
        "insert into servers values ($1, $2, now() + interval '30 s')
         on conflict (name) do update set newest_secrets_key = $2, alive_until = excluded.alive_until",
        server_name(app)?,
        app.vault.keyring().map_err(Error::internal)?.newest_id(),
    )
    .execute(&app.db)
    .await?;
    Ok(())
}

/// A key cannot reach other servers through the database that the key protects, so the operator copies the
/// key to them.
async fn next_ring(app: &App, tx: &mut PgConnection) -> Result<vault::Keyring> {
    let ring = app.vault.keyring().map_err(Error::internal)?;
    let has_older_variables = any_under_older_key(&mut *tx, &ring).await?;
    let servers = sqlx::query!(
        r#"select count(*) > 1 as "are_several!", bool_and(newest_secrets_key = $1)
                  and ($2 or (select bool_or(substr(sealed, 2, 8) <> $1) from secrets)) as have_new_key
           from servers where alive_until > now()"#,
        ring.newest_id(),
        has_older_variables,
    )
    .fetch_one(tx)
    .await?;
    match (servers.are_several, servers.have_new_key) {
        (false, _) => app.vault.add_key().map_err(Error::internal),
        (true, Some(true)) => Ok(ring),
        (true, _) => Err(SecretError::KeyNotShared.into()),
    }
}

/// Rotates the key, and returns how many secrets are under the new key.
pub async fn rotate_key(app: &App, user: &User) -> Result<usize> {
    let mut tx = app.db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    let ring = next_ring(app, &mut tx).await?;
    let count = secrets::reseal_all(&mut tx, &ring).await?;
    trail::administration(&mut tx, None, event::Action::new(&user.name, "secret.rotate_key", None))
        .await?;
    tx.commit().await?;
    reseal(&app.db, &app.vault, Reseal::NotUnderNewestKey).await?;
    Ok(count)
}

/// Replaces one of this server's signing keys.
pub async fn rotate_signing_key(app: &App, admin: &User, key: ServerKey) -> Result<RotatedKey> {
    authorization::require_admin(admin)?;
    let mut tx = app.db.begin().await?;
    let others = sqlx::query_scalar!(
        "select name from servers where alive_until > now() and name <> $1 order by name",
        server_name(app)?
    );
    let other_servers = others.fetch_all(&mut *tx).await?;
    let action = event::Action::new(&admin.name, "server_key.rotate", Some(wire_name(&key)));
    trail::administration(&mut tx, None, action).await?;
    let file = app.keys.signing.rotate(key)?.display().to_string();
    tx.commit().await?;
    Ok(RotatedKey { file, other_servers })
}
