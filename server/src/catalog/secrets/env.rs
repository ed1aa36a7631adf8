//! The variables of sessions and runs. People put keys in `--env`, so each value is encrypted as a
//! secret's is. It stays so in `Stored` and in a run's plan, and is opened only where it is needed.

use std::collections::BTreeMap;

use paddock_protocol::{TeamId, secret::SecretValue};
use serde::Deserialize;
use sqlx::{PgExecutor, PgPool};
use uuid::Uuid;

use crate::{
    error::{Error, Result},
    platform::vault::{Ring, Vault},
};

/// Comes before the ciphertext, in hexadecimal. Release 0.1.0 stored values in the clear, and a
/// server seals those when it starts.
const MARK: &str = "paddock-sealed:";
const STALE: &str = "$.* ? (!(@ starts with $header))";
const BATCH: i64 = 200;

type Env = BTreeMap<String, String>;

/// Which values [`reseal`] encrypts.
#[derive(Clone, Copy)]
pub enum Reseal {
    Clear,
    NotUnderNewestKey,
}

/// No secret can have such a name, so neither kind of value opens as the other.
fn label(variable: &str) -> String {
    format!("variable {variable}")
}

pub fn seal(vault: &Vault, team: TeamId, clear: Env) -> Result<Env> {
    if clear.is_empty() {
        return Ok(clear);
    }
    vault.ring().and_then(|ring| seal_with(&ring, team, clear)).map_err(Error::internal)
}

pub fn open(vault: &Vault, team: TeamId, sealed: &Env) -> Result<Env> {
    if sealed.is_empty() {
        return Ok(Env::new());
    }
    open_with(&vault.ring().map_err(Error::internal)?, team, sealed).map_err(|_| {
        let detail = "no key in the server's secrets.keys opens the values of `--env`. Ask an \
            admin to put the missing key back";
        Error::conflict("key_missing", detail)
    })
}

fn seal_with(ring: &Ring, team: TeamId, clear: Env) -> anyhow::Result<Env> {
    let seal = |(name, value): (String, String)| {
        let sealed = ring.seal(team, &label(&name), &SecretValue::new(value))?;
        Ok((name, marked(&sealed)))
    };
    clear.into_iter().map(seal).collect()
}

fn open_with(ring: &Ring, team: TeamId, sealed: &Env) -> anyhow::Result<Env> {
    let open = |(name, value): (&String, &String)| {
        let clear = match value.strip_prefix(MARK) {
            Some(hex) => ring.unseal(team, &label(name), &hex::decode(hex)?)?.expose().to_owned(),
            None => value.clone(),
        };
        Ok((name.clone(), clear))
    };
    sealed.iter().map(open).collect()
}

fn marked(ciphertext: &[u8]) -> String {
    format!("{MARK}{}", hex::encode(ciphertext))
}

struct Row {
    id: Uuid,
    team_id: Uuid,
    env: serde_json::Value,
}

/// The next sessions and runs that have a value which does not start with `header`.
async fn stale(db: impl PgExecutor<'_>, header: &str, after: Uuid) -> Result<Vec<Row>> {
    let rows = sqlx::query_as!(
        Row,
        r#"select id as "id!", team_id as "team_id!", env as "env!"
           from (select id, team_id, env from sessions union all select id, team_id, plan #> '{request,session,env}' from runs) held
           where id > $1 and jsonb_path_exists(env, $2::text::jsonpath, jsonb_build_object('header', $3::text))
           order by id limit $4"#,
        after,
        STALE,
        header,
        BATCH,
    );
    Ok(rows.fetch_all(db).await?)
}

pub async fn any_under_older_key(db: impl PgExecutor<'_>, ring: &Ring) -> Result<bool> {
    Ok(!stale(db, &marked(&ring.newest_header()), Uuid::nil()).await?.is_empty())
}

/// Encrypts values under the newest key. A row that changes meanwhile is left as it then is.
pub async fn reseal(db: &PgPool, vault: &Vault, which: Reseal) -> Result<()> {
    let ring = vault.ring().map_err(Error::internal)?;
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
            sqlx::query!(
                "with session as (update sessions set env = $3 where id = $1 and env = $2)
                 update runs set plan = jsonb_set(plan, '{request,session,env}', $3) where id = $1 and plan #> '{request,session,env}' = $2",
                id,
                env,
                serde_json::to_value(sealed)?,
            )
            .execute(db)
            .await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_stored_encrypted_and_open_only_for_their_team_and_name() {
        let folder = tempfile::tempdir().unwrap();
        let vault = Vault::with_new_key(folder.path()).unwrap();
        let team = TeamId::generate();
        let env = BTreeMap::from([("KEY".to_owned(), " hunter2\n".to_owned())]);
        let sealed = seal(&vault, team, env.clone()).unwrap();
        let value = sealed["KEY"].clone();
        assert!(!value.contains("hunter2") && !value.contains(&hex::encode("hunter2")));
        assert_eq!(open(&vault, team, &sealed).unwrap(), env);
        assert!(open(&vault, TeamId::generate(), &sealed).is_err());
        assert!(open(&vault, team, &Env::from([("OTHER".to_owned(), value)])).is_err());
    }
}
